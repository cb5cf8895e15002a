"""Folders of format 1. No other module knows that there is any format but the present one.

Reading such a folder changes nothing in it. Resuming or rescoring it converts it for good.

In format 1, a call's key was one digest of the request, its token limit and its item, and kept
rows and requests referred to each other's texts. A result did not record which code had made it,
so each is made again from its replies.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from engine.api.models import DEFAULT_CAP, ChatRequest, Message
from engine.api.options import masked
from engine.api.records import Summary
from engine.digests import digest
from engine.storage import kept
from engine.storage.calls import CALLS, MOVES, Asked, Call, Claim, Renamed, content_of, key_of
from engine.storage.kept import INPUTS, REQUESTS, KeptInput, KeptRequest, KeptRequests, KeptWriter
from engine.storage.log import Index, Log, replace_file
from engine.storage.manifest import FORMAT, MANIFEST, Manifest

_OLD_INPUTS, _OLD_REQUESTS = "kept_inputs.jsonl", "kept_requests.jsonl"
_RESPONDER = "generate_"
_CAP_OPTIONS = ("max_tokens", "generate_max_tokens")
_JUDGES_CAPS = (2048, 1024, 4096)
"""The limits that the built-in judges asked for, where the user gave none."""
_LONG = 24
_REFERENCE = "\0"
_DAMAGED = (ValueError, LookupError, msgspec.DecodeError)


def manifest(fields: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The fields of `run.json` in the present format."""
    if fields["format"] == FORMAT:
        return fields
    options, identity = fields.get("options", {}), fields.get("identity", {})
    for recorded, name in product((options, identity), ("extra_body", f"{_RESPONDER}extra_body")):
        if name in recorded:
            recorded[name] = masked(recorded[name])
    calls = folder / CALLS
    return fields | {
        "format": FORMAT,
        "variants": fields.get("extra_bodies", []),
        "responder": _RESPONDER if options.get("generate") else None,
        "draws_by_id": True,
        "upgraded": {
            "caps_in_keys": [identity[name] for name in _CAP_OPTIONS if identity.get(name)],
            "cap": identity.get("max_tokens"),
            "at": calls.stat().st_mtime if calls.exists() else None,
        },
    }


def renamed(run: Manifest) -> Renamed | None:
    """How to find the calls whose requests the folder did not keep, once an item asks again."""
    if not (old := run.upgraded):
        return None

    def completed(call: Call, cap: int | None) -> Call:
        # The first release recorded no limit with a reply. Only the user's own raise outdates it.
        had = (
            cap if run.options.get("max_tokens") == old["cap"] else old["cap"] or min(_JUDGES_CAPS)
        )
        return replace(call, max_tokens=call.max_tokens or had, at=call.at or old["at"])

    return Renamed(partial(_old_keys, old["caps_in_keys"]), completed)


def _old_keys(users_caps: Sequence[int], asked: Asked) -> Iterator[str]:
    requests = [asked.request]
    if isinstance(request := asked.request, ChatRequest):
        firm = tuple(name for name in request.optional if name != "max_tokens")
        place = "temperature" in firm
        preferred = (*firm[:place], "max_tokens", *firm[place:])
        requests += [replace(request, max_tokens=c, optional=firm) for c in (*users_caps, None)]
        requests += [replace(request, max_tokens=c, optional=preferred) for c in _JUDGES_CAPS]
    for each in requests:
        yield f"{digest((asked.model, each, asked.item.id, asked.item.attempt))}-{asked.ordinal}"


