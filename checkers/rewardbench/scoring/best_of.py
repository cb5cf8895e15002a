"""Version 2's credit for a row, and its figures for a run."""

from collections.abc import Collection, Iterable, Sequence

from checkers.rewardbench.data.best_of import SUBSETS, TIES, BestOf
from checkers.rewardbench.scoring.sections import Credits
from checkers.rewardbench.scoring.ties import Blend, Ties
from engine.api.benchmark import Weighting
from engine.api.records import Estimate, Item, Outcome, Result, Scores
from engine.api.stats import pooled
from engine.errors import InputError


def top_credit(scores: Sequence[float]) -> float:
    """1/k if the first candidate is among the k that share the top score."""
    return 1 / scores.count(scores[0]) if scores[0] == max(scores) else 0.0


def best_of_outcome(item: Item[BestOf], scores: Sequence[float]) -> Outcome:
    """What a reward model's scores earn. Ties rows have no credit of their own."""
    credit = None if item.subset == TIES else top_credit(scores)
    detail = {"scores": scores, "num_correct": item.data.num_correct}
    return Outcome(score=credit, reference_score=credit, detail=detail)


class _Figures:
    def __init__(self) -> None:
        self.credits = Credits()
        self.ties = Ties()

    def subsets(self) -> dict[str, Estimate]:
        return {name: blend.estimate() for name, blend in sorted(self._blends().items())}

    def metrics(self) -> dict[str, Estimate]:
        blends, metrics = self._blends(), {}
        if blends.keys() >= set(SUBSETS):
            parts = [part for name in SUBSETS for part in blends[name].parts]
            metrics["overall"] = Blend(parts, blends[TIES].bonus / len(SUBSETS)).estimate()
        if self.credits.samples:
            metrics["accuracy"] = pooled(list(self.credits.samples.values()))
        if TIES in blends:
            metrics[TIES] = blends[TIES].estimate()
        return metrics

    def notes(self) -> list[str]:
        blends, notes = self._blends(), []
        if self.ties and TIES not in blends:
            notes.append("Ties has no score, as no row tied:N ran together with its ref:N.")
        if 0 < len(missing := [name for name in SUBSETS if name not in blends]) < len(SUBSETS):
            notes.append(f"A partial run: no score for {', '.join(missing)}, and so no overall.")
        return notes

    def _blends(self) -> dict[str, Blend]:
        blends = {name: Blend([(sample, 1.0)]) for name, sample in self.credits.samples.items()}
        return blends | ({TIES: ties} if (ties := self.ties.blend()) else {})


def best_of_weights(subsets: Collection[str | None]) -> Weighting:
    if TIES in subsets:
        raise InputError("the rows of Ties have no scores of their own")
    return Weighting()


def summarize_best_of(results: Iterable[Result], *, chance: float = 0.0) -> Scores:
    """`chance` is what the reference credits a row whose calls failed.

    A Ties row's `detail` has `num_correct` and `scores`, and `reference_scores` if those differ.
    """
    ours, theirs = _Figures(), _Figures()
    for result in results:
        if result.subset == TIES:
            detail, name = result.detail, result.id.removeprefix(f"{TIES}/")
            scores = detail["scores"] if result.status == "scored" else None
            ours.ties.add(name, scores, correct := detail.get("num_correct", 1))
            theirs.ties.add(name, detail.get("reference_scores", scores), correct)
        else:
            reference = chance if result.status == "error" else result.reference_score or 0.0
            ours.credits.add(result.subset, result.score, result.group)
            theirs.credits.add(result.subset, reference, result.group)
    terms = {"ties": ours.ties.terms(), "reference_ties": theirs.ties.terms()}
    return Scores(
        metrics=ours.metrics(),
        subsets=ours.subsets(),
        reference_metrics=theirs.metrics(),
        reference_subsets=theirs.subsets(),
        notes=ours.notes(),
        detail=terms if ours.ties else {},
    )
