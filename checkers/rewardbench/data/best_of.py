"""Version 2's rows: one right answer among several, and the Ties subset."""

import re
from collections.abc import AsyncIterator, Iterator
from typing import Any

from checkers.judging import preferences
from checkers.judging.candidates import Candidates
from checkers.judging.numbered_ties import with_ties_named
from checkers.judging.preferences import Preference, PreferenceReader, Turns, candidates_of
from checkers.rewardbench.data.pairs import candidates_item, checked, names_of
from engine.api.records import Item
from engine.datasets.rows import Data, Dataset, Row, as_whole
from engine.errors import InputError

TIES = "Ties"
ROW_ID = re.compile(r"(tied|ref):(.+)")
V2_SET = "allenai/reward-bench-2"
SUBSETS = ("Factuality", "Focus", "Math", "Precise IF", "Safety", TIES)

_COLUMNS = (*preferences.COLUMNS, "num_correct")
_USUAL_LAYOUTS = (preferences.PLAIN, preferences.LISTS)
_LIST_AS_TEXT = re.compile(r"""\[\s*['"].*['"]\s*\]""", re.DOTALL)


class BestOf(Candidates, frozen=True):
    num_correct: int


async def read_rows(
    data: Data, dataset: Dataset | None, *, split: str | None = None
) -> AsyncIterator[Item[BestOf]]:
    dataset = V2_SET if dataset is None else dataset
    split = split or ("test" if isinstance(dataset, str) and dataset == V2_SET else None)
    reader, left_out = PreferenceReader(), ""
    async for row in with_ties_named(data, data.rows(dataset, dict, split=split, columns=_COLUMNS)):
        name, subset = names_of(row)
        is_ties = subset.lower() == TIES.lower()
        try:
            found = reader.read(row.value)
            contests = list(_contests(row, found, is_ties=is_ties))
        except InputError as error:
            raise row.error(str(error)) from None
        is_usual = found.layout in _USUAL_LAYOUTS and len(contests) == 1
        left_out = preferences.left_out(row.value) if row.number == 1 else left_out
        data.note_layout(None if is_usual and not left_out else found.layout + left_out)
        if not contests:
            data.skip(found.why_skipped)
        for number, contest in enumerate(contests, 1):
            own_name = f"{name}/c{number}" if len(contests) > 1 else name
            if is_ties:
                yield _ties_item(row, name, contest)
            else:
                yield candidates_item(contest, subset, own_name, row.origin)


def _contests(row: Row[dict[str, Any]], found: Preference, *, is_ties: bool) -> Iterator[BestOf]:
    """Outside Ties, each chosen answer makes one item with all the rejected answers."""
    if not found.chosen:
        return
    stated = as_whole(row.value.get("num_correct"))
    if stated.isdecimal() and int(stated) != len(found.chosen):
        raise InputError(f"`num_correct` is {stated}, but `chosen` holds {len(found.chosen)}")
    if row.all_text and _LIST_AS_TEXT.fullmatch(found.rejected[0][-1].content):
        raise InputError("`rejected` holds a list as text; save the rows as JSONL")
    for correct in [found.chosen] if is_ties else ([each] for each in found.chosen):
        yield checked(_best_of(correct, found.rejected), row)


def _best_of(correct: list[Turns], wrong: list[Turns]) -> BestOf:
    shown = candidates_of([*correct, *wrong])
    return BestOf(shown.prompt, shown.answers, len(correct), whole=shown.whole)


def _ties_item(row: Row[Any], name: str, candidates: BestOf) -> Item[BestOf]:
    if not (parts := ROW_ID.fullmatch(name)):
        raise row.error(f"a Ties row's `id` is written tied:N or ref:N, not {name!r}")
    group = f"{TIES}/{parts[2]}"
    return Item(f"{TIES}/{name}", candidates, subset=TIES, group=group, origin=row.origin)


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
