"""The `check` benchmark."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Annotated, Any

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from checkers.check.function import Function, is_blank
from checkers.conversations.messages import as_text
from checkers.grading.benchmark import Grader
from checkers.grading.rows import Fields, Problem, Skip, with_prompt_from
from checkers.responses.prompts import question_of
from engine import plugins
from engine.api.benchmark import STOPPING_OPTIONS, Needs
from engine.api.models import Completion, Message
from engine.api.options import Option, Positive
from engine.api.ports import Ports
from engine.api.records import Outcome, Result, Scores
from engine.datasets.rows import Row, fields_present
from engine.errors import InputError, ItemError

_OF_THE_RESPONSE = ("response", "raw_response")
_NOT_OF_THE_TASK = (*_OF_THE_RESPONSE, "responses")
_NOT_FOR_THE_ROW = {"applies": False, "reason": "the function does not apply"}
_TABLES_HOLD_TEXT = "; a table's values are text, unless a parameter is annotated, as in `n: int`"


class Arguments(Struct, frozen=True, omit_defaults=True):
    """What the function takes from a row, apart from the response."""

    values: dict[str, Any] = {}
    is_from_table: bool = False


class Check(Grader[Arguments], kw_only=True, frozen=True):
    """Your own Python function scores each row. Its parameters are filled by name, from the row.

    Example:
      engine run check --function rules.py:short --dataset rows.jsonl
    """

    function: Annotated[
        Callable[..., Any] | str,
        Option(
            "It returns a bool, any number, or None if it does not apply.",
            written=str,
            value_name="FILE.py:NAME",
            is_code=True,
        ),
    ]
    time_limit: Annotated[Positive, Option("Seconds for one call of it.", "scoring")] = 30.0

    headline = "score"
    gold_type = Arguments
    other_columns = ("problem",)

    def __post_init__(self) -> None:
        """A run records a function's name, and digests its code, so it must have both."""
        if isinstance(reference := self.function, str):
            vars(loaded := partial(plugins.load_function(reference)))["name"] = reference
            force_setattr(self, "function", loaded)

    def needs(self) -> Needs:
        if self._has_source and not self._takes_response:
            raise InputError(f"`{self._function.name}` must have a parameter `response`")
        return replace(super().needs(), compute=not self._function.is_async)

    def identity(self) -> dict[str, Any]:
        name = getattr(self.function, "name", self._function.name)
        return super().identity() | {"function": name}

    def read(self, row: Row[Any], fields: Fields) -> Problem[Arguments]:
        prompt = self._prompt_in(row, fields)
        if prompt and "prompt" in self._function.names and "prompt" not in fields:
            fields = {**fields, "prompt": as_text(prompt) if prompt[1:] else prompt[0].content}
        for name in self._required:
            if name not in fields:
                raise row.error(
                    f"missing the field `{name}`, which `{self._function.name}` takes"
                    f"{fields_present(fields)}; name another with --columns {name}=NAME"
                )
            if is_blank(fields[name], row.all_text):
                raise Skip(f"`{name}` is blank")
        own = {name: value for name, value in fields.items() if name not in _NOT_OF_THE_TASK}
        arguments = Arguments(self._function.arguments_in(row, own), row.all_text)
        return Problem(prompt, arguments, has_response=self._takes_response)

    def applies_to(self, fields: Fields) -> bool:
        return not any(is_blank(fields.get(name, ""), False) for name in self._required)

    async def grade(
        self, reply: Completion, gold: Arguments, prompt: Sequence[Message], ports: Ports
    ) -> Outcome:
        if (value := await self._call(reply, gold, ports)) is None:
            return Outcome(score=None, detail=_NOT_FOR_THE_ROW)
        score = min(max(value, 0.0), 1.0)
        if score != value and any(getattr(self, name) is not None for name in STOPPING_OPTIONS):
            raise InputError(f"a stopping rule needs scores from 0 to 1, and one is {value:g}")
        return Outcome(score=score, detail={"raw_score": value})

    async def grade_unanswered(
        self, reply: Completion, gold: Arguments, prompt: Sequence[Message], ports: Ports
    ) -> dict[str, Any]:
        """It earns 0 at most. A penalty stands, or a policy could escape it by never answering."""
        try:
            value = await self._call(reply, gold, ports)
        except ItemError:
            return {}
        return _NOT_FOR_THE_ROW if value is None else {"raw_score": min(value, 0.0)}

    def summarize(self, results: Iterable[Result]) -> Scores:
        scores = super().summarize(results)
        if (mean := scores.metrics.get(self.headline)) and not 0 <= mean.low <= mean.high <= 1:
            note = f"The function's mean is {mean.value:.6g}. Tables show scores times 100."
            return replace(scores, notes=[*scores.notes, note])
        return scores

    @classmethod
    def score_of(cls, result: Result) -> float | None:
        if result.detail.get("applies") is False:
            return None
        score: float | None = result.detail.get("raw_score", super().score_of(result))
        return score

    async def _call(self, reply: Completion, gold: Arguments, ports: Ports) -> float | None:
        function, texts = self._function, {"response": reply.answer, "raw_response": reply.text}
        wanted = {*function.names, "response"} if function.takes_all else function.names
        arguments = gold.values | {name: text for name, text in texts.items() if name in wanted}
        try:
            return await function.call(arguments, ports, self.time_limit)
        except ItemError as error:
            if gold.is_from_table and "TypeError" in str(error):
                raise ItemError(f"{error}{_TABLES_HOLD_TEXT}") from None
            raise

    def _prompt_in(self, row: Row[Any], fields: Fields) -> Sequence[Message]:
        """Only a model needs one. Otherwise columns such as `input` may hold anything."""
        try:
            return question_of(row, with_prompt_from(fields, self.other_columns))[0]
        except InputError:
            if self.members and self.template is None:
                raise
            return ()

    @cached_property
    def _function(self) -> Function:
        return Function(self.function)

    @cached_property
    def _required(self) -> list[str]:
        return [name for name in self._function.required if name not in _OF_THE_RESPONSE]

    @cached_property
    def _takes_response(self) -> bool:
        return self._function.takes_all or not {*_OF_THE_RESPONSE}.isdisjoint(self._function.names)

    @cached_property
    def _columns(self) -> tuple[str, ...]:
        return () if self._function.takes_all else (*super()._columns, *self._function.names)
