"""Asks a model to answer a row's prompt, so that the answer can be judged."""

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, TypeVar

from checkers.judging.conversations import prompt_in
from checkers.judging.messages import is_given, refuse_flattened, text_of
from engine.api.chat_benchmark import ChatBenchmark
from engine.api.models import ChatRequest, Message
from engine.api.records import Item
from engine.datasets.rows import Row, is_null
from engine.errors import InputError

T = TypeVar("T")

ID_COLUMNS = ("id", "uid", "question_id", "prompt_id", "key")


def name_of(row: Row[Any], fields: Mapping[str, Any]) -> str:
    """The row's id, under any of the names that sets of prompts give it, or else its number."""
    return row.name(next((fields[name] for name in ID_COLUMNS if is_given(fields.get(name))), None))


def text_in(fields: Mapping[str, Any], name: str) -> str | None:
    value = fields.get(name)
    return None if is_null(value) or value == "" else str(value)


def question_of(row: Row[Any], fields: Mapping[str, Any]) -> tuple[list[Message], str | None]:
    """The turns that await an answer, and the answer that the conversation ends in, if any."""
    try:
        turns = prompt_in(_with_prompt(fields))
        if row.all_text:
            refuse_flattened(*(turn.content for turn in turns))
    except InputError as error:
        raise row.error(str(error)) from None
    reference = turns.pop().content if turns[-1].role == "assistant" else None
    if not any(turn.content.strip() for turn in turns):
        raise row.error("the prompt is empty")
    return turns, reference


def _with_prompt(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """The row with a `prompt`, which Arena-Hard's first release lists under `turns`."""
    turns = fields.get("turns")
    if "prompt" in fields or not (isinstance(turns, list) and turns):
        return fields
    if len(turns) > 1:
        raise InputError("`turns` holds several questions, and a row gets one answer")
    (turn,) = turns
    return {**fields, "prompt": text_of(turn.get("content") if isinstance(turn, dict) else turn)}


def wording_of(prompt: Sequence[Message]) -> str:
    """What two files must share to be about one prompt: its turns, but not its system text."""
    turns = (turn for turn in prompt if turn.role != "system")
    return "\0".join(turn.content.replace("\r\n", "\n").strip() for turn in turns)


def answer_request(
    model: ChatBenchmark, system: str | None, prompt: Sequence[Message]
) -> ChatRequest:
    """The request for an answer. `system` is joined to any system message of the prompt."""
    if system and prompt[0].role == "system":
        prompt = [Message("system", f"{system}\n\n{prompt[0].content}"), *prompt[1:]]
    elif system:
        prompt = [Message("system", system), *prompt]
    return model.request(prompt)


async def first_rows(items: AsyncIterator[Item[T]], count: int) -> AsyncIterator[Item[T]]:
    """The first rows, each with all of its samples."""
    last = None
    async for item in items:
        if (count := count - (item.id != last or item.attempt == 1)) < 0:
            return
        last = item.id
        yield item
