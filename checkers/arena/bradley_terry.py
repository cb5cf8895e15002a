"""The Bradley-Terry model, with style as covariates and uncertainty clustered by prompt.

The log-odds that model `a` beats model `b` are `strength[a] - strength[b] + style @ effects`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.api.records import Estimate
from engine.api.stats import Z95, wilson

Floats = NDArray[np.float64]
Integers = NDArray[np.integer[Any]]

# The precisions of normal priors. They are too weak to move a figure that the games decide, and
# keep the fit finite when a model wins every game. Style's is the weaker, so that a lead which
# style alone could explain goes to style, with a wide interval.
_PLAIN_PRIOR = 1e-9
_STRENGTH_PRIOR = 1e-3
_STYLE_PRIOR = 1e-6
_MOST_STEPS = 100
_TOLERANCE = 1e-10
_ROUNDING = 1e-7
_DRAWS = 2000


@dataclass(frozen=True)
class Matches:
    """One entry for each pair of answers to one prompt. Models and prompts are numbered from 0."""

    a: Integers
    b: Integers
    prompt: Integers
    share: Floats
    """The share of the battles that `a` won, with a tie as half."""
    weight: Floats
    """How many battles there were."""

    @property
    def models(self) -> int:
        return int(max(self.a.max(), self.b.max())) + 1


@dataclass(frozen=True)
class Fit:
    strengths: Floats
    effects: Floats
    """For each feature of style, the change in log-odds that a typical difference makes."""
    covariance: Floats
    """Of the strengths."""
    prompts: Integers
    """For each model, the number of prompts on which it played."""


@dataclass(frozen=True)
class Standing:
    win_rate: Estimate
    ranks: tuple[int, int]
    """The best and the worst rank that the games leave open."""


def fit(matches: Matches, style: Floats | None = None) -> Fit:
    """Fit by Newton's method. `style` has a row for each feature, and a column for each match."""
    likelihood = _Likelihood(matches, style)
    point = np.zeros(len(likelihood.prior))
    loss, chances = likelihood.at(point)
    for _ in range(_MOST_STEPS):
        gradient = likelihood.gradient(point, chances)
        step = np.linalg.solve(likelihood.curvature(chances), gradient)
        if (gain := gradient @ step) < _TOLERANCE * max(1.0, loss * 1e-4):
            point = point + step
            break
        size = 1.0
        while (tried := likelihood.at(point + size * step))[0] > loss - size * gain / 4:
            if (size := size / 2) < _TOLERANCE:
                break
        point, (loss, chances) = point + size * step, tried
    return likelihood.conclude(point, chances)


class _Likelihood:
    """Sums over matches, taken by pair of models so that no design matrix is ever built."""

    def __init__(self, matches: Matches, style: Floats | None) -> None:
        self._matches, self._models = matches, matches.models
        self._pair = matches.a.astype(np.int64) * self._models + matches.b
        self._style = np.empty((0, len(matches.a))) if style is None else _scaled(style)
        self.prior = np.repeat(
            [_PLAIN_PRIOR if style is None else _STRENGTH_PRIOR, _STYLE_PRIOR],
            [self._models, len(self._style)],
        )

    def at(self, point: Floats) -> tuple[float, Floats]:
        """The negative log-posterior, and each match's chance that `a` wins."""
        strengths, effects = np.split(point, [self._models])
        odds = np.subtract.outer(strengths, strengths).ravel()[self._pair] + effects @ self._style
        small = np.exp(-np.abs(odds))
        losses = np.log1p(small) + np.maximum(odds, 0) - self._matches.share * odds
        loss = self._matches.weight @ losses + self.prior @ point**2 / 2
        return float(loss), np.where(odds > 0, 1, small) / (1 + small)

    def gradient(self, point: Floats, chances: Floats) -> Floats:
        residuals = self._residuals(chances)
        sums = np.concatenate([self._by_model(residuals), self._style @ residuals])
        return np.asarray(sums - self.prior * point)

    def curvature(self, chances: Floats) -> Floats:
        weights = self._matches.weight * chances * (1 - chances)
        met = self._by_pair(weights)
        met = met + met.T
        weighted = self._style * weights
        cross = np.array([self._by_model(row) for row in weighted]).reshape(-1, self._models)
        # Only differences of strength matter. The constant pins their mean at 0.
        own = np.diag(met.sum(axis=1)) - met + 1
        whole = np.block([[own, cross.T], [cross, weighted @ self._style.T]])
        return np.asarray(whole + np.diag(self.prior))

    def conclude(self, point: Floats, chances: Floats) -> Fit:
        """The sandwich estimate of covariance, in which all of a prompt's games are one draw."""
        matches, residuals = self._matches, self._residuals(chances)
        by_model = self._by_prompt(matches.a, residuals) - self._by_prompt(matches.b, residuals)
        by_feature = [np.bincount(matches.prompt, row * residuals) for row in self._style]
        scores = np.column_stack([by_model, *by_feature])
        played = self._by_prompt(matches.a, None) + self._by_prompt(matches.b, None) > 0
        prompts = played.any(axis=1).sum()
        spread = scores.T @ scores * prompts / max(prompts - 1, 1) + np.diag(self.prior)
        inverse = np.linalg.inv(self.curvature(chances))[: self._models]
        strengths, effects = np.split(point, [self._models])
        return Fit(strengths, effects, inverse @ spread @ inverse.T, played.sum(axis=0))

    def _residuals(self, chances: Floats) -> Floats:
        return self._matches.weight * (self._matches.share - chances)

    def _by_pair(self, values: Floats) -> Floats:
        return _sums(self._pair, values, self._models, self._models)

    def _by_model(self, values: Floats) -> Floats:
        """Each model's total of the values, which count for `a` and against `b`."""
        sums = self._by_pair(values)
        return np.asarray(sums.sum(axis=1) - sums.sum(axis=0))

    def _by_prompt(self, model: Integers, values: Floats | None) -> Floats:
        prompt = self._matches.prompt.astype(np.int64)
        return _sums(prompt * self._models + model, values, int(prompt.max()) + 1, self._models)


