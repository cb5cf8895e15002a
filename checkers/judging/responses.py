"""Reads saved responses, whichever tool wrote them, and finds them by key or by prompt."""

import logging
import threading
from collections.abc import AsyncIterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from checkers.judging.answering import ID_COLUMNS
from checkers.judging.conversations import (
    HISTORY_COLUMNS,
    PROMPT_COLUMNS,
    answer_of,
    column_of,
    question_in,
    with_instructions,
)
from checkers.judging.messages import is_given, text_of
from engine.api import reasoning
from engine.api.models import Message, saved_reply
from engine.datasets.rows import Data, Dataset, Row, fields_present, is_null
from engine.datasets.sources import is_run_folder
from engine.digests import digest
from engine.errors import InputError
from engine.storage.log import filling, scratch_database
from engine.threads import in_thread

log = logging.getLogger("engine")

Fields = Mapping[str, Any]
Question = str | Sequence[Message]

_TEXT_PER_HOP = 2**20
_IDS = tuple(name for name in ID_COLUMNS if name != "key")
_ANSWERS = ("output", "completion")
_MODELS = ("model", "generator", "model_id")
COLUMNS = (
    "key",
    "response",
    "responses",
    *_IDS,
    *_ANSWERS,
    *_MODELS,
    *PROMPT_COLUMNS,
)


class Response(Struct):
    """What one model answered to one prompt. It has a `key`, an `id` or a `prompt`."""

    texts: list[str | None]
    """One for each sample. `None` is written as null, and a request that failed has none at all."""
    prompt: list[Message] | None = None
    key: str | None = None
    """The prompt's own key: a `key` column, or a batch request's `custom_id`."""
    id: str | None = None
    """Any other name that the row has. It may be only the row's number in another file."""
    model: str | None = None
    bare_prompt: str | None = None
    """The `prompt` column alone, if others add to it. The data set may not have those."""


async def read_responses(
    data: Data, dataset: Dataset, *, prefer_list: bool = False
) -> AsyncIterator[Row[Response]]:
    """One row for each prompt in a file, an iterable of rows or a run's folder.

    A row with both `response` and `responses` gives the list only with `prefer_list`.
    """
    held: Row[Response] | None = None
    rows = data._rows(_folder_of(dataset), dict, columns=COLUMNS, keyed=("key", "response"))
    async for row in rows:
        layout, response = _read(row, prefer_list)
        data._found(layout)
        if held and response.id and response.id == held.value.id and _is_later_sample(row.value):
            held.value.texts += response.texts
            continue
        if held:
            yield held
        held = Row(response, row.number, row.origin, row.all_text)
    if held:
        yield held


def response_in(row: Row[dict[str, Any]], *, prefer_list: bool = False) -> Response:
    return _read(row, prefer_list)[1]


def key_of(row: Row[Any], key: Any) -> str | None:
    """The key as text, if one is written."""
    return None if is_null(key) or key == "" else row.name(key)


def _folder_of(dataset: Dataset) -> Dataset:
    """The run's folder, if given its `results.jsonl`, which is unordered and has old results."""
    if isinstance(dataset, str | PathLike) and (path := Path(dataset)).name == "results.jsonl":
        return path.parent if is_run_folder(path.parent) else dataset
    return dataset


def _is_later_sample(fields: Fields) -> bool:
    sample = fields.get("attempt")
    return isinstance(sample, int) and sample > 1


def _read(row: Row[dict[str, Any]], prefer_list: bool) -> tuple[str | None, Response]:
    fields: Fields = row.value
    try:
        layout, fields = _in_our_layout(fields)
        response = _response(row, fields, prefer_list)
    except InputError as error:
        raise row.error(str(error)) from None
    except (LookupError, TypeError, AttributeError):
        raise row.error(f"holds no reply where one should be{fields_present(fields)}") from None
    if response.key is None and response.id is None and response.prompt is None:
        raise row.error(f"missing the field `prompt` (or `key`){fields_present(fields)}")
    return layout, response


