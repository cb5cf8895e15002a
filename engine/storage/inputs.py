"""Writes and reads `kept_inputs.jsonl` and `kept_requests.jsonl`, which hold each long text once.

The user's row is kept whole. An item's data mostly repeats the texts of its row, and a request
those of the item's data, so each refers to those texts by their number.
"""

import asyncio
import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from engine.api.contract import fingerprint_of
from engine.api.models import ChatRequest, Message
from engine.api.records import Item, ItemHeader
from engine.datasets.rows import Row, as_json_values, as_plain
from engine.errors import InputError, RunStopped
from engine.storage.log import Log
from engine.text import encodable

INPUTS, REQUESTS = "kept_inputs.jsonl", "kept_requests.jsonl"

logger = logging.getLogger("engine")

_LONG = 24
_MOST_SEARCHED = 128
_REMEMBERED_CHARACTERS = 2**20
_BUFFERED_BYTES = 2**18
_REFERENCE = "\0"
"""The only key of an object that stands for a text in an item's data."""
_PARAGRAPH_ENDS = re.compile(r"(?<=\n\n)")

_encode = msgspec.json.Encoder(enc_hook=as_plain).encode
_decode = msgspec.json.Decoder().decode

Piece: TypeAlias = str | int | Sequence[int]
"""A text itself; or the offset of the line of this file that holds it; or the number of a long
text of the row or the data, followed by a start and an end if only that part of it is meant."""
_Asked: TypeAlias = tuple[str, ChatRequest, list[Message]]


class KeptInput(Struct, omit_defaults=True, gc=False):
    """A line of `kept_inputs.jsonl`: an item, or a row that was skipped."""

    id: str | None = None
    attempt: int = 1
    input: str = ""
    number: int = 0
    """The row's place in its data set, or 0 if the item was not made from one row."""
    row: Raw = Raw()
    """The row, or the offset of an earlier line that holds it."""
    data: Any = None
    skipped: str | None = None


class KeptRequest(Struct, gc=False, array_like=True):
    key: str
    model: str
    messages: list[tuple[str, list[Piece]]]
    parameters: Any


class KeptRequests(Struct, gc=False):
    """A line of `kept_requests.jsonl`: what was asked in one evaluation of an item."""

    id: str
    attempt: int
    input: str
    requests: list[KeptRequest]


class Key(Struct, gc=False):
    """The start of a line about an item, in any of a run's files."""

    id: str
    attempt: int = 1
    input: str = ""


def key_of(line: Any) -> str:
    return f"{line.attempt}:{line.input}"


