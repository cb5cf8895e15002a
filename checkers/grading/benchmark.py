"""The base of the benchmarks that grade a response by rule."""

from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Generic

import msgspec
from msgspec.structs import replace

from checkers.conversations.columns import PROMPT_COLUMNS
from checkers.conversations.messages import is_given
from checkers.grading import descriptions, summary
from checkers.grading.rows import (
    SUBSET_COLUMNS,
    Case,
    Fields,
    G,
    Posed,
    Problem,
    Skip,
    Ungradable,
    values_in,
)
from checkers.options import SavedResponses, Split, SystemMessage
from checkers.responses.prompts import ID_COLUMNS, name_in, text_in
from checkers.responses.source import TO_BE_WRITTEN, Responses
from engine.api.benchmark import CommandLine, Needs, Weighting
from engine.api.chat_benchmark import ChatBenchmark
from engine.api.descriptions import Answered, Description, answered
from engine.api.models import Completion, Message
from engine.api.options import Count, Option
from engine.api.ports import Ports
from engine.api.records import Item, Outcome, Result, Scores
from engine.datasets.rows import Data, Row, as_json_values
from engine.datasets.sources import is_run_folder
from engine.digests import digest
from engine.errors import InputError

if TYPE_CHECKING:
    from checkers.judging.template import Template

NO_ANSWER = Outcome(status="unreadable")
"""What `grade` returns for a response in which it finds no answer."""
UNGRADABLE = "ungradable"
"""The `verdict` in the `detail` of a response whose grading raised `Ungradable`."""

_COLUMNS = (*PROMPT_COLUMNS, *ID_COLUMNS, "group", "responses")