def _in_our_layout(fields: Fields) -> tuple[str | None, Fields]:
    """The name of another tool's layout, and the row as we would have written it."""
    reply = fields.get("response")
    if isinstance(reply, str) or "responses" in fields:
        return None, fields
    if "doc" in fields and ("resps" in fields or "filtered_resps" in fields):
        return "lm-eval's samples", _from_lm_eval(fields)
    is_gemini = isinstance(reply, Mapping) and reply.keys() & {"candidates", "promptFeedback"}
    if "custom_id" in fields or is_gemini or ("key" in fields and is_given(fields.get("error"))):
        key = fields.get("custom_id", fields.get("key"))
        return "a batch API's output", {"key": key, "responses": _batch_replies(fields)}
    if isinstance(detail := fields.get("detail"), Mapping) and "status" in fields:
        failed: Fields = {} if "response" in detail else {"responses": []}
        return "a run's results", {"id": fields.get("id"), **detail, **failed}
    if "response" in fields:
        return None, fields
    if isinstance(choices := fields.get("choices"), list) and "question_id" in fields:
        return "Arena-Hard's answers", {**fields, "responses": list(map(_only_turn, choices))}
    if name := next((name for name in _ANSWERS if name in fields), None):
        return f"responses in `{name}`", {**fields, "response": fields[name]}
    return _from_conversation(fields)


def _response(row: Row[Any], fields: Fields, prefer_list: bool) -> Response:
    one, many = fields.get("response"), fields.get("responses")
    if not (is_null(many) or isinstance(many, list | tuple)):
        raise InputError("`responses` must be a list; a table holds one `response` in each row")
    if isinstance(many, list | tuple) and (prefer_list or is_null(one)):
        texts = [_text(each, "responses") for each in many]
    else:
        texts = [_text(one, "response")]
    turns, bare = question_in(fields), fields.get("prompt")
    is_bare = not isinstance(bare, str) or [turn.content for turn in turns] == [bare]
    return Response(
        texts,
        with_instructions(turns, fields) if turns else None,
        key_of(row, fields.get("key")),
        next(filter(None, (key_of(row, fields.get(name)) for name in _IDS)), None),
        next((text for name in _MODELS if isinstance(text := fields.get(name), str)), None),
        None if is_bare else bare,
    )


def _text(value: object, name: str) -> str | None:
    try:
        return None if is_null(value) else answer_of(value)
    except InputError as error:
        raise InputError(f"`{name}` {error}") from None


def _from_conversation(fields: Fields) -> tuple[str, Fields]:
    for name in HISTORY_COLUMNS:
        if isinstance(fields.get(name), list | tuple):
            *prompt, last = column_of(fields, name)
            if prompt and last.role == "assistant":
                return "whole conversations", {**fields, name: prompt, "response": last.content}
    raise InputError(
        f"missing the field `response` (or `responses`, a list){fields_present(fields)}; "
        "name another with --columns response=NAME"
    )


def _from_lm_eval(fields: Fields) -> Fields:
    """`resps` has every repeat of the request, and `filtered_resps` what lm-eval scored."""
    repeats = (fields.get("resps") or fields["filtered_resps"])[0]
    scored = (fields.get("filtered_resps") or [repeats])[0]
    samples = [repeats] if isinstance(repeats, str) else repeats
    if len(fields.get("resps", ())) > 1 or not all(isinstance(text, str) for text in samples):
        raise InputError("these samples of lm-eval hold likelihoods, and no generated text")
    one = scored if isinstance(scored, str) else None
    return {"id": fields.get("doc_id"), **fields["doc"], "response": one, "responses": samples}


def _only_turn(choice: Fields) -> object:
    turn, *later = choice["turns"]
    if later:
        raise InputError("`choices` has several turns, and a response is one")
    return turn


def _batch_replies(fields: Fields) -> list[str]:
    """The texts in a line of OpenAI's, Anthropic's or Gemini's output. A failure has none."""
    if isinstance(result := fields.get("result"), Mapping):
        return [_visible(result["message"]["content"])] if result["type"] == "succeeded" else []
    if fields.keys().isdisjoint(("response", "error")):
        raise InputError("is a request to a batch API; give the batch's output file")
    reply = fields.get("response") or {}
    body = reply.get("body", reply)
    is_refused = str(reply.get("status_code", 200)) != "200"
    if is_refused or fields.get("error") or not body or body.get("error"):
        return []
    if "choices" in body:
        return [_choice(choice) for choice in body["choices"]]
    if "output" in body:
        said = (o for o in body["output"] if o["type"] in ("message", "function_call"))
        return [_visible([part for each in said for part in each.get("content", [each])])]
    return [_visible(each.get("content", {}).get("parts")) for each in body.get("candidates", ())]


def _choice(choice: Fields) -> str:
    if "message" not in choice:
        return text_of(choice["text"])
    said = ("content", "refusal", "tool_calls")
    return answer_of({name: choice["message"].get(name) or "" for name in said})


