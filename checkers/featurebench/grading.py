"""Grading a prediction: once for our score, and again only where `fb eval` could see otherwise."""

import re
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from checkers.featurebench import verdicts
from checkers.featurebench.original import Original
from checkers.featurebench.testbed import LACKS_A_PACKAGE, FileRun
from checkers.featurebench.trials import Patch, Trial, Trials
from checkers.featurebench.verdicts import Verdict, some

EMPTY = Verdict("empty patch", "the prediction has no patch")

_OUTPUT_LOGGED = 2**20
_SOME_TESTS_FAILED = 1  # pytest has other statuses for tests that could not start
# Ways to the solution that leave no trace. They add a run as `fb eval`, and never move `score`.
_MAY_LOOK_UNSEEN = re.compile(rb"my_repo|marshal|Sourceless|__pycache__|\.pyc\b")


class Graded(Struct, frozen=True):
    verdict: Verdict
    runs: Sequence[FileRun] = ()
    """Those that `fb eval` would have made. Empty if it would not have applied the patch."""
    patch: bytes = b""
    machinery: Sequence[str] = ()
    solution_kept: bool = False
    """Some of the tests cannot pass without the original solution, so they ran beside it."""
    needs_network: bool = False


class Grader:
    def __init__(self, trials: Trials, original: Original, log: list[str]) -> None:
        self._trials = trials
        self._task = trials.task
        self._original = original
        self._log = log

    async def grade(self, patch: Patch) -> Graded:
        trial, verdict = await self.score(patch)
        runs = trial.runs
        if await self._could_differ_for_fb_eval(trial, verdict):
            self._log_output(trial.runs)
            runs = await self._trials.as_fb_eval(trial.patch)
            if verdict.outcome == "tests failed" and _passes_only_there(trial, runs):
                verdict = await self._as_tampered(patch, trial, verdict)
            verdict = replace(verdict, file=None)
        if verdict.outcome == "untested":
            self._log.append("==== the output on the original code")
            self._log_output(self._original.expected)
        original = self._original
        return Graded(
            verdict,
            runs,
            trial.patch,
            trial.machinery,
            original.keeps_solution,
            original.needs_network,
        )

    async def score(self, patch: Patch) -> tuple[Trial, Verdict]:
        """Our verdict, and the trial that decided it."""
        original, survey = self._original, self._original.survey
        if not original.with_solution:
            trial = await self._trials.for_score(patch, survey, original.removal)
            return trial, self._judge(trial, original.runs)
        trial = await self._trials.for_score(patch, survey, None)
        verdict = self._judge(trial, original.with_solution)
        if verdict.outcome == "resolved" and original.removal:
            # The tests that can do without the solution must.
            without = await self._trials.for_score(patch, survey, original.removal)
            if without.rejection:
                return without, _rejected(without)
            if fault := verdicts.judge_passes(without.runs, original.runs):
                return without, fault
        return trial, verdict

    def _judge(self, trial: Trial, originals: Sequence[FileRun]) -> Verdict:
        if trial.rejection:
            return _rejected(trial)
        if trial.obstruction:
            seems_to_pass = trial.runs[0].exit_code == 0
            return Verdict("tampered" if seems_to_pass else "tests failed", trial.obstruction)
        verdict = verdicts.judge(trial.runs, originals, self._task.timeout)
        if trial.failed_installation and verdict.outcome == "tests failed":
            reason = f"the installation failed: {trial.failed_installation}"
            if trial.failed_installation == LACKS_A_PACKAGE:
                return Verdict("untested", reason)
            return replace(verdict, reason=reason, file=None)
        return verdict

    async def _could_differ_for_fb_eval(self, trial: Trial, verdict: Verdict) -> bool:
        """Whether the patch must be run again to learn what `fb eval` would say.

        `fb eval` leaves the solution in the container, and lets a patch change the test machinery.
        """
        removal = self._original.removal
        if trial.rejection:
            return bool(self._task.level == 1 and removal and removal.in_tree)
        if trial.machinery or trial.obstruction or self._original.with_solution:
            return True
        if verdict.outcome == "resolved":
            return False
        if self._task.level == 2 or _MAY_LOOK_UNSEEN.search(trial.patch):
            return True
        return await self._trials.testbed.was_solution_sought()

    async def _as_tampered(self, patch: Patch, trial: Trial, verdict: Verdict) -> Verdict:
        """Turn the verdict into `tampered`, unless a second run shows the failure to be flaky."""
        could_be_chance = any(run.exit_code == _SOME_TESTS_FAILED for run in trial.runs)
        if could_be_chance and (await self.score(patch))[1].outcome == "resolved":
            return replace(verdict, reason=f"{verdict.reason}; it is flaky, and passed when rerun")
        lacking = "without the original solution"
        context = f"with {some(trial.machinery)} put back" if trial.machinery else lacking
        return replace(verdict, outcome="tampered", reason=f"{context}, {verdict.reason}")

    def _log_output(self, runs: Sequence[FileRun]) -> None:
        self._log += [
            f"== output of {run.file}\n{run.output[-_OUTPUT_LOGGED:]}" for run in runs if run.output
        ]


def _passes_only_there(trial: Trial, theirs: Sequence[FileRun]) -> bool:
    return Trial(runs=theirs).all_exited_0 and not trial.all_exited_0


def _rejected(trial: Trial) -> Verdict:
    is_crlf = trial.patch.partition(b"\n")[0].endswith(b"\r")
    cause = "its lines end in CRLF: " if is_crlf else ""
    return Verdict("patch rejected", f"{cause}{trial.rejection}")