def earlier_folder(
    wanted: Path, benchmark: str, options: Mapping[str, Any], cap: int | None
) -> Path | None:
    """The folder that a command had before, when the token limit was part of its name.

    `options` are those that name a folder now, with paths relative to the project.
    """
    found = []
    start = wanted.name.rpartition("-")[0].partition("=")[0]
    for path in wanted.parent.glob(f"{start}*/{MANIFEST}"):
        with suppress(OSError, msgspec.DecodeError, LookupError):
            old = msgspec.json.decode(path.read_bytes(), type=dict)
            is_old = old["format"] < FORMAT or old["upgraded"]
            is_named_by_us = re.search("-[0-9a-f]{8}$", path.parent.name)
            is_ours = is_old and is_named_by_us and old["benchmark"] == benchmark
            pairs = ((old["options"].get(name, now), now) for name, now in options.items())
            if is_ours and all(_is_same(*pair, path.parent) for pair in pairs):
                had = old["options"].get("max_tokens")
                found.append((had == cap, had or DEFAULT_CAP, path.parent))
    return max(found)[-1] if found else None


def _is_same(old: object, now: object, folder: Path) -> bool:
    """Paths were recorded whole, and their project may have been moved or copied since."""
    if isinstance(old, list) and isinstance(now, list):
        return len(old) == len(now) and all(map(partial(_is_same, folder=folder), old, now))
    if not (isinstance(old, str) and old.startswith("/") and old.endswith(f"/{now}")):
        return old == now
    project = Path(old.removesuffix(str(now)))
    has_moved = not (os.path.isfile(old) or Path.cwd() in project.parents)
    return has_moved or (project / os.path.relpath(folder)).exists()


def statuses_left_out(summary: Summary | None) -> tuple[str, ...]:
    """Results of format 1 have a score of 0 where they have none. Only the summary says so."""
    is_left_out = summary and summary.detail.get("unscored") == "left out"
    return ("unreadable", "truncated") if is_left_out else ()


def converted(folder: Path, name: str) -> Log | None:
    """A temporary log in the present format, if the folder has this one only in the old."""
    source, convert = _CONVERSIONS.get(name, ("", None))
    if not (convert and (folder / source).exists()) or (folder / name).exists():
        return None
    convert(folder, log := Log.temporary())
    log.is_kept = False
    return log


def in_place(folder: Path) -> None:
    """Convert the files. A kill at any point leaves a folder that can be converted again."""
    for name in _CONVERSIONS:
        if log := converted(folder, name):
            with closing(log):
                replace_file(folder / name, log.blocks())
    for name in (_OLD_REQUESTS, _OLD_INPUTS):
        (folder / name).unlink(missing_ok=True)


Piece = str | int | list[int]
"""A text; or the offset of the line that holds it; or a long text's number, and perhaps a span."""


class _OldInput(Struct):
    id: str | None = None
    attempt: int = 1
    input: str = ""
    number: int = 0
    row: Any = None
    """The row, or the offset of an earlier line that holds it."""
    data: Any = None
    skipped: str | None = None


class _OldRequests(Struct):
    id: str
    attempt: int
    input: str
    requests: list[tuple[str, str, list[tuple[str, list[Piece]]], dict[str, Any]]]


def _old_manifest(folder: Path) -> Any:
    return msgspec.json.decode((folder / MANIFEST).read_bytes())


def _convert_inputs(folder: Path, into: Log) -> None:
    writer, encode = KeptWriter(into), msgspec.json.encode
    has_responses = _old_manifest(folder)["options"].get("responses")
    with closing(Log.for_reading(folder / _OLD_INPUTS)) as inputs:
        for line in inputs.records(_OldInput):
            try:
                row, data = _row_and_data(line, inputs)
            except _DAMAGED:
                continue
            if has_responses and isinstance(data, dict) and "response" in data.get("fields", ()):
                data["saved"] = {"text": data["fields"].pop("response")}  # as a judge now has it
            texts = None if row is None else encode(row).decode(), encode(_in_order(data, row))
            writer.add(
                KeptInput(line.id, line.attempt, line.input, line.number, *texts, line.skipped)
            )
    writer.flush()


def _convert_requests(folder: Path, into: Log) -> None:
    writer = KeptWriter(into)
    for line, asked in _requests(folder):
        writer.add(
            KeptRequests(line.id, line.attempt, line.input, [KeptRequest.of(*a) for a in asked])
        )
    writer.flush()