def _visible(parts: list[Fields] | None) -> str:
    """A reply's parts without its reasoning, which a live call also keeps apart."""
    return "".join(
        text_of(part)
        for part in parts or ()
        if "thinking" not in part.get("type", "") and not part.get("thought")
    )


class AnswerFinder:
    """Takes the reasoning out of saved responses. `end` is the user's own marker for its end."""

    def __init__(self, end: str | None) -> None:
        self._end = end
        self._has_warned = False

    def __call__(self, response: str, prompt: str) -> str:
        answer = saved_reply(response, prompt, self._end).answer
        if not self._has_warned and (sign := reasoning.sign_of_reasoning(answer, prompt)):
            self._has_warned = True
            log.warning("Some saved responses %s", reasoning.advice_for(sign))
        return answer


class Saved(Struct, array_like=True):
    """One prompt's responses, as the index keeps them."""

    texts: list[str | None]
    origin: str
    wording: str | None
    """A digest of the question that was answered, without system text or outer white space."""
    bare_wording: str | None = None

    def answers(self, question: Question) -> bool:
        return self.has_wording(_digests(question, self.origin)[0])

    def has_wording(self, wording: str) -> bool:
        return self.wording is None or wording in (self.wording, self.bare_wording)


class ResponseIndex:
    """Joins responses to prompts, in memory that does not grow with the file.

    Of several rows for one prompt the last stands, though a failed request replaces nothing.
    """

    def __init__(self) -> None:
        self.rows = self.failures = 0
        self._decode = msgspec.msgpack.Decoder(Saved).decode
        self._writing = threading.Lock()
        self._db = scratch_database(
            "CREATE TABLE response (key TEXT, wording TEXT, exact TEXT, bare TEXT, saved BLOB)"
        )

    async def fill(self, rows: AsyncIterator[Row[Response]]) -> None:
        batch, size = [], 0
        async for row in rows:
            if not row.value.texts:
                self.failures += 1
                continue
            batch.append(entry := _entry(row))
            if (size := size + len(entry[-1])) > _TEXT_PER_HOP:
                await in_thread(self._add, batch)
                batch, size = [], 0
        await in_thread(self._add, batch, "key", "wording", "bare")

    def find(self, key: str | None, question: Question, origin: str) -> Saved | None:
        """The responses with this key or, if those answer other words, any that answer these."""
        wording, exact = _digests(question, origin)
        by_key = self._last("key = ? ORDER BY", key)
        if by_key and by_key.has_wording(wording):
            return by_key
        by_wording = self._last("wording = ? ORDER BY exact = ? DESC,", wording, exact)
        return by_wording or self._last("bare = ? ORDER BY", wording) or by_key

    def close(self) -> None:
        self._db.interrupt()  # a cancelled task leaves its thread at work
        with self._writing:
            self._db.close()

    def _last(self, condition: str, *values: str | None) -> Saved | None:
        query = f"SELECT saved FROM response WHERE {condition} rowid DESC LIMIT 1"
        found = self._db.execute(query, values).fetchone()
        return self._decode(found[0]) if found else None

    def _add(self, entries: list[tuple[Any, ...]], *indexed: str) -> None:
        with self._writing, filling():
            self._db.executemany("INSERT INTO response VALUES (?, ?, ?, ?, ?)", entries)
            for column in indexed:
                self._db.execute(f"CREATE INDEX by_{column} ON response ({column})")
        self.rows += len(entries)


def _digests(question: Question, origin: str) -> tuple[str, str]:
    """A digest of the question's words, to join by, and one of all of it, to break ties."""
    turns = [Message("user", question)] if isinstance(question, str) else question
    words = [turn.content.strip() for turn in turns if turn.role != "system"]
    return digest(words, origin), digest(turns, origin)


def _entry(row: Row[Response]) -> tuple[Any, ...]:
    response = row.value
    key, wording, exact = response.key or response.id, None, None
    if response.prompt:  # then an id is not trusted, as it may number the rows of another file
        key, (wording, exact) = response.key, _digests(response.prompt, row.origin)
    bare = _digests(response.bare_prompt, row.origin)[0] if response.bare_prompt else None
    try:
        saved = msgspec.msgpack.encode(Saved(response.texts, row.origin, wording, bare))
    except UnicodeError:
        raise row.error("holds half of a character (a lone surrogate)") from None
    return key, wording, exact, bare, saved
