"""A run's items: each prompt, checked, once for each of its responses or samples."""

import re
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from checkers.conversations.columns import column_of, conversation_of, prompt_in
from checkers.conversations.messages import as_text
from checkers.ifeval.examples import InputExample, PromptRow
from checkers.responses.layouts import FAILED, Response, response_in
from checkers.responses.prompts import Prompt
from checkers.responses.source import TO_BE_WRITTEN
from engine.api.models import Finish, Message
from engine.api.records import Item
from engine.datasets.rows import Row, is_null
from engine.digests import digest
from engine.errors import InputError

NO_SOURCE = "give either `responses` to score, or a `model` to generate them"


class Task(Struct, frozen=True, omit_defaults=True):
    """An item's data. With a `temperature`, the response is still to be generated."""

    example: InputExample
    own_code: str
    """A digest of the user's instructions and language."""
    response: str | None = None
    temperature: float | None = None
    missing: bool = False
    failed: bool = False
    finish: Finish = "stop"
    columns: dict[str, Any] = {}
    """What else the row puts to the model, such as its system text."""

    @classmethod
    def of(
        cls, prompt: "Instructed", own_code: str, saved: Response, temperature: float | None
    ) -> "Task":
        problems = saved.problem == "missing", saved.problem == "failed"
        return cls(
            prompt.example,
            own_code,
            saved.text,
            temperature,
            *problems,
            saved.finish,
            prompt.columns,
        )

    @property
    def question(self) -> Sequence[Message]:
        text = self.example.prompt
        if self.columns and self.temperature is not None:
            return prompt_in({"prompt": text, **self.columns})
        return [Message("user", text)]

    @property
    def saved(self) -> Response:
        """A response that is null is scored as an empty one."""
        if self.temperature is not None:
            return TO_BE_WRITTEN
        if self.failed and not self.response:
            return FAILED
        return Response(self.response or "", self.finish)


class Instructed(Prompt):
    example: InputExample
    columns: dict[str, Any]

    def own_responses(self) -> Sequence[Response]:
        if (response := self.row.value.response) is msgspec.UNSET:
            raise InputError(f"{self.row.origin} has no `response`: {NO_SOURCE}")
        try:
            # The instructions are about the answer, and not about the tools that led to it.
            last = None if is_null(response) else conversation_of(response, "assistant")[-1]
        except InputError as error:
            raise self.row.error(f"`response` {error}") from None
        return [response_in(last)]

    def item(self, task: Task, attempt: int) -> Item[Task]:
        # A result that failed or never ran has no detail, and its instructions must still count.
        group = msgspec.json.encode([self.id, *self.example.instruction_id_list]).decode()
        return Item(self.id, task, attempt, group=group, task=self.example, origin=self.row.origin)


def is_cyrillic(prompt: str) -> bool:
    return not prompt.isascii() and len(re.findall("[А-я]", prompt)) > len(prompt) / 2


def instructions_in(group: str | None) -> list[str]:
    return msgspec.json.decode(group or "[]", type=list[str])[1:]


async def read_prompts(rows: AsyncIterator[Row[PromptRow]]) -> AsyncIterator[Instructed]:
    async for row in rows:
        try:
            example = (record := row.value.unwrapped()).example()
            turns = record.turns()
        except InputError as error:
            raise row.error(str(error)) from None
        yield Instructed(row, turns, row.written(record.key), example, record.columns())


def reward_row(row: Mapping[str, Any]) -> dict[str, Any] | None:
    """The row to score, or `None` if it has no instructions, as in a set that mixes tasks."""
    if row.get("instruction_id_list", True) in (None, []):
        return None
    if row.get("prompt") is None:
        return dict(row)
    prompt = as_text(column_of(row, "prompt"))
    return {
        **row,
        "key": digest(prompt)[:12] if row.get("key") is None else row["key"],
        "prompt": prompt,
    }
