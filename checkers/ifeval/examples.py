"""Prompts with their instructions, in each layout that the public sets use."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Struct

from checkers.conversations.columns import PROMPT_COLUMNS, column_of, has_content, prompt_in
from checkers.conversations.messages import as_text
from checkers.ifeval.arguments import without_nulls
from engine.api.models import Message
from engine.errors import InputError, unknown

DEFAULT_SET = "kaleinaNyan/instruction-following-eval"
_DEFAULT_FILES = {"en": "en.jsonl", "ru": "ru.jsonl"}
_BESIDE_THE_PROMPT = [name for name in PROMPT_COLUMNS if name != "prompt"]

Key = int | float | str | None


@dataclass
class InputExample:
    """A prompt, with one mapping of kwargs for each of its instructions."""

    instruction_id_list: list[str]
    prompt: str
    kwargs: list[dict[str, Any]]


class PromptRow(Struct):
    key: Key = None
    prompt: str | list[Any] | None = None
    instruction_id_list: list[str] | None = None
    kwargs: list[dict[str, Any] | None] | None = None
    content: Any = None
    """In the default sets, the whole record as JSON text."""
    response: Any = msgspec.UNSET
    """It is read only by a run that has neither a model nor `responses`."""

    def unwrapped(self) -> "PromptRow":
        if self.prompt is not None or not isinstance(self.content, str):
            return self
        try:
            return msgspec.json.decode(self.content, type=type(self))
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise InputError(f"`content` is not a prompt record: {error}") from None

    def example(self) -> InputExample:
        row = self.unwrapped()
        if row.prompt is None or row.instruction_id_list is None:
            name = "prompt" if row.prompt is None else "instruction_id_list"
            raise InputError(f"missing the field `{name}`")
        kwargs = [None] * len(row.instruction_id_list) if row.kwargs is None else row.kwargs
        if not isinstance(prompt := row.prompt, str):
            prompt = as_text(column_of({"prompt": prompt}, "prompt"))
        return InputExample(row.instruction_id_list, prompt, list(map(without_nulls, kwargs)))

    def columns(self) -> dict[str, Any]:
        """What else the row puts to a model, such as its system text."""
        found = {name: getattr(self, name, None) for name in _BESIDE_THE_PROMPT}
        return {name: value for name, value in found.items() if has_content(value)}

    def turns(self) -> Sequence[Message]:
        if columns := self.columns():
            return prompt_in({"prompt": self.prompt, **columns})
        if isinstance(self.prompt, str):
            return [Message("user", self.prompt)]
        return column_of({"prompt": self.prompt}, "prompt")


WholeRow: Any = msgspec.defstruct(
    "WholeRow",
    [(name, Any, None) for name in _BESIDE_THE_PROMPT],
    bases=(PromptRow,),
    module=__name__,
)
"""A row that a model is to answer, or that saved responses are joined to."""


def as_example(record: InputExample | Mapping[str, Any] | str) -> InputExample:
    """From a prompt record, as fields or as JSON text."""
    if isinstance(record, InputExample):
        return record
    try:
        if isinstance(record, str):
            return msgspec.json.decode(record, type=PromptRow).example()
        return msgspec.convert(record, PromptRow).example()
    except msgspec.DecodeError as error:
        raise InputError(f"not a prompt record: {error}") from None


def default_file(language: str) -> dict[str, str]:
    """Where in the default set a language's prompts are."""
    if language not in _DEFAULT_FILES:
        raise unknown("language", language, _DEFAULT_FILES)
    return {"file": _DEFAULT_FILES[language], "split": "test"}
