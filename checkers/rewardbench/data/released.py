"""Rows as release 0.1 read them, for the folders that it began.

It showed a model less of a row than we do: no system or context column, no tool calls. Read in
full, such a row would make new requests, and the folder would be paid for again.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from checkers.judging.conversations import PROMPT_COLUMNS, has_content
from checkers.judging.preferences import MEDIA, PreferenceReader, candidates_of
from engine.api.models import Message
from engine.datasets.rows import Data, Row
from engine.errors import InputError

Fields = dict[str, Any]
Part = tuple[Fields, str]
"""What the release read of a row, under our own names, and the column that had the prompt."""

_Turns = str | list[Message]
_NOT_SHOWN = ("id", "subset", "__split__", "generator", "num_correct")


class _Pair(Struct):
    chosen: _Turns
    rejected: _Turns
    prompt: _Turns | None = None
    question: _Turns | None = None
    input: _Turns | None = None


class _Version2(Struct):
    prompt: _Turns
    chosen: str | list[str]
    rejected: str | list[str]


class _Conversation(Struct):
    messages: list[Message]


class _BestOf(Struct):
    output: list[str]
    prompt: _Turns | None = None
    instruction: _Turns | None = None


def pair(fields: Fields) -> Part:
    row = msgspec.convert(fields, _Pair)
    sides = {"chosen": row.chosen, "rejected": row.rejected}
    answers = {name: s if isinstance(s, str) else s[-1].content for name, s in sides.items()}
    if isinstance(row.chosen, list) and len(row.chosen) > 1:
        return {"prompt": row.chosen[:-1], **answers}, "chosen"
    name = next(n for n in ("prompt", "question", "input") if getattr(row, n) not in (None, []))
    return {"prompt": getattr(row, name), **answers}, name


def version_2(fields: Fields) -> Part:
    return msgspec.structs.asdict(msgspec.convert(fields, _Version2)), "prompt"


def conversation(fields: Fields) -> Part:
    return {"messages": msgspec.convert(fields, _Conversation).messages}, "messages"


def best_of(fields: Fields) -> Part:
    row = msgspec.convert(fields, _BestOf)
    name = next(name for name in ("prompt", "instruction") if getattr(row, name))
    return {"prompt": getattr(row, name), "output": row.output}, name


def _as_preference(row: Row[Fields]) -> object:
    found = PreferenceReader().read(row.value)
    return len(found.chosen), found.chosen and candidates_of([*found.chosen, *found.rejected])


def narrowed(
    row: Row[Fields],
    data: Data,
    part_of: Callable[[Fields], Part],
    read: Callable[[Row[Fields]], object] = _as_preference,
) -> Row[Fields]:
    """The part of the row that the release read, which the summary then says.

    It is the whole row if the release refused it, or if `read` makes the same of both.
    """
    try:
        fields, prompt_column = part_of(row.value)
    except (msgspec.ValidationError, IndexError, StopIteration):  # it has no answer or prompt
        return row
    part = replace(row, value={n: row.value[n] for n in _NOT_SHOWN if n in row.value} | fields)
    with suppress(InputError):
        if read(row) == read(part):
            return row
    others = (name for name in (*PROMPT_COLUMNS, *MEDIA) if name != prompt_column)
    names = [f"`{name}`" for name in others if has_content(row.value.get(name))]
    data._unshown.update(names or ["some turns or tool calls"])
    return part