class _Writer:
    """Appends lines to a log. A text is written again only once it has been forgotten."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._buffer = bytearray()
        self._offsets: dict[str, int] = {}
        self._remembered = 0

    def flush(self) -> None:
        lines, self._buffer = bytes(self._buffer), bytearray()
        try:
            self._log.write(lines)
        except BaseException:
            self._forget()
            raise

    def _append(self, record: object) -> int:
        offset = self._log.size + len(self._buffer)
        self._buffer += _encode(record)
        self._buffer += b"\n"
        return offset

    def _stored(self, text: str) -> Piece:
        if len(text) < _LONG:
            return text
        if (offset := self._offsets.get(text)) is None:
            self._make_room(text)
            offset = self._offsets[text] = self._append(text)
        return offset

    def _make_room(self, text: str) -> None:
        if self._remembered > _REMEMBERED_CHARACTERS:
            self._forget()
        self._remembered += len(text) + 100

    def _forget(self) -> None:
        self._offsets.clear()
        self._remembered = 0


class InputWriter(_Writer):
    """Call `flush` at the end. Items that share a row must come one after another."""

    def __init__(self, log: Log) -> None:
        super().__init__(log)
        self._row: Row[Any] | None = None
        self._row_json = b""
        self._texts: list[str] = []
        self._has_room = True

    def flush(self) -> None:
        """A disk with no room for the inputs may still have room for the results."""
        try:
            if self._has_room:
                super().flush()
        except RunStopped as error:
            self._has_room = False
            self._log.clear()
            warn_not_kept(error)
        self._buffer.clear()

    def add(self, item: Item[Any], head: ItemHeader, row: Row[Any] | None) -> None:
        """`row` is the one last read, which is the item's unless their origins differ."""
        self._take(row if row and (item.origin or row.origin).startswith(row.origin) else None)
        data = self._with_references(_plain(item.data))
        self._add_line(KeptInput(head.id, head.attempt, head.input, data=data))

    def add_skipped(self, row: Row[Any], reason: str) -> None:
        if row is not self._row:
            self._take(row)
            self._add_line(KeptInput(skipped=reason))

    def _take(self, row: Row[Any] | None) -> None:
        if row is not self._row:
            self._row = row
            self._row_json, fields = _as_json(row._source) if row else (b"", None)
            self._texts = long_texts(fields)

    def _with_references(self, data: Any) -> Any:
        """Put a reference in the place of each long text."""
        containers: list[Any] = [root := [data]]
        for each in containers:
            for place, value in each.items() if type(each) is dict else enumerate(each):
                if (kind := type(value)) is str:
                    if len(value) >= _LONG:
                        each[place] = {_REFERENCE: self._find(value)}
                elif kind is dict or kind is list:
                    containers.append(value)
                elif kind is tuple:
                    each[place] = value = list(value)
                    containers.append(value)
        return root[0]

    def _find(self, text: str) -> Piece:
        if text in self._texts:
            return [self._texts.index(text)]
        for number, whole in enumerate(self._texts[:_MOST_SEARCHED]):
            if (start := whole.find(text)) >= 0:
                return [number, start, start + len(text)]
        return self._stored(text)

    def _add_line(self, line: KeptInput) -> None:
        if self._row:
            line.number, line.row = self._row.number, Raw(self._row_json)
        offset = self._append(line)
        if not self._row_json.isdigit():
            self._row_json = b"%d" % offset
        if len(self._buffer) > _BUFFERED_BYTES:
            self.flush()


class RequestWriter(_Writer):
    """Holds an item's requests until it has been evaluated, and then writes them as one line."""

    def __init__(self, log: Log) -> None:
        super().__init__(log)
        self._asked: dict[tuple[str, int], dict[str, _Asked]] = {}
        self._wordings: dict[str, list[Piece]] = {}
        self._evaluated: list[tuple[ItemHeader, object]] = []

    def note(self, item: ItemHeader, key: str, model: str, request: ChatRequest) -> None:
        # A benchmark may go on to add turns to the same list.
        sent = model, request, [*request.messages]
        self._asked.setdefault((item.id, item.attempt), {})[key] = sent

    def save(self, item: ItemHeader, data: object) -> None:
        self._add_line(item, data)
        self.flush()

    def save_soon(self, item: ItemHeader, data: object) -> None:
        """Save together all that end in one turn of the loop, which takes about half as long."""
        if not self._evaluated:
            asyncio.get_running_loop().call_soon(self.save_evaluated)
        self._evaluated.append((item, data))

    def save_evaluated(self) -> None:
        evaluated, self._evaluated = self._evaluated, []
        for item, data in evaluated:
            self._add_line(item, data)
        with suppress(RunStopped):  # a full disk stops the run when a result cannot be written
            if evaluated:
                self.flush()

    def _add_line(self, item: ItemHeader, data: object) -> None:
        if not (asked := self._asked.pop((item.id, item.attempt), None)):
            return
        texts = long_texts(_plain(data))[:_MOST_SEARCHED]
        requests = []
        for key, (model, request, turns) in asked.items():
            messages = [self._message(message, texts) for message in turns]
            requests.append(KeptRequest(key, model, messages, replace(request, messages=())))
        self._append(KeptRequests(item.id, item.attempt, item.input, requests))

    def _message(self, message: Message, texts: list[str]) -> tuple[str, list[Piece]]:
        if type(message) is not Message or type(content := message.content) is not str:
            return "message", self._wording(_encode(message).decode())
        if known := self._wordings.get(content):
            return message.role, known
        pieces: list[Piece] = []
        done, wordings = 0, self._wordings
        for start, end, number in _occurrences(texts, content):
            if start >= done:
                pieces += wordings.get(between := content[done:start]) or self._wording(between)
                pieces.append([number])
                done = end
        return message.role, pieces + (wordings.get(rest := content[done:]) or self._wording(rest))

    def _wording(self, text: str) -> list[Piece]:
        """Text between the item's own mostly recurs. Where it does not, most paragraphs do."""
        if (pieces := self._wordings.get(text)) is None:
            self._make_room(text)
            pieces = [self._stored(part) for part in _PARAGRAPH_ENDS.split(text) if part]
            self._wordings[text] = pieces
        return pieces

    def _forget(self) -> None:
        super()._forget()
        self._wordings.clear()


