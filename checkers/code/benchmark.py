"""`engine run code`: generated Python against its tests, in warm sandboxes."""

from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from checkers.code import layouts
from checkers.code.extraction import code_in, looks_like_code, source_of
from checkers.code.tasks import Asserts, Calls, Stdin, Task
from checkers.code.trials import Trial, Verdict, modules
from checkers.conversations.columns import question_in
from checkers.grading import summary
from checkers.grading.benchmark import UNGRADABLE, Grader
from checkers.grading.rows import Case, Fields, Problem, with_prompt_from
from checkers.responses.prompts import name_in, question_of, text_in
from engine.api.benchmark import CommandLine, Needs
from engine.api.descriptions import Description
from engine.api.models import Completion, Message
from engine.api.options import Count, Option, Positive
from engine.api.ports import Ports
from engine.api.python import PythonSpec, SandboxKind
from engine.api.records import Item, Outcome, Result, Scores
from engine.datasets.rows import Data, Row
from engine.errors import InputError

_STATEMENTS = ("question_content", "text", "description", "problem", "problem_statement")
_TO_COMPLETE = "Complete this code. Reply with all of it in one fenced block.\n\n```python\n{}\n```"
_TO_WRITE = "{}\n\n{}Reply with Python code in one fenced block."
_MOST_NAMED = 5
_MOST_OUTPUT = 64 * 2**20


class Code(Grader[Task], kw_only=True, frozen=True):
    """Runs generated Python against its tests, in a sandbox.

    Example: engine run code --dataset HumanEval.jsonl.gz --responses samples.jsonl
    """

    sandbox: Annotated[
        SandboxKind | None,
        Option("What confines the code (default: the first that works).", "operation"),
    ] = None
    image: Annotated[
        str | None, Option("A Docker image with python3 and the tasks' libraries.", "scoring")
    ] = None
    time_limit: Annotated[Positive, Option("Seconds of CPU time for each test.", "scoring")] = 6.0
    memory_limit: Annotated[Count, Option("MiB of memory for each program.", "scoring")] = 2048
    partial_credit: Annotated[
        bool, Option("Run every test, and make the share that pass the reward.", "scoring")
    ] = False

    command_line = CommandLine()

    headline = "pass@1"
    gold_type = Task
    gold_columns = layouts.TEST_COLUMNS
    other_columns = ("task_id", *_STATEMENTS, *layouts.OTHER_COLUMNS)
    response_columns = ("response", "completion")

    def needs(self) -> Needs:
        spec = PythonSpec(
            sandbox=self.sandbox,
            image=self.image,
            modules=modules(),
            memory=self.memory_limit * 2**20,
            output=_MOST_OUTPUT,
        )
        return replace(super().needs(), python=spec)

    def read(self, row: Row[Any], fields: Fields) -> Problem[Task]:
        name, prompt = (
            row.written(fields.get("task_id")) or name_in(row, fields),
            _prompt(row, fields),
        )
        try:
            task = layouts.task_in(fields, name or "", prompt[-1].content if prompt else "")
        except InputError as error:
            raise row.error(str(error)) from None
        if self.members and not prompt:
            question_of(row, fields)  # it says what is missing
        return Problem(prompt, task, name)

    def applies_to(self, fields: Fields) -> bool:
        return layouts.has_tests(fields)

    def instruct(self, question: str, gold: Task) -> str:
        question = question.strip()
        if gold.start:
            return _TO_COMPLETE.format(question)
        return _TO_WRITE.format(question, _interface(gold, question))

    async def items(self, data: Data) -> AsyncIterator[Item[Case[Any]]]:
        """Rows that repeat a task and its id, each with its own response, are its samples."""
        counts = Counter[int]()
        async for item in super().items(data):
            if self._has_source or self._is_run or (data.row and data.row.is_numbered):
                yield item
            else:
                counts[task := hash((item.id, *(turn.content for turn in item.data.prompt)))] += 1
                yield replace(item, attempt=counts[task])

    async def grade(
        self, reply: Completion, gold: Task, prompt: Sequence[Message], ports: Ports
    ) -> Outcome:
        trial, code = Trial(gold, ports.python, self.time_limit), code_in(_indented(reply), gold)
        prepared, verdict = await trial.prepare(), Verdict(verdict="syntax error")
        if code.strip():
            verdict = await trial.run(source_of(code, gold), prepared, runs_all=self.partial_credit)
        if verdict.verdict == "syntax error" and not looks_like_code(code):
            detail = {"verdict": "no code", "reason": "the response has no Python code"}
            return Outcome(status="unreadable", detail=detail)
        return Outcome(score=float(verdict.is_pass), detail=_detail(verdict, gold, code))

    async def grade_unanswered(
        self, reply: Completion, gold: Task, prompt: Sequence[Message], ports: Ports
    ) -> dict[str, Any]:
        await Trial(gold, ports.python, self.time_limit).prepare()  # the task may be ungradable
        return {"verdict": "no code"}

    def summarize(self, results: Iterable[Result]) -> Scores:
        verdicts, faults, has_base = Counter[str](), dict[str, Result](), False
        for result in results:
            has_base |= "passes_base" in result.detail
            if verdict := result.detail.get("verdict"):
                verdicts[verdict] += 1
            if verdict == UNGRADABLE:
                faults.setdefault(result.group or result.id, result)

        def graded() -> Iterator[Result]:
            """A sample that fails early may not have met its task's fault."""
            return (result for result in results if (result.group or result.id) not in faults)

        scores, base = super().summarize(graded()), {}
        if has_base:
            base = summary.summarize(graded(), self._base_score, "base_pass@1").metrics
        reasons = {result.id: result.detail["reason"] for result in faults.values()}
        return replace(
            scores,
            metrics=scores.metrics | base,
            notes=[*scores.notes, *_notes(verdicts, reasons)],
            detail={**scores.detail, "verdicts": dict(verdicts), UNGRADABLE: reasons},
        )

    def reward_of(self, result: Result) -> float | None:
        if self.partial_credit and result.score == 0 and result.detail.get("tests"):
            return float(result.detail["passed"] / result.detail["tests"])
        return super().reward_of(result)

    @classmethod
    def describe_result(cls, result: Result, data: Any) -> Description:
        """The code is too long to stand for the verdict, and the tests to be shown at all."""
        detail = {"code" if name == "answer" else name: v for name, v in result.detail.items()}
        return super().describe_result(
            replace(result, detail=detail), data and {**data, "gold": None}
        )

    def _base_score(self, result: Result) -> float | None:
        """A task to which EvalPlus has added nothing has only its base tests."""
        score = self.score_of(result)
        return None if score is None else float(result.detail.get("passes_base", score))


