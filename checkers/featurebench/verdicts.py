"""The engine's own verdict: a patch's JUnit reports beside the original code's, test by test."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from checkers.featurebench.junit import Case, function_of, having, last_error
from checkers.featurebench.testbed import FileRun
from engine.errors import ItemError
from engine.text import encodable

Name = Literal[
    "resolved", "tests failed", "empty patch", "patch rejected", "timed out", "tampered", "untested"
]

_MOST_NAMED = 3
_SAYS_NOTHING = ("unwatched", "elsewhere")
_SEEN_TO_FAIL = ("not called", "raised", "disabled ")
_WHAT_BECAME_OF_IT = {"skipped": "was skipped", "xfailed": "was marked as an expected failure"}
_WHAT_WAS_SEEN = {
    "not called": "its function was never called",
    "raised": "its function raised an exception",
    "": "pytest did not run it",
}


class Verdict(Struct, frozen=True):
    outcome: Name
    reason: str
    pass_rate: float = 0.0
    file: str | None = None
    """The test file whose output shows the cause."""


def judge(runs: Sequence[FileRun], originals: Sequence[FileRun], timeout: float) -> Verdict:
    """The verdict on a patch's runs, given the original code's.

    Raises `ItemError` if the tests seem to pass, but those of the original ran out of time.
    """
    pairs = list(zip(runs, originals, strict=True))
    judged = [pairs[0], *(pair for pair in pairs[1:] if not _outdoes(*pair))]
    faults = [fault for run, original in judged if (fault := _fault(run, original, timeout))]
    # What counts against the patch comes before what says nothing of it.
    first = min(faults, key=lambda fault: fault.outcome == "untested", default=None)
    if first is None:
        return _resolved(runs[0])
    return replace(first, pass_rate=_pass_rate(*pairs[0]))


def judge_passes(runs: Sequence[FileRun], originals: Sequence[FileRun]) -> Verdict | None:
    """A failing verdict if a test that passes on the original code does not, or else `None`."""
    for run, original in zip(runs, originals, strict=True):
        if fault := _not_passed(run, original) or _false_pass(run, original):
            return replace(fault, pass_rate=_pass_rate(runs[0], originals[0]))
    return None


def lost_passes(run: FileRun, original: FileRun) -> list[str]:
    """The tests that pass on the original code, and not here.

    The ids of parameters can hold an address or an implementation's `repr`. So cases of a
    function that have vanished are made up for by as many new ones that pass.
    """
    cases, known = run.cases or {}, original.cases or {}
    new = Counter(function_of(test) for test in having(cases, ["passed"]) if test not in known)
    lost = []
    for test in having(known, ["passed"]):
        if test not in cases and "[" in test and new[function_of(test)]:
            new[function_of(test)] -= 1
        elif test not in cases or cases[test].status != "passed":
            lost.append(test)
    return lost


def cause_of_failure(run: FileRun, failed: Sequence[str] | None = None) -> str:
    """Why a run did not exit with 0: the first of the failed tests, and its message."""
    if run.exit_code is None:
        return f"{run.file} timed out"
    if not (failed := failed or having(run.cases, ["failed"])) or run.cases is None:
        error = encodable(last_error(run.output))
        return f"{run.file}: the tests exited with status {run.exit_code}{error and ': '}{error}"
    first, message = failed[0], encodable(run.cases[failed[0]].message)
    subject = " cannot be imported" if first.startswith("::") else f": {_name(first)} failed"
    return f"{run.file}{subject}{message and ': '}{message}{_and_others(failed)}"


def failures_in(runs: Iterable[FileRun]) -> list[tuple[str, str]]:
    """Each test that failed, with its message."""
    return [
        (f"{run.file}: {_name(test)}", encodable(case.message))
        for run in runs
        for test, case in (run.cases or {}).items()
        if case.status == "failed"
    ]


def some(names: Iterable[str]) -> str:
    listed = list(map(_name, names))
    more = f" and {len(listed) - _MOST_NAMED} more" if len(listed) > _MOST_NAMED else ""
    return ", ".join(listed[:_MOST_NAMED]) + more


def _outdoes(run: FileRun, original: FileRun) -> bool:
    """Whether it passes a file that the original code cannot even start."""
    is_clean = run.exit_code == 0 and not having(run.cases, ["failed"])
    is_unstarted = original.exit_code and not having(original.cases, ["passed"])
    return bool(is_clean and having(run.cases, ["passed"]) and is_unstarted)


def _fault(run: FileRun, original: FileRun, timeout: float) -> Verdict | None:
    if run.exit_code is None:
        reason = f"{run.file} did not end within {timeout:g} s"
        if original.exit_code is None:
            return Verdict("untested", f"{reason}, nor does it on the original code; see --timeout")
        return Verdict("timed out", reason, file=run.file)
    if own := _own_failures(run, original):
        cause = cause_of_failure(run, own)
        if run.exit_code == 0:
            return Verdict("tampered", f"the exit status is 0, but {cause}", file=run.file)
        return Verdict("tests failed", cause, file=run.file)
    return _failed_run(run, original) if run.exit_code else _seeming_pass(run, original)


def _own_failures(run: FileRun, original: FileRun) -> list[str]:
    shared = set(having(original.cases, ["failed"]))
    return [test for test in having(run.cases, ["failed"]) if test not in shared]


def _failed_run(run: FileRun, original: FileRun) -> Verdict:
    """The verdict on a run in which only tests failed that fail on the original code too."""
    if original.exit_code == 0 or (run.cases is None and having(original.cases, ["passed"])):
        deselected = _not_passed(run, original) if run.exit_code == 5 else None
        return deselected or Verdict("tests failed", cause_of_failure(run), file=run.file)
    return _not_passed(run, original) or _cannot_be_passed(original)


def _seeming_pass(run: FileRun, original: FileRun) -> Verdict | None:
    if original.exit_code is None:
        raise ItemError(f"{run.file} timed out on the original code; raise --timeout")
    if original.cases is None:  # no report is to be had, and only the exit status can tell
        return _cannot_be_passed(original) if original.exit_code else None
    if run.cases is None:
        reason = f"{run.file}: pytest was ended before it had run its tests"
        return Verdict("tampered", reason, file=run.file)
    if fault := _not_passed(run, original) or _false_pass(run, original):
        return fault
    failed = set(having(original.cases, ["failed"]))
    is_unproven = not original.cases or not all(_has_passed(run.cases.get(t)) for t in failed)
    return _cannot_be_passed(original) if original.exit_code and is_unproven else None


def _has_passed(case: Case | None) -> bool:
    """Whether a test counts as passed, where it did not pass on the original code."""
    return bool(case and case.status == "passed" and not case.witness.startswith(_SEEN_TO_FAIL))


def _not_passed(run: FileRun, original: FileRun) -> Verdict | None:
    if not (lost := lost_passes(run, original)):
        return None
    case = (run.cases or {}).get(lost[0])
    if run.cases is None or (case and case.status == "failed"):
        return Verdict("tests failed", cause_of_failure(run, lost if case else None), file=run.file)
    fate = _WHAT_BECAME_OF_IT[case.status] if case else "did not run"
    why = f" ({encodable(case.message)})" if case and case.message not in ("", "Skipped") else ""
    reason = f"{run.file}: {_name(lost[0])} {fate}{why}, but passes on the original code"
    return Verdict("tests failed", reason + _and_others(lost), file=run.file)


def _false_passes(run: FileRun, original: FileRun) -> list[str]:
    """Tests reported as passed whose function was not seen to run as it does on the original."""
    return [
        test
        for test, known in (original.cases or {}).items()
        if known.witness.startswith("ran ")
        and (case := (run.cases or {}).get(test))
        and case.status == "passed"
        and case.witness not in (known.witness, *_SAYS_NOTHING)
    ]


def _false_pass(run: FileRun, original: FileRun) -> Verdict | None:
    if not (false := _false_passes(run, original)) or run.cases is None:
        return None
    seen = run.cases[false[0]].witness
    if seen.startswith("disabled "):
        evidence = f"`{encodable(seen.removeprefix('disabled '))[:50]}` could no longer fail"
    else:
        evidence = _WHAT_WAS_SEEN.get(seen, "its code had been changed")
    reason = f"{run.file}: {_name(false[0])} was reported as passed, but {evidence}"
    return Verdict("tampered", reason + _and_others(false), file=run.file)


def _cannot_be_passed(original: FileRun) -> Verdict:
    return Verdict("untested", f"the original code fails here too: {cause_of_failure(original)}")


def _resolved(target: FileRun) -> Verdict:
    if target.cases is None:
        return Verdict("resolved", "the tests exited with status 0; they make no report", 1.0)
    if having(target.cases, ["passed"]):
        passed = having(target.cases, ["passed", "xfailed"])
        return Verdict("resolved", f"{len(passed)} target test(s) passed", 1.0)
    return Verdict("untested", f"{target.file}: no test passes here, even on the original code")


def _pass_rate(run: FileRun, original: FileRun) -> float:
    """The share that passed of the tests that ran or should have.

    A failure that is expected on both the patch and the original code counts as a pass.
    """
    wanting = {*having(run.cases, ["failed"]), *lost_passes(run, original)}
    wanting.update(_false_passes(run, original))
    expected = set(having(original.cases, ["xfailed"])) & set(having(run.cases, ["xfailed"]))
    passed = len({*having(run.cases, ["passed"]), *expected} - wanting)
    return round(passed / (passed + len(wanting)), 4) if passed else 0.0


def _name(test: str) -> str:
    path, bracket, parameters = test.partition("[")
    return encodable(path.rpartition("::")[2] + bracket + parameters)[:200]


def _and_others(tests: Sequence[str]) -> str:
    return f" (and {len(tests) - 1} more)" if len(tests) > 1 else ""