def _convert_keys(folder: Path, into: Log) -> None:
    """Give each call whose request was kept its present key, so that it is found by content."""
    old = _old_manifest(folder)
    variants = dict(zip(old["models"], old.get("extra_bodies", ()), strict=False))
    with closing(Log.for_reading(folder / CALLS)) as calls:
        size = calls.size
    for line, asked in _requests(folder):
        item, times = Claim("", line.id, line.attempt, line.input), Counter[str]()
        for key, model, request in asked:
            content = content_of(model + variants.get(model, ""), request)
            now = key_of(content, item, times[content])
            into.append(replace(item, key=now, was=key, before=size))
            times[content] += 1


def _requests(folder: Path) -> Iterator[tuple[_OldRequests, list[tuple[str, str, ChatRequest]]]]:
    with (
        closing(Log.for_reading(folder / _OLD_INPUTS)) as inputs,
        closing(Log.for_reading(folder / _OLD_REQUESTS)) as log,
        closing(Index(inputs, _OldInput, _OldInput, kept.key_of)) as index,
    ):
        for line in log.records(_OldRequests):
            if not (its_input := index.get(kept.key_of(line))):  # its row has changed since
                continue
            try:
                texts = _long_texts(_row_and_data(its_input, inputs)[1])
                asked = [
                    (key, model, _request(turns, parameters, partial(_text, texts, log)))
                    for key, model, turns, parameters in line.requests
                ]
            except _DAMAGED:  # its calls are still found by their old keys
                continue
            yield line, asked


def _request(
    turns: list[tuple[str, list[Piece]]], parameters: dict[str, Any], text: Callable[[Piece], str]
) -> ChatRequest:
    messages = [Message(role, "".join(map(text, pieces))) for role, pieces in turns]
    return replace(msgspec.convert(parameters, ChatRequest), messages=messages)


def _row_and_data(line: _OldInput, inputs: Log) -> tuple[Any, Any]:
    row = line.row
    if isinstance(row, int):
        row = msgspec.json.decode(inputs.line_at(row), type=_OldInput).row
    texts = _long_texts(row)

    def restored(value: Any) -> Any:
        if isinstance(value, list):
            return [restored(each) for each in value]
        if not isinstance(value, dict):
            return value
        if value.keys() == {_REFERENCE}:
            return _text(texts, inputs, value[_REFERENCE])
        return {name: restored(each) for name, each in value.items()}

    return row, restored(line.data)


def _text(texts: Sequence[str], log: Log, piece: Piece) -> str:
    if isinstance(piece, str):
        return piece
    if isinstance(piece, int):
        return msgspec.json.decode(log.line_at(piece), type=str)
    number, *span = piece
    return texts[number][slice(*span)] if span else texts[number]


def _parts(value: Any) -> list[Any]:
    """A JSON value and all that it holds, from the outermost in."""
    values = [value]
    for each in values:
        values += each.values() if isinstance(each, dict) else each if type(each) is list else ()
    return values


def _long_texts(value: Any) -> list[str]:
    return [each for each in _parts(value) if isinstance(each, str) and len(each) >= _LONG]


def _in_order(data: Any, row: Any) -> Any:
    """Kept data had sorted keys, but a template prints an object in the order of the row's."""
    orders = {frozenset(each): list(each) for each in _parts(row) if isinstance(each, dict)}
    for each in _parts(data):
        if isinstance(each, dict):
            each.update({name: each.pop(name) for name in orders.get(frozenset(each), ())})
    return data


_CONVERSIONS: Mapping[str, tuple[str, Callable[[Path, Log], None] | None]] = {
    MOVES: (_OLD_REQUESTS, _convert_keys),
    REQUESTS: (_OLD_REQUESTS, _convert_requests),
    INPUTS: (_OLD_INPUTS, _convert_inputs),
}
