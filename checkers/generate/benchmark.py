"""The `generate` benchmark."""

from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any

from msgspec import Struct
from msgspec.structs import replace

from checkers.conversations.columns import HISTORY_COLUMNS, PROMPT_COLUMNS
from checkers.judging.template import text_or_file
from checkers.options import Split, SystemMessage
from checkers.responses.prompts import (
    ID_COLUMNS,
    LATER,
    TURN_COLUMNS,
    name_in,
    questions_of,
    text_in,
)
from checkers.responses.source import TO_BE_WRITTEN, Responses
from engine.api.benchmark import STOPPING_OPTIONS, CommandLine, Needs, Weighting
from engine.api.chat_benchmark import ChatBenchmark
from engine.api.descriptions import Description, describe_plainly
from engine.api.models import Message
from engine.api.options import Count, Option
from engine.api.ports import Ports
from engine.api.records import Item, Outcome, Result, Scores
from engine.api.stats import Sample
from engine.datasets.rows import Data, as_json_values
from engine.digests import digest
from engine.errors import InputError

_COLUMNS = (*PROMPT_COLUMNS, *ID_COLUMNS, *TURN_COLUMNS, "subset", "group", "reference")
_REPLACED = ("prompt", "history", *TURN_COLUMNS, "response", "responses")
_NOTES = {
    "length": "Answers that were cut off, and are kept as they are: {:,}. See --max-tokens.",
    "refusal": "Answers that were refusals: {:,}.",
    "empty": "Answers that are empty: {:,}.",
}


class Question(Struct, frozen=True, omit_defaults=True):
    prompt: list[Message]
    columns: Mapping[str, Any]
    """The rest of the row, such as a reference answer, for whatever grades the response."""
    later_turns: Sequence[str] = ()


class Generate(ChatBenchmark, kw_only=True, frozen=True):
    """A model's answers to your prompts or conversations, for ifeval, judge or arena to grade.

    Example: engine run generate --model openai/gpt-6-sol --dataset prompts.jsonl --out runs/answers
    """

    system: SystemMessage = None
    samples: Annotated[Count, Option("Answers to each prompt.", "operation")] = 1
    fixed_temperature: Annotated[
        bool,
        Option("Ask at temperature 0, or at 1 for several samples.", "input"),
    ] = False
    split: Split = None

    command_line = CommandLine(without=(*STOPPING_OPTIONS, "n_containers"))

    def needs(self) -> Needs:
        if len(self.members) != 1:
            raise InputError("give one `model`; for several, list them in a [run.matrix]")
        if self.dataset is None:
            raise InputError("`dataset` is required: the prompts to answer")
        return super().needs()

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "prompt": digest(self._system)}

    async def items(self, data: Data) -> AsyncIterator[Item[Question]]:
        async for row in data.rows(
            self.dataset, dict[str, Any], split=self.split, columns=_COLUMNS
        ):
            fields = as_json_values(row.value)
            prompt, later, reference = questions_of(row, fields)
            columns = ({} if reference is None else {"reference": reference}) | _other(fields)
            name, question = row.name(name_in(row, fields)), Question(prompt, columns, later or ())
            subset, group = text_in(fields, "subset"), text_in(fields, "group") or name
            for sample in range(1, self.samples + 1):
                yield Item(name, question, sample, subset, group, origin=row.origin)

    async def evaluate(self, item: Item[Question], ports: Ports) -> Outcome:
        if item.data.later_turns:
            return await self._play(item.data, ports)
        reply = await self._responses.reply(TO_BE_WRITTEN, item.data.prompt, ports)
        detail = {
            "prompt": item.data.prompt,
            "response": reply.answer,
            "finish": reply.finish,
            "columns": item.data.columns,
        }
        if reply.finish == "length":
            return Outcome(status="truncated", detail=detail)
        return Outcome(score=None, detail=detail)

    def summarize(self, results: Iterable[Result]) -> Scores:
        finished, lengths, counts = Sample(), Sample(), Counter[str]()
        for result in results:
            if (response := result.detail.get("response")) is not None and result.status != "error":
                finished.add(result.status == "scored", result.group)
                answers = [response] if isinstance(response, str) else response
                for answer in answers:
                    lengths.add(len(answer))
                counts[result.detail["finish"]] += 1
                counts["empty"] += not answers[-1].strip()
        notes = [note.format(counts[kind]) for kind, note in _NOTES.items() if counts[kind]]
        if lengths:
            notes.insert(0, f"An answer has {lengths.mean:,.0f} characters on average.")
        metrics = {"finished": finished.estimate()} if finished else {}
        return Scores(metrics=metrics, notes=notes)

    def headline_weights(self, subsets: Collection[str | None]) -> Weighting:
        raise InputError("`generate` gives no scores")

    @classmethod
    def describe_result(cls, result: Result, data: Any) -> Description:
        said = describe_plainly(result, data, hidden=("columns",))
        if LATER not in result.detail:
            return said
        answers = result.detail["response"]
        reply = "\n\n".join(f"Turn {n}: {answer}" for n, answer in enumerate(answers, 1))
        return replace(said, reply=reply, columns={"response": answers})

    async def _play(self, question: Question, ports: Ports) -> Outcome:
        prompt, later = question.prompt, question.later_turns
        played = await self._responses.play(TO_BE_WRITTEN, prompt, later, ports)
        detail = played.detail | {"columns": question.columns}
        if played.error:
            return Outcome(status="error", error=played.error, detail=detail)
        if detail["finish"] == "length":
            return Outcome(status="truncated", detail=detail)
        return Outcome(score=None, detail=detail)

    @cached_property
    def _responses(self) -> Responses:
        return Responses(
            model=self,
            samples=self.samples,
            system=self._system,
            fixed_temperature=self.fixed_temperature,
        )

    @cached_property
    def _system(self) -> str | None:
        return text_or_file(self.system) if self.system else None


def _other(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in fields.items()
        if name not in _REPLACED and not (name in HISTORY_COLUMNS and isinstance(value, list))
    }