def _prompt(row: Row[Any], fields: Fields) -> Sequence[Message]:
    """A row that holds its own response needs none."""
    fields = with_prompt_from(fields, _STATEMENTS)
    if not question_in(fields):
        return ()
    *earlier, last = question_of(row, fields)[0]
    if (starter := text_in(fields, "starter_code")) and starter.strip() not in last.content:
        last = Message(last.role, f"{last.content}\n\n```python\n{starter}\n```")
    return [*earlier, last]


def _interface(task: Task, question: str) -> str:
    """How the program will be called, unless the question says so."""
    if isinstance(task, Stdin):
        return "Read from standard input, and print the answer. "
    if task.function:
        return "" if task.function in question else f"Name the function `{task.function}`. "
    if isinstance(task, Asserts) and "assert" not in question:
        # As in MBPP's own prompt, the function's name and form are known only from a test.
        lines = (line.strip() for line in task.tests.splitlines())
        if example := next((line for line in lines if line.startswith("assert")), None):
            return f"It should pass tests such as:\n{example}\n\n"
    return ""


def _indented(reply: Completion) -> str:
    """The answer with its first line's indentation, which is removed along with reasoning."""
    before = reply.text[: max(reply.text.rfind(reply.answer), 0)].rpartition("\n")[2]
    return before + reply.answer if before.isspace() else reply.answer


def _detail(verdict: Verdict, task: Task, code: str) -> dict[str, Any]:
    detail = {"verdict": verdict.verdict, **msgspec.to_builtins(verdict), "answer": code}
    detail.pop("first_passed", None)
    if not verdict.is_pass:  # a failure between the tests leaves none of them failed
        detail["passed"] = min(verdict.passed, max(verdict.tests - 1, 0))
    if isinstance(task, Calls) and task.base:
        detail["passes_base"] = verdict.is_pass or verdict.first_passed >= task.base
    return detail


def _notes(verdicts: dict[str, int], faults: dict[str, str]) -> Iterator[str]:
    failures = {name: n for name, n in verdicts.items() if name not in ("passed", UNGRADABLE)}
    if failures:
        counts = (
            f"{name} {failures[name]:,}"
            for name in sorted(failures, key=lambda n: (-failures[n], n))
        )
        yield f"Failures: {', '.join(counts)}."
    if faults:
        yield f"Tasks that cannot be graded, and are left out: {len(faults):,}."
    for name in list(faults)[:_MOST_NAMED]:
        yield f"Task {name}: {faults[name]}."
