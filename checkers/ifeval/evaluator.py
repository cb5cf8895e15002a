"""Scoring responses that are in memory, with the `ifeval` package's interface."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from checkers.grading.samples import pass_at
from checkers.ifeval import reports
from checkers.ifeval.examples import InputExample
from checkers.ifeval.registry import InstructionRegistry, instruction_registry
from checkers.ifeval.reports import LOOSE, STRICT, OutputExample, PassAtKExample, Report
from checkers.ifeval.rules.counting import excerpt
from checkers.ifeval.tally import Credit, Tally, any_passes
from checkers.ifeval.verdicts import Verdict, grade
from engine.analysis.figures import percent
from engine.errors import InputError

log = logging.getLogger("engine")

ResponseLists = Mapping[str, Sequence[str | None]]


class Evaluator:
    """A prompt with no response fails, and a report then counts those in `prompt_missing`."""

    def __init__(
        self, registry: InstructionRegistry = instruction_registry, *, keep_reasoning: bool = False
    ) -> None:
        self.registry = registry
        self._keep_reasoning = keep_reasoning

    def evaluate(
        self, input_examples: Iterable[InputExample], responses: Mapping[str, str | None]
    ) -> tuple[Report, dict[str, list[OutputExample]]]:
        examples, tally = list(input_examples), Tally()
        outputs: dict[str, list[OutputExample]] = {STRICT: [], LOOSE: []}
        for example in examples:
            response = responses.get(example.prompt) or ""
            verdict = self._grade(example, response)
            tally.add(example.instruction_id_list, [verdict.strict], [verdict.loose])
            outputs[STRICT].append(_output(example, response, verdict.strict))
            outputs[LOOSE].append(_output(example, response, verdict.loose))
        return _with_missing(reports.full_report(tally), examples, responses), outputs

    def evaluate_pass_at_k_hard(
        self, input_examples: Iterable[InputExample], responses: ResponseLists
    ) -> tuple[Report, list[PassAtKExample]]:
        """Credit a prompt if any of its responses passes."""
        return self._evaluate_lists(list(input_examples), responses, any_passes)

    def evaluate_pass_at_k(
        self, input_examples: Iterable[InputExample], responses: ResponseLists, k: int
    ) -> tuple[Report, list[PassAtKExample]]:
        """Credit a prompt with the chance that any of k of its responses passes."""
        if k < 1:
            raise InputError(f"`k` must be at least 1, not {k}")
        examples = list(input_examples)
        for prompt in (example.prompt for example in examples):
            if prompt in responses and (count := len(responses[prompt])) < k:
                raise InputError(f"`k` is {k}, but {excerpt(prompt)} has {count} response(s)")
        return self._evaluate_lists(examples, responses, partial(pass_at, k))

    def test_instruction_following_strict(self, inp: InputExample, response: str) -> OutputExample:
        return _output(inp, response, self._grade(inp, response).strict)

    def test_instruction_following_loose(self, inp: InputExample, response: str) -> OutputExample:
        return _output(inp, response, self._grade(inp, response).loose)

    def print_report(self, report: Report) -> None:
        for name, figures in report.items():
            print(name)
            _print_figures(figures, "  ")

    def _grade(self, example: InputExample, response: str) -> Verdict:
        return grade(example, response, self.registry, keep_reasoning=self._keep_reasoning)

    def _evaluate_lists(
        self, examples: list[InputExample], responses: ResponseLists, credit: Credit
    ) -> tuple[Report, list[PassAtKExample]]:
        tally, records = Tally(credit), []
        for example in examples:
            if isinstance(given := responses.get(example.prompt) or [], str):
                raise InputError(f"{excerpt(example.prompt)} has a text, not a list of responses")
            ids, texts = example.instruction_id_list, [text or "" for text in given]
            verdicts = [self._grade(example, text) for text in texts or [""]]
            scores = tally.add(ids, [v.strict for v in verdicts], [v.loose for v in verdicts])
            records.append(PassAtKExample(ids, example.prompt, texts, *scores))
        return _with_missing(reports.pass_at_k_report(tally), examples, responses), records


def _output(example: InputExample, response: str, follows: list[bool]) -> OutputExample:
    return OutputExample(
        example.instruction_id_list, example.prompt, response, all(follows), follows
    )


def _with_missing(
    report: Report, examples: list[InputExample], responses: Mapping[str, object]
) -> Report:
    missing = [example.prompt for example in examples if example.prompt not in responses]
    for prompt in missing:
        log.info("No response, so it fails: %s", excerpt(prompt))
    count = {"prompt_missing": len(missing)} if missing else {}
    return {name: {**figures, **count} for name, figures in report.items()}


def _print_figures(figures: Mapping[str, Any], indent: str) -> None:
    for name, figure in figures.items():
        if isinstance(figure, Mapping):
            print(indent + name)
            _print_figures(figure, indent + "  ")
        else:
            shown = f"{percent(figure)}%" if isinstance(figure, float) else figure
            print(f"{indent + name:<52}{shown:>8}")
