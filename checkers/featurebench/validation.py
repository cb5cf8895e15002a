"""Checking the tasks themselves: can each be passed here, only with work, and every time?"""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct

from checkers.featurebench import verdicts
from checkers.featurebench.grading import Grader
from checkers.featurebench.junit import function_of
from checkers.featurebench.original import Original, cache
from checkers.featurebench.testbed import FileRun
from checkers.featurebench.trials import Trials
from engine.api.records import Result

logger = logging.getLogger("engine")

Name = Literal["valid", "cannot be passed", "passes with no work", "flaky"]


class Finding(Struct, frozen=True):
    outcome: Name
    reason: str


async def validate(trials: Trials, original: Original, runs: int, log: list[str]) -> Finding:
    """Check one task. The gold patch runs `runs` times, of which `original` was the first."""
    expected = original.expected
    log += [f"== output of {run.file}\n{run.output}" for run in expected if run.output]
    for number in range(2, runs + 1):
        if difference := _difference(expected, await _gold_again(trials, original)):
            return Finding("flaky", f"runs 1 and {number} of the gold patch differ in {difference}")
    if failed := next((run for run in expected if run.exit_code != 0), None):
        return Finding("cannot be passed", verdicts.cause_of_failure(failed))
    if (gold := verdicts.judge(expected, expected, trials.task.timeout)).outcome != "resolved":
        return Finding("cannot be passed", gold.reason)
    _, unchanged = await Grader(trials, original, log).score("no change")
    if unchanged.outcome == "resolved":
        return Finding("passes with no work", f"with no change, {unchanged.reason}")
    return Finding("valid", f"the gold patch passed {runs} time(s), and no change fails")


def remember(results: Iterable[Result]) -> None:
    """Keep the findings for later runs on this machine. This blocks."""
    for result in results:
        if result.status == "scored":
            finding = Finding(result.detail["outcome"], result.detail["reason"])
            if not cache.save(f"validated/{result.metadata['key']}", finding):
                folder = cache.folder()
                logger.warning("Later runs will not know this, as %s cannot be written.", folder)
                return


def recall(key: str) -> Name | None:
    """What was found of a task, if it has been checked. This blocks."""
    finding = cache.load(f"validated/{key}", Finding)
    return finding.outcome if finding else None


async def _gold_again(trials: Trials, original: Original) -> Sequence[FileRun]:
    if original.with_solution:
        return await trials.original_code(original.survey)
    return (await trials.for_score("gold", original.survey, original.removal)).runs


def _difference(first: Sequence[FileRun], second: Sequence[FileRun]) -> str | None:
    for one, other in zip(first, second, strict=True):
        changed = (_statuses(one) - _statuses(other)) + (_statuses(other) - _statuses(one))
        if changed:
            return f"{one.file}: {verdicts.some(dict.fromkeys(test for test, _ in changed))}"
        if one.exit_code != other.exit_code:
            return f"the exit status of {one.file}"
    return None


def _statuses(run: FileRun) -> Counter[tuple[str, str]]:
    """The tests' statuses by function, as the ids of parameters may differ between runs."""
    return Counter((function_of(test), case.status) for test, case in (run.cases or {}).items())
