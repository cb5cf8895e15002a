"""Reads saved responses, whichever tool wrote them."""

from collections.abc import AsyncIterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal, get_args

from msgspec import Struct
from msgspec.structs import replace

from checkers.conversations.columns import (
    HISTORY_COLUMNS,
    PROMPT_COLUMNS,
    answer_of,
    column_of,
    conversation_of,
    question_in,
    with_instructions,
)
from checkers.conversations.messages import as_text, is_given, text_of
from checkers.responses.prompts import ID_COLUMNS, TURN_COLUMNS, listed, script_of, split_turns
from engine.api.models import Finish, Message, saved_reply
from engine.datasets.rows import Data, Dataset, Row, fields_present, is_null
from engine.datasets.sources import is_run_folder
from engine.errors import InputError

Fields = Mapping[str, Any]

_NAMES = ("key", *ID_COLUMNS, "task_id")
_ANSWERS = ("output", "completion")
_PROBLEMS = ("problem", "Problem", "Question")  # as in MATH, AIME and GPQA
_MODELS = ("model", "generator", "model_id")
_FINISHES = ("finish", "engine_finish", "finish_reason", "stop_reason", "finishReason")
_ENDINGS = {
    **dict.fromkeys(("length", "max_tokens", "MAX_TOKENS", "incomplete"), "length"),
    **dict.fromkeys(("refusal", "content_filter"), "refusal"),
    "failed": "failed",
}
_FAILED_CALL = "$ERROR$"  # Arena-Hard's and MT-Bench's mark
COLUMNS = (
    *("response", "responses", "problem"),
    *(*_NAMES, *_ANSWERS, *_MODELS, *PROMPT_COLUMNS, *TURN_COLUMNS),
)


class Response(Struct, frozen=True, omit_defaults=True):
    """One sample: its text as it was written, reasoning included, or else why there is none."""

    text: str | None = None
    finish: Finish = "stop"
    problem: Literal["missing", "null", "failed"] | None = None
    later: tuple["Response", ...] = ()
    """The answers to a row's later turns."""


MISSING, FAILED = Response(problem="missing"), Response(problem="failed")


class Saved(Struct):
    """What one model answered to one prompt. It has a `name`, a `prompt` or both."""

    responses: list[Response]
    prompt: list[Message] | None = None
    name: str | None = None
    """The prompt's id or key, or a batch request's `custom_id`."""
    attempt: int = 0
    """The sample's number, in a run's folder."""
    model: str | None = None
    bare_prompt: str | None = None
    """The `prompt` column alone, if others add to it. The data set may not have those."""
    later: Sequence[str] = ()
    """The questions of its later turns."""

    @property
    def script(self) -> list[Message]:
        return script_of(self.prompt or (), self.later)


async def read_saved(
    data: Data, dataset: Dataset, *, prefer_list: bool = True
) -> AsyncIterator[Row[Saved]]:
    """The rows of a file, an iterable of rows or a run's folder."""
    documents = set[object]()
    async for row in data.rows(
        _folder_of(dataset), dict, columns=COLUMNS, keyed=("key", "response")
    ):
        if "filter" in row.value and (number := row.value.get("doc_id")) is not None:
            if number in documents:  # lm-eval repeats a document's samples for each filter
                continue
            documents.add(number)
        layout, saved = _read(row, data, prefer_list)
        data.note_layout(layout)
        yield Row(saved, row.number, row.origin, row.all_text)


def saved_in(row: Row[dict[str, Any]], *, prefer_list: bool = False) -> Saved:
    return _read(row, Data(), prefer_list)[1]


def response_in(value: object, finish: object = None, name: str = "response") -> Response:
    """From a text, a message or a list of turns. Several turns become a transcript."""
    if isinstance(value, Response):
        return value
    if finish == "failed" and not is_given(value):
        return FAILED
    if is_null(value):
        return Response(problem="null")
    ending: Any = finish if finish in get_args(Finish) else "stop"
    try:
        turns = conversation_of(value, "assistant")
    except InputError as error:
        raise InputError(f"`{name}` {error}") from None
    if len(turns) == 1:
        text = turns[0].content
        return Response(text, ending, "failed" if text == _FAILED_CALL else None)
    # Reasoning that stood inside the transcript would hide all the turns before it.
    replies = [saved_reply(turn.content, finish=ending) for turn in turns]
    said = [
        Message(turn.role, reply.answer) if turn.role == "assistant" else turn
        for turn, reply in zip(turns, replies, strict=True)
    ]
    return Response(as_text(said), replies[-1].finish)


def answers_in(values: Sequence[object], finish: object = None) -> Response:
    """From an answer for each turn. `finish` is how the last ended, or that the next one failed."""
    *earlier, last = [*values, FAILED] if finish == "failed" or not values else values
    first, *later = *map(response_in, earlier), response_in(last, finish)
    return replace(first, later=tuple(later))


def finish_in(fields: Fields) -> str | None:
    """How the row's response ended, if a run, an export or a server has written that down."""
    if fields.get("engine_status") in ("error", "not_run") and not is_given(fields.get("response")):
        return "failed"
    written = (fields.get(name) for name in _FINISHES)
    return next(
        (_ENDINGS[each] for each in written if isinstance(each, str) and each in _ENDINGS), None
    )


