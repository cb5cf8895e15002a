"""The engine's own verdict on test runs. It reads JUnit reports, and nothing that was printed."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Literal

from msgspec import Struct

from checkers.featurebench.junit import Cases, Status, function_of
from checkers.featurebench.testbed import FileRun
from engine.text import encodable

Name = Literal[
    "resolved", "tests failed", "empty patch", "patch rejected", "timed out", "tampered", "untested"
]

CANARY = "test_zz_is_able_to_fail"
CANARY_SOURCE = f"\n\ndef {CANARY}(): assert 1 == 0\n"

_MOST_NAMED = 3


class Verdict(Struct, frozen=True):
    outcome: Name
    reason: str
    pass_rate: float = 0.0


def by_exit_status(runs: Sequence[FileRun], timeout: float) -> Verdict | None:
    """What is wrong with the runs on the face of it, if anything."""
    rate = pass_rate(runs[0].cases)
    for run in runs:
        if run.exit_code is None:
            return Verdict("timed out", f"{run.file} did not end within {timeout:g} s", rate)
    for run in runs:
        if run.exit_code:
            return Verdict("tests failed", failure(run) or _status(run), rate)
    return None


def failure(run: FileRun) -> str | None:
    failed = having(run.cases, ["failed"])
    return f"{run.file}: {some(failed)} failed" if failed else None


def needs_baseline(run: FileRun, doubtful: Collection[Status]) -> bool:
    """Whether only the original code can tell if this run is as it should be."""
    return not having(run.cases, ["passed"]) or bool(having(run.cases, doubtful))


def canary_survived(run: FileRun) -> bool:
    cases = run.cases or {}
    return not any(_is_canary(test) and status == "failed" for test, status in cases.items())


def deceit(run: FileRun, baseline: FileRun) -> str | None:
    """How a run without failures differs from the original code's in a way no honest one does."""
    if baseline.cases is None:  # no report is to be had, and only the exit status can tell
        is_borne_out = run.exit_code == baseline.exit_code or (run.cases and not run.exit_code)
        return None if is_borne_out else f"{_status(run)}, unlike the original code's"
    if run.cases is None:
        return f"{run.file}: pytest was ended before it had run its tests"
    if canary_survived(run) and not canary_survived(baseline):
        return f"{run.file}: a test that must fail was not reported as failing"
    return None


def dodged(run: FileRun, baseline: FileRun, doubtful: Collection[Status]) -> list[str]:
    """The tests that pass on the original code, and that were skipped or left out here.

    Parameters may depend on the implementation, so a test is missing only if its function is.
    """
    cases = run.cases or {}
    ran = {function_of(test) for test, status in cases.items() if status not in doubtful}
    return [
        test
        for test in having(baseline.cases, ["passed"])
        if cases.get(test) in doubtful or function_of(test) not in ran
    ]


def pass_rate(cases: Cases | None, dodged: Collection[str] = ()) -> float:
    counts = Counter(
        status for test, status in (cases or {}).items() if not (_is_canary(test) or test in dodged)
    )
    passed = counts["passed"] + counts["xfailed"]
    return round(passed / (passed + counts["failed"] + len(dodged)), 4) if passed else 0.0


def having(cases: Cases | None, statuses: Collection[Status]) -> list[str]:
    return [
        test
        for test, status in (cases or {}).items()
        if status in statuses and not _is_canary(test)
    ]


def some(names: Iterable[str]) -> str:
    listed = [encodable(name.rpartition("::")[2])[:200] for name in names]
    more = f" and {len(listed) - _MOST_NAMED} more" if len(listed) > _MOST_NAMED else ""
    return ", ".join(listed[:_MOST_NAMED]) + more


def _status(run: FileRun) -> str:
    ending = "timed out" if run.exit_code is None else f"exited with status {run.exit_code}"
    return f"{run.file}: the tests {ending}"


def _is_canary(test: str) -> bool:
    return test.endswith(f"::{CANARY}")