class Grader(ChatBenchmark, Generic[G], kw_only=True, frozen=True):
    """A subclass sets the class variables, and writes `read` and `grade`.

    A response that gives no answer (`unreadable`) or is cut off (`truncated`) earns 0, also as a
    reward. One that is missing, or that the grader fails on, is an `error` and has no score.
    """

    responses: SavedResponses = None
    samples: Annotated[Count, Option("Responses to generate for each prompt.", "operation")] = 1
    pass_k: Annotated[
        Count | Sequence[Count],
        Option("Add pass@K for each K.", "operation", written=Count | list[Count], value_name="K"),
    ] = ()
    template: Annotated[
        str | PathLike[str] | None,
        Option("A Jinja template, or its file, to ask with.", "input", written=str | None),
    ] = None
    system: SystemMessage = None
    split: Split = None

    command_line = CommandLine(without=("n_containers",))

    headline: ClassVar[str] = "accuracy"
    has_majority: ClassVar[bool] = False
    """Samples vote with the `value` in their `detail`, or else with its `answer`."""
    gold_type: ClassVar[Any] = Any
    """`G`, so that a gold can be restored from a run's folder."""
    gold_columns: ClassVar[Sequence[str]] = ()
    """As a reward, it does not apply to a row in which these are blank. `a.b` is inside `a`."""
    other_columns: ClassVar[Sequence[str]] = ()
    """Whatever else `read` looks for, so that `--columns` and a table's header can name it."""
    response_columns: ClassVar[Sequence[str]] = ("response",)
    subset_columns: ClassVar[Sequence[str]] = SUBSET_COLUMNS

    def read(self, row: Row[Any], fields: Fields) -> Problem[G]:
        """Raise `row.error(…)` for a bad row, and `Skip` for one that cannot be graded."""
        raise NotImplementedError

    def applies_to(self, fields: Fields) -> bool:
        """As a reward. It is asked only of a row that has one of the `gold_columns`, if any."""
        return not self.gold_columns or any(map(is_given, values_in(fields, self.gold_columns)))

    def instruct(self, question: str, gold: G) -> str:
        """The last turn of the prompt as the model gets it, where there is no `template`."""
        return question

    def shown(self, gold: G) -> Fields:
        """What a `template` can name, beside the row's columns and `prompt`."""
        return {}

    def own_part(self, reply: Completion, gold: G) -> Completion:
        """The part of a reply that is about this problem."""
        return reply

    async def grade(
        self, reply: Completion, gold: G, prompt: Sequence[Message], ports: Ports
    ) -> Outcome:
        """Grade `reply.answer`, which is whole and not blank. Raise `ItemError` if that fails.

        `show` and the report give the `answer`, `gold` and `reason` in the outcome's `detail`.
        """
        raise NotImplementedError

    async def grade_unanswered(
        self, reply: Completion, gold: G, prompt: Sequence[Message], ports: Ports
    ) -> dict[str, Any]:
        """The `detail` of a response that is blank, all reasoning or cut off."""
        return {}

    def needs(self) -> Needs:
        if len(self.members) > 1:
            raise InputError("give one `model`; for several, list them in a [run.matrix]")
        if self.members and self.responses is not None:
            raise InputError("give `model` or `responses`, and not both")
        if self.members and max(self._pass_k, default=1) > self.samples:
            raise InputError(f"`pass_k` is {max(self._pass_k)}, but `samples` is {self.samples}")
        if not self.members and (self.samples > 1 or self.template or self.system):
            raise InputError("`samples`, `template` and `system` are for a `model`; name one")
        _ = self._responses, self._template, self._pass_k
        return super().needs()

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "prompt": digest(self._system)}

    async def items(self, data: Data) -> AsyncIterator[Item[Case[Any]]]:
        async for posed, responses in self._responses.of(self._problems, data, self.dataset):
            for item in self._items(posed, responses):
                yield item

    async def evaluate(self, item: Item[Case[Any]], ports: Ports) -> Outcome:
        case = item.data
        reply = await self._responses.reply(
            case.response, case.asked or case.prompt, ports, temperature=case.temperature
        )
        gold = msgspec.convert(case.gold, self.gold_type)
        try:
            outcome = await self._outcome(self.own_part(reply, gold), gold, case.prompt, ports)
        except Ungradable as fault:
            outcome = Outcome(score=None, detail={"verdict": UNGRADABLE, "reason": str(fault)})
        return replace(outcome, detail=outcome.detail | self._texts(case, reply))

    def summarize(self, results: Iterable[Result]) -> Scores:
        return summary.summarize(
            results, self.score_of, self.headline, self._pass_k, has_majority=self.has_majority
        )

    def headline_weights(self, subsets: Collection[str | None]) -> Weighting:
        return Weighting(by_group=True)

    @classmethod
    def score_of(cls, result: Result) -> float | None:
        if result.status in ("error", "not_run"):
            return None
        return result.score if result.status == "scored" else 0.0

    @classmethod
    def describe_result(cls, result: Result, data: Any) -> Description:
        return descriptions.describe(result, data)

    @classmethod
    def samples_of(cls, result: Result, data: Any, row: Any) -> Iterator[Answered]:
        case = data or {}
        own = {"prompt": case.get("prompt"), "response": case.get("response", {}).get("text")}
        for sample in answered(own | result.detail, cls.score_of(result)):
            context = cls.context_of(data["gold"]) if data else ""
            *earlier, last = (turn for turn in sample.prompt if turn != Message("system", context))
            if context not in last.content:
                last = Message(last.role, f"{last.content}\n\n{context}")
            yield replace(sample, prompt=[*earlier, last], was_asked="asked" in case)

    @classmethod
    def context_of(cls, gold: Any) -> str:
        """A problem's `context`, from its gold as JSON values."""
        return ""

    def reward_row(self, row: dict[str, Any]) -> dict[str, Any] | None:
        if self.members or self.responses is not None:
            raise InputError(
                "a reward scores the row's `response`: leave out `model` and `responses`"
            )
        fields = Data(self.columns).renamed(row)
        is_mistake = self.gold_columns and not values_in(fields, self.gold_columns)
        return row if is_mistake or self.applies_to(fields) else None

    def reward_of(self, result: Result) -> float | None:
        return self.score_of(result)

    async def _outcome(
        self, reply: Completion, gold: G, prompt: Sequence[Message], ports: Ports
    ) -> Outcome:
        if reply.finish != "length" and reply.answer.strip():
            return await self.grade(reply, gold, prompt, ports)
        unanswered = Outcome(status="truncated") if reply.finish == "length" else NO_ANSWER
        return replace(unanswered, detail=await self.grade_unanswered(reply, gold, prompt, ports))

    async def _problems(self, data: Data) -> AsyncIterator[Posed]:
        rows = data.rows(self.dataset, dict[str, Any], split=self.split, columns=self._columns)
        async for row in rows:
            fields, is_saved = as_json_values(row.value), self._is_run and not self._has_source
            if self._is_run and self._has_source and fields["attempt"] > 1:
                continue  # a run's folder repeats a prompt for each of its own samples
            has_failed = is_saved and fields["finish"] == "failed"
            try:
                problem = Problem((), None) if has_failed else self.read(row, fields)
            except Skip as reason:
                data.skip(str(reason))
                continue
            name = problem.name or name_in(row, fields)
            subset = next(filter(None, (text_in(fields, n) for n in self.subset_columns)), None)
            context = [Message("system", problem.context)] if problem.context else []
            turns = [*context, *problem.prompt]
            yield Posed(row, turns, name, fields, problem, subset, self.response_columns)

    def _items(self, posed: Posed, responses: Sequence[Any]) -> Iterator[Item[Case[Any]]]:
        name, subset, gold = posed.id, posed.subset, posed.problem.gold
        task = posed.turns, gold
        group = text_in(posed.fields, "group") or posed.name
        if group is None:  # rows without ids that ask the same are samples of one prompt
            group = digest((task, subset), posed.row.origin)[:16] if posed.turns else name
        first = posed.fields["attempt"] if self._is_run and not self._has_source else 1
        case = Case(posed.turns, gold, TO_BE_WRITTEN)
        if self.members:
            # At a temperature of 0, every sample would be the same.
            case = replace(case, asked=self._asked(posed), temperature=float(self.samples > 1))
        for attempt, response in enumerate(responses, first):
            data = replace(case, response=response)
            yield Item(name, data, attempt, subset, group, task, posed.row.origin)

    def _asked(self, posed: Posed) -> list[Message]:
        *earlier, last = posed.problem.prompt or [Message("user", "")]
        gold = posed.problem.gold
        if self._template:
            names = {**posed.fields, "prompt": last.content, **self.shown(gold)}
            text = self._template.render(names, posed.row.origin)
        else:
            text = self.instruct(last.content, gold)
        return [*earlier, Message(last.role, text)]

    def _texts(self, case: Case[Any], reply: Completion) -> dict[str, Any]:
        """What lets the run's folder be graded again, or exported, as responses."""
        texts = {"prompt": case.prompt} if self.keep_inputs and case.prompt else {}
        if self.keep_inputs or self.members:
            return {**texts, "response": reply.answer, "finish": reply.finish}
        return texts

    @cached_property
    def _columns(self) -> tuple[str, ...]:
        golds = (name.partition(".")[0] for name in self.gold_columns)
        others = (*self.subset_columns, *self.other_columns)
        return (*_COLUMNS, *self.response_columns, *golds, *others)

    @cached_property
    def _responses(self) -> Responses:
        return Responses(
            model=self if self.members else None,
            samples=self.samples,
            system=self._system,
            saved=self.responses,
            end=self.reasoning_marker,
        )

    @cached_property
    def _system(self) -> str | None:
        if not self.system:
            return None
        from checkers.judging.template import text_or_file

        return text_or_file(self.system)

    @cached_property
    def _template(self) -> "Template | None":
        if self.template is None:
            return None
        from checkers.judging.template import Template  # Jinja is slow to import

        return Template(str(self.template))

    @cached_property
    def _pass_k(self) -> list[int]:
        written = [self.pass_k] if isinstance(self.pass_k, int) else self.pass_k
        try:
            return msgspec.convert(written, list[Count])
        except msgspec.ValidationError:
            raise InputError(f"`pass_k` is whole numbers from 1, not {self.pass_k!r}") from None

    @cached_property
    def _is_run(self) -> bool:
        return isinstance(self.dataset, str | PathLike) and is_run_folder(Path(self.dataset))

    @property
    def _has_source(self) -> bool:
        return bool(self.members) or self.responses is not None
