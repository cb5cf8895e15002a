"""A run's items: each prompt, checked, once for each of its responses or samples."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import closing
from typing import Any

import msgspec
from msgspec import Struct

from checkers.ifeval.examples import InputExample, PromptRow
from checkers.ifeval.registry import InstructionRegistry, checks_of
from checkers.judging.conversations import column_of, conversation_of
from checkers.judging.messages import as_text
from checkers.judging.responses import ResponseIndex, Saved, key_of, read_responses
from engine.api.records import Item
from engine.datasets.rows import Data, Dataset, Row, is_null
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
    reworded: bool = False


class Prompt(Struct, frozen=True):
    id: str
    key: str | None
    example: InputExample
    origin: str
    response: object = msgspec.UNSET

    def item(self, task: Task, attempt: int) -> Item[Task]:
        # A result that failed or never ran has no detail, and its instructions must still count.
        group = msgspec.json.encode([self.id, *self.example.instruction_id_list]).decode()
        return Item(self.id, task, attempt, group=group, task=self.example, origin=self.origin)


def instructions_in(group: str | None) -> list[str]:
    return msgspec.json.decode(group or "[]", type=list[str])[1:]


async def checked_prompts(
    rows: AsyncIterator[Row[PromptRow]], registry: InstructionRegistry, limit: int | None
) -> AsyncIterator[Prompt]:
    async for row in rows:
        try:
            record = row.value.unwrapped()
            checks_of(example := record.example(), registry)
        except InputError as error:
            raise row.error(str(error)) from None
        name, key = row.name(record.key), key_of(row, record.key)
        yield Prompt(name, key, example, row.origin, row.value.response)
        if row.number == limit:
            return


async def to_generate(
    prompts: AsyncIterator[Prompt], samples: int, own_code: str
) -> AsyncGenerator[Item[Task], None]:
    temperature = 0.0 if samples == 1 else 1.0  # at 0, every sample would be the same
    async for prompt in prompts:
        task = Task(prompt.example, own_code, temperature=temperature)
        for attempt in range(1, samples + 1):
            yield prompt.item(task, attempt)


async def with_own_responses(
    prompts: AsyncIterator[Prompt], own_code: str
) -> AsyncGenerator[Item[Task], None]:
    async for prompt in prompts:
        if prompt.response is msgspec.UNSET:
            raise InputError(f"{prompt.origin} has no `response`: {NO_SOURCE}")
        try:
            text = None if is_null(prompt.response) else _last_turn(prompt.response)
        except InputError as error:
            raise InputError(f"{prompt.origin}: `response` {error}") from None
        yield prompt.item(Task(prompt.example, own_code, text), 1)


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


def _last_turn(response: object) -> str:
    """The instructions are about the answer, and not about the calls of tools that led to it."""
    return conversation_of(response, "assistant")[-1].content


class Join(Struct, frozen=True, kw_only=True):
    """Pairs prompts with saved responses."""

    responses: Dataset
    own_code: str
    pass_k: int | None
    prefer_list: bool
    is_whole: bool
    """Every prompt is read, so responses that match none are reported."""

    async def items(
        self, prompts: AsyncIterator[Prompt], data: Data
    ) -> AsyncGenerator[Item[Task], None]:
        with closing(ResponseIndex()) as index:
            await index.fill(read_responses(data, self.responses, prefer_list=self.prefer_list))
            asked = taken = 0
            async for prompt in prompts:
                saved = index.find(prompt.key, prompt.example.prompt, prompt.origin)
                asked, taken = asked + 1, taken + (saved is not None)
                for attempt, task in enumerate(self._tasks(prompt, saved), 1):
                    yield prompt.item(task, attempt)
        if index.failures:
            data.skipped["rows of `responses` with no response, such as failed requests"] = (
                index.failures
            )
        if asked and self.is_whole:
            _account_for(index.rows, taken, data)

    def _tasks(self, prompt: Prompt, saved: Saved | None) -> list[Task]:
        if saved and self.pass_k and self.pass_k > len(saved.texts):
            raise InputError(
                f"{saved.origin}: `pass_k` is {self.pass_k}, "
                f"but prompt {prompt.id} has {len(saved.texts)} response(s)"
            )
        if not saved:
            return [Task(prompt.example, self.own_code, missing=True)]
        reworded = not saved.answers(prompt.example.prompt)
        return [Task(prompt.example, self.own_code, t, reworded=reworded) for t in saved.texts]


def _account_for(rows: int, taken: int, data: Data) -> None:
    if not rows:
        raise InputError("`responses` has no rows with a response")
    if not taken:
        raise InputError(
            f"none of the {rows:,} row(s) in `responses` has the `key` or the `prompt` of a "
            "prompt in the data set; check `dataset` and `language`"
        )
    if rows > taken:
        data.skipped["responses that match no prompt, or that a later row replaces"] = rows - taken