def unchanged_data(item: Item[Any], head: ItemHeader) -> object:
    """The data for requests to refer to. There is none if `evaluate` has changed what was kept."""
    if isinstance(item.data, Struct) and item.data.__struct_config__.frozen:
        return item.data
    with suppress(InputError):
        if fingerprint_of(item)[0] == head.input:
            return item.data
    return None


def warn_not_kept(error: RunStopped) -> None:
    logger.warning("The run goes on without a copy of its inputs: %s.", error)


def _occurrences(texts: Iterable[str], content: str) -> list[tuple[int, int, int]]:
    """Where each text stands. Its opening is searched for first, which is much the faster."""
    found = []
    for number, text in enumerate(texts):
        start = content.find(text[:_LONG])
        if start >= 0 and not content.startswith(text, start):
            start = content.find(text, start)
        if start >= 0:
            found.append((start, start + len(text), number))
    return sorted(found)


def _plain(data: object) -> Any:
    return msgspec.to_builtins(data, str_keys=True, order="deterministic", enc_hook=_decode)


def _as_json(source: str | Mapping[str, Any]) -> tuple[bytes, Any]:
    """The row as one line of strict JSON, and what that decodes to."""
    with suppress(ValueError, TypeError, OverflowError):
        line = source.strip().encode() if isinstance(source, str) else _encode(source)
        return line.replace(b"\n", b" "), _decode(line)
    # Such as NaN, or half of a character, in a column that the benchmark does not read.
    fields = json.loads(source) if isinstance(source, str) else as_json_values(source)
    line = _encode(json.loads(encodable(json.dumps(fields, ensure_ascii=False))))
    return line, _decode(line)


def long_texts(value: Any) -> list[str]:
    """The long strings in a JSON value, from the outermost in."""
    texts, values = [], [value]
    for each in values:
        if (kind := type(each)) is str:
            if len(each) >= _LONG:
                texts.append(each)
        elif kind is dict:
            values += each.values()
        elif kind is list or kind is tuple:
            values += each
    return texts


def row_of(line: KeptInput, inputs: Log) -> Any:
    """The item's row, or `None`."""
    row = _decode(line.row) if line.row else None
    if isinstance(row, int):
        return _decode(msgspec.json.decode(inputs.line_at(row), type=KeptInput).row)
    return row


def data_of(line: KeptInput, inputs: Log) -> Any:
    texts = long_texts(row_of(line, inputs))

    def restored(value: Any) -> Any:
        if isinstance(value, list):
            return [restored(each) for each in value]
        if not isinstance(value, dict):
            return value
        if value.keys() == {_REFERENCE}:
            return _text_of(value[_REFERENCE], texts, inputs)
        return {name: restored(each) for name, each in value.items()}

    return restored(line.data)


def messages_of(request: KeptRequest, data: Any, requests: Log) -> list[Message]:
    texts = long_texts(data)
    return [
        Message(role, "".join(_text_of(piece, texts, requests) for piece in pieces))
        for role, pieces in request.messages
    ]


def _text_of(piece: Piece, texts: Sequence[str], log: Log) -> str:
    if isinstance(piece, str):
        return piece
    if isinstance(piece, int):
        return msgspec.json.decode(log.line_at(piece), type=str)
    number, *span = piece
    return texts[number][slice(*span)] if span else texts[number]