def _folder_of(dataset: Dataset) -> Dataset:
    """The run's folder, if given its `results.jsonl`, which is unordered and has old results."""
    if isinstance(dataset, str | PathLike) and (path := Path(dataset)).name == "results.jsonl":
        return path.parent if is_run_folder(path.parent) else dataset
    return dataset


def _read(row: Row[dict[str, Any]], data: Data, prefer_list: bool) -> tuple[str | None, Saved]:
    fields: Fields = row.value
    try:
        layout, fields = _in_our_layout(fields, data)
        saved = _saved(row, fields, prefer_list)
    except InputError as error:
        raise row.error(str(error)) from None
    except (LookupError, TypeError, AttributeError):
        raise row.error(f"holds no reply where one should be{fields_present(fields)}") from None
    if saved.name is None and saved.prompt is None:
        advice = "name another with --columns prompt=NAME"
        raise row.error(f"missing the field `prompt` (or `key`){fields_present(fields)}; {advice}")
    return layout, saved


def _in_our_layout(fields: Fields, data: Data) -> tuple[str | None, Fields]:
    """The name of another tool's layout, and the row as we would have written it."""
    reply = fields.get("response")
    if isinstance(reply, str) or "responses" in fields:
        return None, fields
    if "doc" in fields and ("resps" in fields or "filtered_resps" in fields):
        return "lm-eval's samples", _from_lm_eval(fields, data)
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
        return "MT-Bench's or Arena-Hard's answers", {
            **fields,
            "responses": [answers_in(choice["turns"]) for choice in choices],
        }
    if "task_id" in fields and "solution" in fields:
        return "EvalPlus's samples", {**fields, "response": fields["solution"]}
    if name := next((name for name in _ANSWERS if name in fields), None):
        return f"responses in `{name}`", {**fields, "response": fields[name]}
    return _from_conversation(fields)


def _saved(row: Row[Any], fields: Fields, prefer_list: bool) -> Saved:
    one, many, attempt = fields.get("response"), fields.get("responses"), fields.get("attempt")
    later: list[str] = []
    if (
        not fields.keys().isdisjoint(TURN_COLUMNS)
        and is_null(many)
        and (is_null(one) or listed(one))
    ):
        fields, later = split_turns(fields)
    if not (is_null(many) or isinstance(many, list | tuple)):
        raise InputError("`responses` must be a list; a table holds one `response` in each row")
    if isinstance(many, list | tuple) and (prefer_list or is_null(one)):
        responses = [response_in(each, name="responses") for each in many] or [FAILED]
    elif later and listed(one):
        responses = [answers_in(listed(one), finish_in(fields))]
    else:
        responses = [response_in(one, finish_in(fields))]
    turns, bare = question_in(fields), fields.get("prompt")
    name = next(filter(None, (row.written(fields.get(name)) for name in _NAMES)), None)
    if not (turns or name):
        turns = question_in({"prompt": next(filter(None, map(fields.get, _PROBLEMS)), None)})
    is_bare = not isinstance(bare, str) or [turn.content for turn in turns] == [bare]
    return Saved(
        responses,
        with_instructions(turns, fields) if turns else None,
        name,
        attempt if type(attempt) is int else 0,
        next((text for name in _MODELS if isinstance(text := fields.get(name), str)), None),
        None if is_bare else bare,
        later,
    )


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


def _from_lm_eval(fields: Fields, data: Data) -> Fields:
    """`resps` has every repeat of the request, and `filtered_resps` what lm-eval scored."""
    repeats = (fields.get("resps") or fields["filtered_resps"])[0]
    scored = (fields.get("filtered_resps") or [repeats])[0]
    samples = [repeats] if isinstance(repeats, str) else repeats
    if len(fields.get("resps", ())) > 1 or not all(isinstance(text, str) for text in samples):
        raise InputError("these samples of lm-eval hold likelihoods, and no generated text")
    one = scored if isinstance(scored, str) else None
    # `doc_id` is only the document's place in its data set.
    return {**data.renamed(fields["doc"]), "response": one, "responses": samples}


def _batch_replies(fields: Fields) -> list[Response]:
    """Those in a line of OpenAI's, Anthropic's or Gemini's output. A failure has none."""
    if isinstance(result := fields.get("result"), Mapping):
        if result["type"] != "succeeded":
            return []
        return [response_in(_visible(result["message"]["content"]), finish_in(result["message"]))]
    if fields.keys().isdisjoint(("response", "error")):
        raise InputError("is a request to a batch API; give the batch's output file")
    reply = fields.get("response") or {}
    body = reply.get("body", reply)
    is_refused = str(reply.get("status_code", 200)) != "200"
    if is_refused or fields.get("error") or not body or body.get("error"):
        return []
    if "choices" in body:
        return [response_in(_choice(choice), finish_in(choice)) for choice in body["choices"]]
    if "output" in body:
        said = (o for o in body["output"] if o["type"] in ("message", "function_call"))
        parts = [p for o in said if o.get("phase") != "commentary" for p in o.get("content", [o])]
        return [response_in(_visible(parts), _ENDINGS.get(body.get("status")))]
    return [
        response_in(_visible(each.get("content", {}).get("parts")), finish_in(each))
        for each in body.get("candidates", ())
    ]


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
