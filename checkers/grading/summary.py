"""A graded run's figures. Every prompt weighs the same, however many samples it has."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import groupby
from operator import itemgetter

from checkers.grading.descriptions import ending_of
from checkers.grading.samples import Ratio, majority, pass_at
from engine.api.records import Estimate, Result, Scores
from engine.storage.log import filling, scratch_database

Credit = Callable[[Result], float | None]
"""What a sample earns, or `None` if it has no score."""

_NOTES = {
    "unreadable": "Responses that give no answer, and so count as wrong: {:,}.",
    "truncated": "Responses that were cut off, and so count as wrong: {:,}.",
    "refused": "Responses that the model or a content filter refused, which count as wrong: {:,}.",
}
_LEFT_OUT = "Responses that are left out, as {}: {:,}."
_TOO_FEW = "Prompts with too few scored samples for pass@{}: {:,}."
_RIGHT = ""
"""Right answers are one vote, however they are written."""


def summarize(
    results: Iterable[Result],
    credit: Credit,
    headline: str,
    pass_k: Sequence[int] = (),
    *,
    has_majority: bool = False,
) -> Scores:
    figures = _Figures(pass_k)
    # A prompt's samples need not be next to each other, so they are sorted, outside of memory.
    with closing(scratch_database("CREATE TABLE sample (prompt, subset, score, vote)")) as db:
        with filling():
            db.executemany("INSERT INTO sample VALUES (?, ?, ?, ?)", figures.read(results, credit))
            lines = db.execute("SELECT * FROM sample ORDER BY prompt")
        for _, samples in groupby(lines, itemgetter(0)):
            _, subsets, scores, votes = zip(*samples, strict=True)
            figures.add(subsets[0], scores, votes)
    return figures.scores(headline, has_majority=has_majority)


class _Figures:
    def __init__(self, pass_k: Sequence[int]) -> None:
        self._mean, self._majority = Ratio(), Ratio()
        self._subsets = defaultdict[str, Ratio](Ratio)
        self._passes = {k: Ratio() for k in sorted(set(pass_k))}
        self._statuses, self._left_out = Counter[str](), Counter[str]()
        self._are_passes = self._are_shares = True
        self._has_samples = False

    def read(self, results: Iterable[Result], credit: Credit) -> Iterator[tuple[object, ...]]:
        for result in results:
            if (score := credit(result)) is not None:
                self._statuses[ending_of(result)] += 1
                answer = result.detail.get("value", result.detail.get("answer"))
                vote = None if answer is None else _RIGHT if score == 1 else hash(str(answer))
                yield result.group or result.id, result.subset, score, vote
            elif result.status not in ("error", "not_run"):
                self._left_out[result.detail.get("reason", "they have no score")] += 1

    def add(self, subset: str | None, scores: Sequence[float], votes: Sequence[object]) -> None:
        """One prompt's samples."""
        count, passes = len(scores), sum(score >= 1 for score in scores)
        self._are_passes &= all(score in (0, 1) for score in scores)
        self._are_shares &= 0 <= min(scores) <= max(scores) <= 1
        self._has_samples |= count > 1
        for ratio in (self._mean, self._subsets[subset]) if subset else (self._mean,):
            ratio.add(math.fsum(scores) / count, samples=count)
        self._majority.add(majority(votes, scores))
        for k, ratio in self._passes.items():
            if k <= count:
                ratio.add(pass_at(k, count, passes))

    def scores(self, headline: str, *, has_majority: bool) -> Scores:
        prompts, statuses = self._mean.slots, self._statuses
        metrics = {headline: self._estimate(self._mean)} if prompts else {}
        notes = [note.format(statuses[name]) for name, note in _NOTES.items() if statuses[name]]
        notes += (_LEFT_OUT.format(*each) for each in self._left_out.items())
        for k, ratio in self._passes.items():
            if ratio.slots:
                metrics.setdefault(f"pass@{k}", ratio.estimate())
            if ratio.slots < prompts:
                notes.append(_TOO_FEW.format(k, prompts - ratio.slots))
        if has_majority and self._has_samples:
            metrics["majority"] = self._majority.estimate()
        subsets = {name: self._estimate(self._subsets[name]) for name in sorted(self._subsets)}
        return Scores(metrics=metrics, subsets=subsets, notes=notes)

    def _estimate(self, ratio: Ratio) -> Estimate:
        if self._are_passes:
            return ratio.estimate()
        return ratio.share_estimate() if self._are_shares else ratio.normal_estimate()
