"""IFEval as a benchmark of the engine."""

import logging
import pkgutil
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterable, Mapping
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec.structs import replace

from checkers.conversations.columns import prompt_in
from checkers.ifeval import descriptions, outcomes, prompts
from checkers.ifeval.config import read_options
from checkers.ifeval.examples import DEFAULT_SET, PromptRow, WholeRow, default_file
from checkers.ifeval.prompts import Instructed, Task
from checkers.ifeval.registry import (
    InstructionRegistry,
    checks_of,
    fingerprint,
    instruction_registry,
    ru_instruction_registry,
)
from checkers.ifeval.results import summarize, write_pass_at_k_files, write_plain_files
from checkers.ifeval.tally import Credit, pass_at_k_credits
from checkers.ifeval.verdicts import Verdict, grade_twice
from checkers.responses.source import Responses
from engine.api.benchmark import CommandLine, FinishedRun, Needs, Weighting
from engine.api.chat_benchmark import ChatBenchmark
from engine.api.descriptions import Answered, Description
from engine.api.options import Count, Option
from engine.api.ports import Ports
from engine.api.records import Item, Outcome, Result, Scores
from engine.datasets.rows import Data, Dataset, can_be_read_twice
from engine.errors import InputError, describe
from engine.files import check_writable

log = logging.getLogger("engine")


def _original_config(config: Path) -> dict[str, Any] | None:
    return None if config.suffix.lower() == ".toml" else read_options(config)


