"""Summarises a rubric's verdicts: their score, and how well they agree with any labels."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from checkers.judge.correction import Correction
from checkers.judge.rubric import Rubric
from checkers.judging.audit import Audit, Rated, kappa
from checkers.judging.verdicts import Choices, Kind, Scale
from checkers.responses.turns import BY_TURN, turns_of
from engine.api.records import Estimate, Result, Scores
from engine.api.stats import Sample, pooled


def summarize(results: Iterable[Result], rubric: Rubric, *, has_labels: bool) -> Scores:
    """The headline is agreement if every row has a label, and otherwise the verdicts' score."""
    subsets: defaultdict[str, Sample] = defaultdict(Sample)
    others: defaultdict[str, Sample] = defaultdict(Sample)
    audit, has_few_labels = Audit(), False
    for result in results:
        has_few_labels = "label" in result.metadata
        if "votes" in result.detail:
            audit.add_votes(result.detail["votes"])
        if result.score is not None:
            subsets[result.subset or ""].add(result.score, result.group)
        if (verdict := result.detail.get("verdict")) is not None:
            for name, value in _other_figures(verdict, rubric, has_labels and not has_few_labels):
                others[name].add(value, result.group)
    if not subsets:
        return Scores(audit=audit.estimates(), notes=list(audit.notes()))
    mean = pooled(list(subsets.values()))
    if has_few_labels:
        headlines = _corrected(mean, results, rubric.kind)
    elif has_labels:
        headlines = Scores(metrics={"agreement": mean} | _kappa(results, rubric.kind))
    else:
        headlines = Scores(metrics={_name_of_mean(rubric.kind): mean})
    return replace(
        headlines,
        metrics=headlines.metrics | {name: each.estimate() for name, each in others.items()},
        subsets={name: subsets[name].estimate() for name in sorted(subsets) if name},
        audit=audit.estimates(),
        notes=[*headlines.notes, *audit.notes()],
    )


class Endings:
    """How the answers that were judged ended."""

    def __init__(self, results: Iterable[Result]) -> None:
        self.has_turns = False
        self._finishes = Counter[str | None]()
        for result in results:
            self.has_turns |= BY_TURN in result.detail
            for turn in turns_of(result):
                self._finishes[turn.detail.get("finish")] += 1

    def notes(self, *, can_ask_again: bool) -> Iterator[str]:
        if cut := self._finishes["length"]:
            advice = " --generate-max-tokens raises the limit." if can_ask_again else ""
            yield f"Answers that were cut off: {cut:,}.{advice}"
        if refused := self._finishes["refusal"]:
            yield f"Answers that were refusals, and were graded as such: {refused:,}."


def _other_figures(verdict: Any, rubric: Rubric, is_labelled: bool) -> Iterator[tuple[str, float]]:
    """What one verdict adds to each metric after the headline."""
    if is_labelled and (isinstance(rubric.kind, Scale) or rubric.credits):
        yield "score", rubric.credit_of(verdict)
    if isinstance(rubric.kind, Choices):
        yield from ((f"share_{name}", float(name == verdict)) for name in rubric.kind.names)


def _corrected(mean: Estimate, results: Iterable[Result], kind: Kind) -> Scores:
    correction, agreement = Correction(), Sample()
    for result in results:
        if result.score is not None:
            correction.add(result.score, result.metadata.get("credit"), result.group)
    for verdict, label, group in _rated(results, kind):
        agreement.add(verdict == label, group)
    metrics = {_name_of_mean(kind): mean}
    is_scored = "score" in metrics
    if is_scored and (corrected := correction.estimate()):
        metrics["corrected_score"] = corrected
    if agreement:
        metrics |= {"agreement": agreement.estimate()} | _kappa(results, kind)
    return Scores(metrics=metrics, notes=list(correction.notes()) if is_scored else [])


def _name_of_mean(kind: Kind) -> str:
    return "score" if isinstance(kind, Choices | Scale) else "valid"


def _kappa(results: Iterable[Result], kind: Kind) -> dict[str, Estimate]:
    estimate = kappa(partial(_rated, results, kind))
    return {"kappa": estimate} if estimate else {}


def _rated(results: Iterable[Result], kind: Kind) -> Iterator[Rated]:
    for result in results:
        label = result.metadata.get("label", result.detail.get("label"))
        if label is not None and "verdict" in result.detail:
            verdict = result.detail["verdict"]
            yield None if verdict is None else kind.category(verdict), label, result.group
