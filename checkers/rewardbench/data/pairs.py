"""Preference pairs: the version 1 sets, or the user's own."""

from collections.abc import AsyncIterator, Iterator
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from checkers.conversations.messages import refuse_flattened
from checkers.judging import preferences
from checkers.judging.candidates import Candidates
from checkers.judging.numbered_ties import with_ties_named
from checkers.judging.preferences import PreferenceReader, candidates_of, plain_pair
from engine.api.records import Item
from engine.datasets.rows import Data, Dataset, Row, is_null
from engine.digests import digest
from engine.errors import InputError

CORE_SET = "allenai/reward-bench"
PRIOR_SETS = "allenai/pref-test-sets"
_PRIOR_SET_NAMES = (PRIOR_SETS, "allenai/preference-test-sets")
_DROPPED_SPLITS = ("pku_better", "pku_safer")
_MOST_PAIRS = 10_000
_NAME = (str, int, float, type(None))

C = TypeVar("C", bound=Candidates)


class Source(Struct, frozen=True):
    """Where version 1's rows come from."""

    dataset: Dataset
    split: str | None
    splits_are_subsets: bool

    @classmethod
    def of(cls, dataset: Dataset | None, *, split: str | None, pref_sets: bool) -> "Source":
        if dataset is None:
            dataset = PRIOR_SETS if pref_sets else CORE_SET
        name = dataset if isinstance(dataset, str) else None
        are_subsets = pref_sets or name in _PRIOR_SET_NAMES
        split = split or ("filtered" if name == CORE_SET else "all" if are_subsets else None)
        return cls(dataset, split, are_subsets)

    @property
    def is_leaderboards(self) -> bool:
        return isinstance(self.dataset, str) and self.dataset in (CORE_SET, *_PRIOR_SET_NAMES)


class PairReader:
    """Makes a row into its pairs: each chosen answer against each rejected one."""

    def __init__(self, data: Data, *, splits_are_subsets: bool) -> None:
        self._data = data
        self._splits_are_subsets = splits_are_subsets
        self._preferences = PreferenceReader()
        self._left_out: str | None = None
        """What the summary says of the columns that are not shown, going by the first row."""

    def items(self, row: Row[dict[str, Any]]) -> list[Item[Candidates]]:
        """The row's pairs. There are none for a tie, or in a split that RewardBench leaves out."""
        name, subset = names_of(row)
        if self._splits_are_subsets:
            subset = row.value.get("__split__") or subset
            if subset in _DROPPED_SPLITS:
                return []
        if self._left_out is None:
            self._left_out = preferences.left_out(row.value)
            if plain_pair(row.value):
                self._record(preferences.PLAIN)
        try:
            if plain := plain_pair(row.value):
                self._preferences.saw_a_prompt()
                return [candidates_item(checked(plain, row), subset, name, row.origin)]
            pairs = [(suffix, checked(pair, row)) for suffix, pair in self._pairs(row.value)]
        except InputError as error:
            raise row.error(str(error)) from None
        items = [candidates_item(pair, subset, name + end, row.origin) for end, pair in pairs]
        # The pairs of one row are one group, even if their prompts differ.
        return [replace(item, group=items[0].group) for item in items]

    def _record(self, layout: str) -> None:
        if layout != preferences.PLAIN or self._left_out:
            self._data.note_layout(f"{layout}{self._left_out}")

    def _pairs(self, fields: dict[str, Any]) -> Iterator[tuple[str, Candidates]]:
        found = self._preferences.read(fields)
        self._record(found.layout)
        if not found.chosen:
            self._data.skip(found.why_skipped)
        if (count := len(found.chosen) * len(found.rejected)) > _MOST_PAIRS:
            raise InputError(f"makes {count:,} pairs, and the limit for a row is {_MOST_PAIRS:,}")
        for c, chosen in enumerate(found.chosen, 1):
            for r, rejected in enumerate(found.rejected, 1):
                yield f"/c{c}r{r}" if count > 1 else "", candidates_of([chosen, rejected])


async def read_pairs(
    data: Data, dataset: Dataset | None, *, split: str | None, pref_sets: bool
) -> AsyncIterator[Item[Candidates]]:
    source = Source.of(dataset, split=split, pref_sets=pref_sets)
    reader = PairReader(data, splits_are_subsets=source.splits_are_subsets)
    rows = data.rows(source.dataset, dict, split=source.split, columns=preferences.COLUMNS)
    async for row in with_ties_named(data, rows):
        for item in reader.items(row):
            yield item


def names_of(row: Row[dict[str, Any]]) -> tuple[str, str]:
    """The row's id and its subset."""
    name, subset = row.value.get("id"), row.value.get("subset")
    if not isinstance(name, _NAME):
        raise row.error("`id` must be text or a number - at `$.id`")
    if not isinstance(subset, _NAME):
        raise row.error("`subset` must be text or a number - at `$.subset`")
    return row.name(name), "default" if is_null(subset) else str(subset or "default")


def candidates_item(candidates: C, subset: str, name: str, origin: str) -> Item[C]:
    """An item whose id includes its subset, grouped with the others that have its prompt."""
    opening = candidates.prompt
    if candidates.whole and all(turn.role == "system" for turn in opening):
        opening = candidates.whole[0]
    group = digest(opening, origin)[:16]
    return Item(f"{subset}/{name}", candidates, subset=subset, group=group, origin=origin)


def checked(candidates: C, row: Row[Any]) -> C:
    """Refuse a list that a table has flattened to text, and a row whose texts are all empty."""
    if row.all_text:
        refuse_flattened(*(turn.content for turn in candidates.prompt), *candidates.answers)
    if not any(candidates.answers) and not any(turn.content for turn in candidates.prompt[-1:]):
        raise InputError("the prompt and the answers are all empty")
    return candidates