def _sums(cells: Integers, values: Floats | None, rows: int, columns: int) -> Floats:
    return np.asarray(np.bincount(cells, values, rows * columns), float).reshape(rows, columns)


def _scaled(style: Floats) -> Floats:
    """Scaled but not centred, so that 0 still means two answers of the same style."""
    size = np.sqrt(np.mean(style**2, axis=1, keepdims=True))
    return np.asarray(style / np.where(size > 0, size, 1))


def standings(fitted: Fit, baseline: int | None, seed: int) -> list[Standing]:
    """Each model's chance of beating the baseline, or another model drawn at random."""
    size = len(fitted.strengths)
    opponents = (1 - np.eye(size)) / (size - 1) if baseline is None else np.eye(size)[[baseline]]
    chances = _chances(fitted.strengths)
    rates = (opponents * chances).sum(axis=1)
    slopes = opponents * chances * (1 - chances)
    slopes = np.diag(slopes.sum(axis=1)) - slopes
    covariance = slopes @ fitted.covariance @ slopes.T
    # One imagined prompt of doubt, so that unanimous verdicts do not give an interval of no width.
    doubt = 1 / fitted.prompts**2
    if baseline is not None:
        doubt[baseline] = 0
    covariance += np.diag(doubt)
    estimates = [
        Estimate(0.5, 0.5, 0.5) if model == baseline else _estimate(*each)
        for model, each in enumerate(zip(rates, covariance.diagonal(), fitted.prompts, strict=True))
    ]
    if not len(fitted.effects):
        return list(map(Standing, estimates, _ranks(rates, covariance, seed)))
    # Style can leave a strength so uncertain that the win rate is far from linear in it, and a
    # rate near 0 or 1 would look precise. So the errors are also taken in log-odds, which
    # change four times as fast as a win rate near one half.
    ranks = _ranks(fitted.strengths, fitted.covariance + np.diag(4**2 * doubt), seed)
    return list(map(Standing, _widened(estimates, fitted, opponents), ranks))


def _chances(strengths: Floats, bonus: Floats | float = 0.0) -> Floats:
    """Each model's chance of beating each other, with `bonus` added to its log-odds."""
    return np.asarray((1 + np.tanh((np.subtract.outer(strengths, strengths) + bonus) / 2)) / 2)


def _widened(estimates: list[Estimate], fitted: Fit, opponents: Floats) -> list[Estimate]:
    """Each interval takes in the win rates at both ends of its model's interval of strength."""
    contrasts = np.eye(len(estimates)) - opponents
    variances = (contrasts @ fitted.covariance * contrasts).sum(axis=1, keepdims=True)
    margins = Z95 * np.sqrt(variances.clip(0))
    lows, highs = (
        (opponents * _chances(fitted.strengths, bonus)).sum(axis=1).tolist()
        for bonus in (-margins, margins)
    )
    return [
        Estimate(each.value, min(each.low, low), max(each.high, high))
        for each, low, high in zip(estimates, lows, highs, strict=True)
    ]


def _estimate(rate: float, variance: float, prompts: int) -> Estimate:
    """Wilson's interval, for as many independent games as would be just as precise."""
    rate = float(round(rate) if min(rate, 1 - rate) < _ROUNDING else rate)
    return wilson(rate, float((rate * (1 - rate) + 1 / prompts) / variance))


def _ranks(rates: Floats, covariance: Floats, seed: int) -> list[tuple[int, int]]:
    """Each model's comparisons with all the others hold together, with 95% confidence.

    How many standard errors that takes is found from seeded draws of the figures' errors.
    """
    values, vectors = np.linalg.eigh(covariance)
    root = (vectors * np.sqrt(values.clip(0))) @ vectors.T
    errors = np.random.default_rng(seed % 2**64).standard_normal((_DRAWS, len(rates))) @ root
    variances, ranks = covariance.diagonal(), []
    for model in range(len(rates)):
        others = np.arange(len(rates)) != model
        spread = np.sqrt((variances[model] + variances - 2 * covariance[model])[others])
        worst = (np.abs(errors[:, others] - errors[:, [model]]) / spread).max(axis=1)
        gaps = (rates[others] - rates[model]) / spread / np.quantile(worst, 0.95)
        ranks.append((1 + int((gaps > 1).sum()), len(rates) - int((gaps < -1).sum())))
    return ranks