class IFEval(ChatBenchmark, kw_only=True, frozen=True):
    """IFEval: whether responses follow instructions that a program can verify.

    --config also takes the original tool's JSON file.

    Examples:
      engine run ifeval --responses responses.jsonl
      engine run ifeval --model openai/gpt-6-sol --language ru --samples 4 --pass-k 2
    """

    dataset: Annotated[
        Dataset | None,
        Option(
            "The prompts: a Hub id or a file (default: the language's set).",
            "input",
            flags=("--input_data",),
            written=str | None,
        ),
    ] = None
    responses: Annotated[
        Dataset | None,
        Option(
            "Saved responses to score, instead of a model's.",
            "input",
            flags=("--input_response_data",),
            written=str | None,
            value_name="DATA",
        ),
    ] = None
    language: Annotated[
        Literal["en", "ru"] | None, Option("The language of the prompts (default: en).")
    ] = None
    registry: Annotated[
        InstructionRegistry | str | None,
        Option(
            "Your own instructions or language, as MODULE:NAME.",
            "input",
            written=str | None,
            is_code=True,
        ),
    ] = None
    samples: Annotated[Count, Option("Responses to generate for each prompt.", "operation")] = 1
    pass_k: Annotated[Count | None, Option("Add smoothed pass@N.", "operation")] = None
    pass_k_hard: Annotated[bool, Option("Add whether any sample passes.", "operation")] = False
    output_dir: Annotated[
        Path | None,
        Option(
            "For the original's files (default: the run's folder).", "operation", has_effects=True
        ),
    ] = None
    verbose: Annotated[bool, Option("Say why each instruction fails.", "operation")] = False
    legacy: Annotated[bool, Option("Ignored, as in the original.", "operation")] = False

    command_line = CommandLine(without=("n_containers",), read_config=_original_config)

    def needs(self) -> Needs:
        self._check_source()
        self._responses  # noqa: B018 - refuses a blank `reasoning_end`
        if self.output_dir:
            check_writable(self.output_dir)
        if self.members:
            _try_out(self._registry)
        self._own_code  # noqa: B018 - reads files, so not on the event loop
        return replace(super().needs(), compute=True)

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "language": self.language or "en"}

    async def items(self, data: Data) -> AsyncIterator[Item[Task]]:
        # At a temperature of 0, every sample would be the same.
        temperature = float(self.samples > 1) if self.members else None
        # A trainer's rows may be in any language, and one of them must not stop the training.
        is_own_set = self.dataset is not None and can_be_read_twice(self.dataset)
        assumes_english = is_own_set and not (self.language or self.registry)
        async for prompt, responses in self._responses.of(self._prompts, data, self.dataset):
            if assumes_english and prompts.is_cyrillic(prompt.example.prompt):
                raise prompt.row.error("the prompt is in Cyrillic: give --language ru, or en")
            try:
                checks_of(prompt.example, self._registry)
            except InputError as error:
                raise prompt.row.error(str(error)) from None
            if self.members and isinstance(given := prompt.row.value.prompt, list) and given[1:]:
                raise prompt.row.error("`prompt` has several turns: give `responses` to it instead")
            if (self.pass_k or 1) > len(responses) and responses[0].problem != "missing":
                count = f"prompt {prompt.id} has {len(responses)} response(s)"
                raise prompt.row.error(f"`pass_k` is {self.pass_k}, but {count}")
            for attempt, response in enumerate(responses, 1):
                yield prompt.item(Task.of(prompt, self._own_code, response, temperature), attempt)

    def _prompts(self, data: Data) -> AsyncIterator[Instructed]:
        if self.dataset is None:
            return prompts.read_prompts(
                data.rows(DEFAULT_SET, PromptRow, **default_file(self.language or "en"))
            )
        are_answered = not self.members and self.responses is None
        return prompts.read_prompts(
            data.rows(self.dataset, PromptRow if are_answered else WholeRow)
        )

    async def evaluate(self, item: Item[Task], ports: Ports) -> Outcome:
        outcome = await self._check(item, ports)
        if not self.keep_inputs:
            outcome.detail["prompt"] = ""
            outcome.detail.pop("columns", None)
            if not self.members:
                outcome.detail["response"] = None
        return outcome

    async def _check(self, item: Item[Task], ports: Ports) -> Outcome:
        task = item.data
        if task.missing:
            return outcomes.unanswered(task)
        reply = await self._responses.reply(
            task.saved, task.question, ports, temperature=task.temperature
        )
        texts = (reply.text, reply.answer)
        ours, theirs = await ports.compute(grade_twice, task.example, *texts, self._registry)
        if self.verbose:
            _explain(item, ours)
        return outcomes.answered(task, reply, ours, theirs)

    @classmethod
    def samples_of(cls, result: Result, data: Any, row: Any) -> Iterable[Answered]:
        """With the row's system text and documents, which the response was written for."""
        for sample in super().samples_of(result, data, row):
            fields = {"prompt": sample.prompt[-1].content, **result.detail.get("columns", {})}
            yield replace(sample, prompt=prompt_in(fields))

    def summarize(self, results: Iterable[Result]) -> Scores:
        pass_at_k = pass_at_k_credits(self.pass_k, hard=self.pass_k_hard or self.samples > 1)
        return summarize(results, pass_at_k)

    def headline_weights(self, subsets: Collection[str | None]) -> Weighting:
        return Weighting(by_group=True)

    @classmethod
    def describe_result(cls, result: Result, data: Any) -> Description:
        return descriptions.describe(result, data)

    @classmethod
    def subsets_of(cls, result: Result) -> Mapping[str, float | None]:
        """The share of its instructions that it followed, of each category and of each type."""
        names = prompts.instructions_in(result.group)
        followed: defaultdict[str, list[bool]] = defaultdict(list)
        for name, is_followed in zip_longest(names, result.detail.get("strict", ())):
            for subset in dict.fromkeys((name.partition(":")[0], name)):
                followed[subset].append(bool(is_followed))
        return {subset: sum(checks) / len(checks) for subset, checks in followed.items()}

    def write_files(self, run: FinishedRun) -> None:
        if (folder := self.output_dir or run.folder) is None:
            return
        folder.mkdir(parents=True, exist_ok=True)
        if self._pass_at_k:
            write_pass_at_k_files(run.results, self._pass_at_k, folder)
        else:
            write_plain_files(run.results, folder)

    def reward_row(self, row: dict[str, Any]) -> dict[str, Any] | None:
        if self.members or self.responses is not None:
            raise InputError(
                "a reward scores the row's `response`: leave out `model` and `responses`"
            )
        return prompts.reward_row(row)

    def reward_of(self, result: Result) -> float | None:
        """The share of instructions followed strictly. It is 0 if the reasoning never ended."""
        followed = result.detail.get("strict")
        if not followed or result.status not in ("scored", "truncated"):
            return None
        share: float = sum(followed) / len(followed)
        return share

    @cached_property
    def _responses(self) -> Responses:
        return Responses(
            model=self if self.members else None,
            samples=self.samples,
            saved=self.responses,
            prefer_list=bool(self._pass_at_k),
            end=self.reasoning_marker,
        )

    @property
    def _pass_at_k(self) -> dict[str, Credit]:
        return pass_at_k_credits(self.pass_k, hard=self.pass_k_hard)

    @cached_property
    def _registry(self) -> InstructionRegistry:
        if self.registry is None:
            return ru_instruction_registry if self.language == "ru" else instruction_registry
        found = _imported(self.registry) if isinstance(self.registry, str) else self.registry
        if not isinstance(found, InstructionRegistry):
            raise InputError(f"`registry` must be an InstructionRegistry, not {found!r}")
        return found

    @cached_property
    def _own_code(self) -> str:
        return fingerprint(self._registry)

    def _check_source(self) -> None:
        are_in_rows = self.dataset is not None and not self.members and self.responses is None
        if bool(self.members) == (self.responses is not None) and not are_in_rows:
            raise InputError(prompts.NO_SOURCE)
        if are_in_rows and (self.pass_k or 1) > 1:
            raise InputError("`pass_k` needs several samples: give `responses` or a `model`")
        if len(self.members) > 1:
            raise InputError("ifeval takes one `model`; to compare several, use a [run.matrix]")
        if self.samples > 1 and not self.members:
            raise InputError("`samples` is for a model; saved samples go in a `responses` list")
        if self.members and (self.pass_k or 1) > self.samples:
            raise InputError(f"`pass_k` is {self.pass_k}, but `samples` is {self.samples}")


def _imported(name: str) -> object:
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:  # the module is the user's, and can raise anything
        advice = "write MODULE:NAME, with the module installed or on PYTHONPATH"
        raise InputError(f"`registry` {name!r}: {describe(error)}; {advice}") from error


def _try_out(registry: InstructionRegistry) -> None:
    """Load the language's data, so that a fault in it shows before a response is paid for."""
    language = registry.processor
    try:
        for method in (language.word_tokenize, language.lemmatize, language.detect_language):
            method("Да. Yes.")
    except Exception as error:
        raise InputError(f"{type(language).__name__} does not work: {describe(error)}") from error


def _explain(item: Item[Task], verdict: Verdict) -> None:
    for name, reason in zip(item.data.example.instruction_id_list, verdict.reasons, strict=True):
        if reason:
            log.info("%s (sample %d) fails %s: %s", item.id, item.attempt, name, reason)
