"""A graded run's figures. Every prompt weighs the same, however many samples it has."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from checkers.grading.samples import Ratio, majority, pass_at
from engine.api.records import Estimate, Result, Scores

Credit = Callable[[Result], float | None]
"""What a sample earns, or `None` if it has no score."""

_NOTES = {
    "unreadable": "Responses that give no answer, and so count as wrong: {:,}.",
    "truncated": "Responses that were cut off, and so count as wrong: {:,}.",
}
_LEFT_OUT = "Responses that are left out, as {}: {:,}."


class _Samples:
    """One prompt's. Its rows need not be next to each other, so all are kept until the end."""

    __slots__ = ("answers", "scores", "subset")

    def __init__(self, subset: str | None) -> None:
        self.subset = subset
        self.scores: list[float] = []
        self.answers: list[int | None] = []

    @property
    def mean(self) -> float:
        return math.fsum(self.scores) / len(self.scores)


def summarize(
    results: Iterable[Result],
    credit: Credit,
    headline: str,
    pass_k: Sequence[int] = (),
    *,
    has_majority: bool = False,
) -> Scores:
    prompts, statuses, left_out = _by_prompt(results, credit)
    estimate = _estimator(prompts)
    mean, subsets = Ratio(), defaultdict[str, Ratio](Ratio)
    for each in prompts:
        for ratio in (mean, subsets[each.subset]) if each.subset else (mean,):
            ratio.add(each.mean, samples=len(each.scores))
    metrics = {headline: estimate(mean)} if prompts else {}
    notes = [note.format(statuses[status]) for status, note in _NOTES.items() if statuses[status]]
    notes += (_LEFT_OUT.format(*each) for each in left_out.items())
    for k in sorted(set(pass_k)):
        enough = [each.scores for each in prompts if len(each.scores) >= k]
        if enough:
            passes = (pass_at(k, len(each), sum(s >= 1 for s in each)) for each in enough)
            metrics.setdefault(f"pass@{k}", _mean_of(passes))
        if too_few := len(prompts) - len(enough):
            notes.append(f"Prompts with too few scored samples for pass@{k}: {too_few:,}.")
    if has_majority and any(len(each.scores) > 1 for each in prompts):
        metrics["majority"] = _mean_of(majority(each.answers, each.scores) for each in prompts)
    by_subset = {name: estimate(subsets[name]) for name in sorted(subsets)}
    return Scores(metrics=metrics, subsets=by_subset, notes=notes)


def _by_prompt(
    results: Iterable[Result], credit: Credit
) -> tuple[list[_Samples], Counter[str], Counter[str]]:
    """Also counts the samples by their status, and those with no score by their reason."""
    prompts: dict[int, _Samples] = {}
    statuses, left_out = Counter[str](), Counter[str]()
    for result in results:
        if (score := credit(result)) is not None:
            statuses[result.status] += 1
            if (samples := prompts.get(key := hash(result.group or result.id))) is None:
                samples = prompts[key] = _Samples(result.subset)
            answer = result.detail.get("value", result.detail.get("answer"))
            samples.scores.append(score)
            # Right answers are one answer, however they are written.
            vote = None if answer is None else 0 if score == 1 else hash((str(answer),))
            samples.answers.append(vote)
        elif result.status not in ("error", "not_run"):
            left_out[result.detail.get("reason", "they have no score")] += 1
    return list(prompts.values()), statuses, left_out


def _estimator(prompts: Sequence[_Samples]) -> Callable[[Ratio], Estimate]:
    if all(score in (0, 1) for each in prompts for score in each.scores):
        return Ratio.estimate
    are_shares = all(0 <= score <= 1 for each in prompts for score in each.scores)
    return Ratio.share_estimate if are_shares else Ratio.normal_estimate


def _mean_of(credits: Iterator[float]) -> Estimate:
    ratio = Ratio()
    for credit in credits:
        ratio.add(credit)
    return ratio.estimate()
