"""Rows for a reward model: preference pairs, lone conversations, or best-of-n candidates."""

from collections.abc import AsyncIterator
from typing import Any, Literal

from msgspec.structs import replace

from checkers.conversations.columns import (
    HISTORY_COLUMNS,
    answer_of,
    column_of,
    prompt_in,
    with_instructions,
)
from checkers.conversations.messages import refuse_flattened
from checkers.judging import preferences
from checkers.judging.candidates import Candidates
from checkers.judging.numbered_ties import with_ties_named
from checkers.rewardbench.data.pairs import PairReader, Source, names_of
from engine.api.models import Message
from engine.api.records import Item, Result
from engine.datasets.columns import folded
from engine.datasets.rows import Data, Row, as_json_values, fields_present, is_null
from engine.errors import InputError

Kind = Literal["pair", "conversation", "best_of"]

_SCORED_COLUMNS = ("prompt", "chosen", "rejected", "messages", "output", "__split__")
_IN_LOWER_CASE = ("id", "subset", "question", "input", "instruction", "generator")
_ANSWERS = ("response", "completion", "output")
_COLUMNS = (*preferences.COLUMNS, *_ANSWERS, "generator")


class RewardRow(Candidates, frozen=True):
    kind: Kind
    columns: dict[str, Any]
    """The row's other columns, which the output files repeat."""
    role: str = "assistant"

    def conversations(self) -> list[list[Message]]:
        return self.whole or [[*self.prompt, Message(self.role, text)] for text in self.answers]


async def read_candidates(
    data: Data, source: Source, *, prioritize_scoring: bool, best_of: int
) -> AsyncIterator[Item[RewardRow]]:
    """Read the rows as items. The first row decides the kind of all of them."""
    kind, pairs = None, PairReader(data, splits_are_subsets=source.splits_are_subsets)
    rows = data.rows(source.dataset, dict, split=source.split, columns=_COLUMNS)
    async for row in with_ties_named(data, rows):
        kind = kind or _kind(row, prioritize_scoring)
        if kind == "pair":
            for pair in pairs.items(row):
                yield _with_columns(pair, row)
            continue
        try:
            candidates = _best_of(row, best_of) if kind == "best_of" else _alone(row, data)
        except InputError as error:
            raise row.error(str(error)) from None
        yield _unpaired_item(row, replace(candidates, columns=_other_columns(row)))


def is_pair(result: Result) -> bool:
    """Whether a result, scored or not, is that of a pair. Only pairs have a `group`."""
    return result.group is not None


def _kind(row: Row[dict[str, Any]], prioritize_scoring: bool) -> Kind:
    present = {name for name, value in row.value.items() if value is not None}
    if "messages" in present and prioritize_scoring:
        return "conversation"
    is_half = len(present & {"chosen", "rejected"}) == 1
    if preferences.has_preference(row.value) and not (is_half and "messages" in present):
        return "pair"
    if isinstance(row.value.get("output"), list | tuple) and "messages" not in present:
        return "best_of"
    if present & {"messages", "conversations", "conversation", *_ANSWERS}:
        return "conversation"
    wanted = (
        "the fields `chosen` and `rejected`, or `messages`, or a `response`, or a list `output`"
    )
    raise row.error(f"needs {wanted}{fields_present(row.value)}; name others with --columns")


def _with_columns(pair: Item[Candidates], row: Row[dict[str, Any]]) -> Item[RewardRow]:
    shown, columns = pair.data, _other_columns(row, pair.subset)
    data = RewardRow(shown.prompt, shown.answers, "pair", columns, whole=shown.whole)
    return Item(pair.id, data, subset=pair.subset, group=pair.group, task=shown, origin=pair.origin)


def _alone(row: Row[dict[str, Any]], data: Data) -> RewardRow:
    """A whole conversation, or a prompt and its one answer."""
    fields = row.value
    told = next((n for n in HISTORY_COLUMNS if isinstance(fields.get(n), list | tuple)), None)
    answers = (name for name in _ANSWERS if not is_null(fields.get(name)))
    # Beside a conversation, a number in one of these columns is a label.
    answer = next((n for n in answers if not (told and isinstance(fields[n], int | float))), None)
    turns = with_instructions(column_of(fields, told), fields) if told else []
    if answer and not (turns and turns[-1].role == "assistant"):
        data.note_layout(f"a prompt and its `{answer}`, which are scored without an accuracy")
        turns = [*prompt_in(fields), *column_of(fields, answer, "assistant")]
    if not turns:
        raise InputError(f"missing the field `messages` (or `response`){fields_present(fields)}")
    if row.all_text:
        refuse_flattened(*(turn.content for turn in turns))
    *prompt, last = turns
    return RewardRow(prompt, [last.content], "conversation", {}, last.role)


def _best_of(row: Row[dict[str, Any]], count: int) -> RewardRow:
    fields = row.value
    if not isinstance(outputs := fields.get("output"), list | tuple):
        raise InputError("`output` must be a list, as it is in the first row")
    if not outputs:
        raise InputError("`output` is an empty list")
    try:
        answers = [answer_of(output) for output in outputs[:count]]
    except InputError as error:
        raise InputError(f"an answer in `output` {error}") from None
    return RewardRow(prompt_in(fields), answers, "best_of", {})


def _unpaired_item(row: Row[dict[str, Any]], candidates: RewardRow) -> Item[RewardRow]:
    name, subset = names_of(row)
    # Each generator answers the same prompts, under the same ids.
    if candidates.kind == "best_of" and (generator := row.value.get("generator")):
        name = f"{generator}/{name}"
    sample = row.value.get("attempt") if "response" in row.value else None  # in a run's folder
    attempt = sample if type(sample) is int and sample > 0 and "messages" not in row.value else 1
    return Item(f"{subset}/{name}", candidates, attempt, subset, origin=row.origin)


def _other_columns(row: Row[dict[str, Any]], subset: str | None = None) -> dict[str, Any]:
    fields = row.value
    others = {name: value for name, value in fields.items() if name not in _SCORED_COLUMNS}
    if row.all_text:  # a header's own spelling is repeated too
        written = {folded(n): n for n in row.source if folded(n) not in _IN_LOWER_CASE}
        others = {n if n in row.source else written.get(folded(n), n): others[n] for n in others}
    if subset and subset == fields.get("__split__") and "subset" in others:
        others["subsubset"] = others.pop("subset")
    return as_json_values(others)
