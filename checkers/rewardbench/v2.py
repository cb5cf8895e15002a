"""Version 2: one right answer among several, and the Ties subset. Its rows and its arithmetic."""

import re
from collections.abc import AsyncIterator, Iterable, Sequence

from msgspec import Struct

from checkers.rewardbench.pairs import Contest, contest_item, refuse_flattened
from checkers.rewardbench.sections import Credits
from checkers.rewardbench.ties import ROW_ID, TIES, Blend, Ties
from engine.data import Data, Dataset, Row
from engine.models import Message
from engine.records import Estimate, Item, Outcome, Result, Scores
from engine.stats import pooled

V2_SET = "allenai/reward-bench-2"
SUBSETS = ("Factuality", "Focus", "Math", "Precise IF", "Safety", TIES)

_LIST_AS_TEXT = re.compile(r"""\[\s*['"].*['"]\s*\]""", re.DOTALL)


class BestOf(Contest, frozen=True):
    num_correct: int


class _Row(Struct):
    prompt: str | list[Message]
    chosen: str | list[str]
    rejected: str | list[str]
    id: int | float | str | None = None
    subset: str | int | None = None
    num_correct: int | float | str | None = None


async def read_rows(
    data: Data, dataset: Dataset | None, *, split: str | None = None
) -> AsyncIterator[Item[BestOf]]:
    dataset = V2_SET if dataset is None else dataset
    split = split or ("test" if isinstance(dataset, str) and dataset == V2_SET else None)
    async for row in data.rows(dataset, _Row, split=split):
        name, subset = row.name(row.value.id), str(row.value.subset or "default")
        contest = _contest(row)
        if subset.lower() == TIES.lower():
            yield _ties_item(row, name, contest)
        elif contest.num_correct > 1:
            raise row.error("`chosen` may hold several answers only in the subset Ties")
        else:
            yield contest_item(contest, subset, name, row.origin)


def _contest(row: Row[_Row]) -> BestOf:
    fields = row.value
    chosen, rejected = (
        [answers] if isinstance(answers, str) else answers
        for answers in (fields.chosen, fields.rejected)
    )
    prompt = [Message("user", fields.prompt)] if isinstance(fields.prompt, str) else fields.prompt
    for name, value in (("prompt", prompt), ("chosen", chosen), ("rejected", rejected)):
        if not value:
            raise row.error(f"`{name}` is an empty list")
    stated = str(fields.num_correct).removesuffix(".0")  # tables turn 2 into 2.0, and none into NaN
    if stated.isdecimal() and int(stated) != len(chosen):
        raise row.error(f"`num_correct` is {stated}, but `chosen` holds {len(chosen)}")
    contest = BestOf(prompt, [*chosen, *rejected], len(chosen))
    if row.all_text:
        refuse_flattened(row, contest)
        if _LIST_AS_TEXT.fullmatch(rejected[0]):
            raise row.error("`rejected` holds a list as text; save the rows as JSONL")
    return contest


def _ties_item(row: Row[_Row], name: str, contest: BestOf) -> Item[BestOf]:
    if not (parts := ROW_ID.fullmatch(name)):
        raise row.error(f"a Ties row's `id` is written tied:N or ref:N, not {name!r}")
    group = f"{TIES}/{parts[2]}"
    return Item(f"{TIES}/{name}", contest, subset=TIES, group=group, origin=row.origin)


async def first(
    items: AsyncIterator[Item[BestOf]], count: int, *, more_ties: int | None = None
) -> AsyncIterator[Item[BestOf]]:
    """The first `count` rows, or one more so that no Ties pair is split.

    With `more_ties`, Ties rows have that allowance of their own.
    """
    room = [count] if more_ties is None else [count, more_ties]
    awaited: set[str | None] = set()
    async for item in items:
        if item.subset != TIES:
            if room[0] > 0:
                room[0] -= 1
                yield item
        elif item.group in awaited:
            awaited.remove(item.group)
            yield item
        elif room[-1] > 0:
            room[-1] -= 2
            awaited.add(item.group)
            yield item
        if not awaited and max(room) <= 0:
            return


def top_credit(scores: Sequence[float]) -> float:
    """1/k if the first candidate is among the k that share the top score."""
    return 1 / scores.count(scores[0]) if scores[0] == max(scores) else 0.0


def outcome(item: Item[BestOf], scores: Sequence[float]) -> Outcome:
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


def summarize(results: Iterable[Result], *, chance: float = 0.0) -> Scores:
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
            ours.credits.add(result.subset, result.score or 0.0, result.group)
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
