"""The mean, pass@k and the majority of each prompt's samples, with intervals by prompt."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable

from engine.api.records import Estimate
from engine.api.stats import Z95, wilson


def pass_at(k: int, samples: int, passes: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a pass."""
    k = min(k, samples)
    return 1 - math.comb(samples - passes, k) / math.comb(samples, k)


def majority(answers: Iterable[Hashable | None], scores: Iterable[float]) -> float:
    """What the commonest answer earns. `None` is no vote, and answers that tie share the credit."""
    votes = defaultdict[Hashable, list[float]](list)
    for answer, score in zip(answers, scores, strict=True):
        if answer is not None:
            votes[answer].append(score)
    most = max(map(len, votes.values()), default=0)
    leading = [s for scores in votes.values() if len(scores) == most for s in scores]
    return math.fsum(leading) / len(leading) if leading else 0.0


class Ratio:
    """Credit over slots, from running sums. Each prompt is one cluster.

    Unlike `engine.Sample` it keeps no observation, and it gives a prompt the same weight however
    many samples that has.
    """

    def __init__(self) -> None:
        self.earned = self._earned_squares = self._products = 0.0
        self.slots = self._slot_squares = self._clusters = self._observations = 0

    def add(self, earned: float, slots: int = 1, samples: int = 1) -> None:
        self.earned += earned
        self.slots += slots
        self._earned_squares += earned * earned
        self._products += earned * slots
        self._slot_squares += slots * slots
        self._clusters += 1
        self._observations += slots * samples

    @property
    def value(self) -> float:
        return self.earned / self.slots if self.slots else 0.0

    def estimate(self) -> Estimate:
        """For passes and failures: Wilson's interval, at the size of a sample as precise."""
        value, residuals = self.value, self._residuals
        if residuals < 1e-9 * self._clusters:
            return wilson(value, self._clusters)
        equivalent = value * (1 - value) * self.slots**2 / residuals
        return wilson(value, min(equivalent, self._observations))

    def share_estimate(self) -> Estimate:
        """For scores from 0 to 1. Each end leaves room for two more prompts at the worst score."""
        value, widest, normal = self.value, self.estimate(), self.normal_estimate()
        missed = 2 / (self._clusters + 2)
        low = min(normal.low, value - missed * value)
        high = max(normal.high, value + missed * (1 - value))
        return Estimate(value, max(widest.low, low), min(widest.high, high))

    def normal_estimate(self) -> Estimate:
        """For scores on any scale."""
        variance = max(self._residuals, 0.0) * self._clusters / max(self._clusters - 1, 1)
        margin = Z95 * math.sqrt(variance) / self.slots
        return Estimate(self.value, self.value - margin, self.value + margin)

    @property
    def _residuals(self) -> float:
        value = self.value
        return self._earned_squares - value * (2 * self._products - value * self._slot_squares)
