"""The files that `fb eval` writes, with the verdict that it reads from what pytest printed.

Its quirks are kept.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import dropwhile, islice, takewhile
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
from msgspec import Struct, field

from checkers.featurebench.testbed import FileRun
from engine.api.records import Result

_SUMMARY_LINE = re.compile(r"(PASSED|FAILED|ERROR|XFAIL) ")
_SUBTEST_LINE = re.compile(r"SUBFAILED(\(<subtest>\))?\s")
_STATUSES = ("PASSED", "FAILED", "ERROR", "XFAIL", "SKIPPED")


class Tally(Struct, frozen=True):
    success: list[str] = []
    failure: list[str] = []

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.success + other.success, self.failure + other.failure)

    @property
    def total(self) -> int:
        return len(self.success) + len(self.failure)

    @property
    def pass_rate(self) -> float:
        return round(len(self.success) / self.total, 4) if self.total else 0.0


def read_printed(output: str, repo: str) -> Tally:
    lines = (line.strip() for line in re.split(r"\r\n?|\n", output))
    if repo == "pydantic/pydantic":
        statuses = dict(_progress(lines))
    else:
        statuses = dict(_summary(lines, subtests=repo == "mesonbuild/meson"))
    return Tally(
        [test for test, status in statuses.items() if status in ("PASSED", "XFAIL")],
        [test for test, status in statuses.items() if status in ("FAILED", "ERROR")],
    )


def _summary(lines: Iterable[str], *, subtests: bool) -> Iterator[tuple[str, str]]:
    from_heading = dropwhile(lambda line: "short test summary info" not in line.lower(), lines)
    failures: Counter[str] = Counter()
    for line in takewhile(lambda line: not line.startswith("==="), islice(from_heading, 1, None)):
        if found := _SUMMARY_LINE.match(line):
            yield _test_id(line[found.end() :]), found[1]
        elif subtests and (found := _SUBTEST_LINE.match(line)):
            failures[test := _test_id(line[found.end() :])] += 1
            yield f"{test}[{failures[test]}]", "FAILED"


def _test_id(rest: str) -> str:
    return re.split(r"\s-\s", rest.strip(), maxsplit=1)[0].strip()


def _progress(lines: Iterable[str]) -> Iterator[tuple[str, str]]:
    for line in lines:
        if line.startswith("===") and "test session starts" not in line:
            return
        for status in _STATUSES:
            test = line.partition(status)[0].strip()
            if (f" {status} " in line or f" {status}\t" in line) and "::" in test:
                yield test, status
                break


class TestsStatus(Struct, frozen=True, rename="upper"):
    fail_to_pass: Tally = field(default_factory=Tally)
    pass_to_pass: Tally = field(default_factory=Tally)


class Report(Struct, frozen=True, kw_only=True):
    """One attempt's `report.json`, under its instance id."""

    n_attempt: int = 1
    patch_is_none: bool = field(name="patch_is_None", default=False)
    patch_exists: bool = False
    patch_successfully_applied: bool = False
    resolved: bool
    pass_rate: float
    error: str | msgspec.UnsetType = msgspec.UNSET
    traceback: str | msgspec.UnsetType = msgspec.UNSET
    tests_status: TestsStatus = field(default_factory=TestsStatus)

    def encode(self, instance_id: str) -> bytes:
        completion = {
            "featurebench_eval_completed": True,
            "featurebench_eval_completed_at": datetime.now().isoformat(),
        }
        return as_json({instance_id: {**msgspec.to_builtins(self), **completion}})


def as_json(value: object) -> bytes:
    return json.dumps(value, indent=4).encode()


def attempt_report(attempt: int, patch: bytes | None, runs: Sequence[FileRun], repo: str) -> Report:
    target, *others = [read_printed(run.output, repo) for run in runs] or [Tally()]
    return Report(
        n_attempt=attempt,
        patch_is_none=patch is None,
        patch_exists=bool(patch and patch.strip()),
        patch_successfully_applied=bool(runs),
        resolved=bool(runs) and all(run.exit_code == 0 for run in runs),
        pass_rate=target.pass_rate,
        tests_status=TestsStatus(target, sum(others, Tally())),
    )


def output_files(runs: Sequence[FileRun]) -> dict[str, bytes]:
    """Each test file's output, by file name. A repeated base name gets a number."""
    files = {"test_output.txt": runs[0].output.encode()} if runs else {}
    for run in runs[1:]:
        stem = (
            PurePosixPath(run.file).name.replace(".py", "").encode()[:200].decode(errors="ignore")
        )
        name, number = f"test_output_p2p_{stem}.txt", 1
        while name in files:
            number += 1
            name = f"test_output_p2p_{stem}_{number}.txt"
        files[name] = run.output.encode()
    return files


def top_report(results: Iterable[Result], inference_folder: Path) -> dict[str, Any]:
    by_attempt = defaultdict(list)
    for result in sorted(results, key=lambda result: result.finished_at or float("inf")):
        by_attempt[result.attempt].append(result)
    return {
        f"attempt_{attempt}": _attempt_summary(by_attempt[attempt], inference_folder)
        for attempt in sorted(by_attempt)
    }


def _attempt_summary(results: Sequence[Result], inference_folder: Path) -> dict[str, Any]:
    groups = _groups(results)
    rates = [result.detail.get("reference_pass_rate", 0.0) for result in groups["completed"]]
    counted = [name for name in groups if name != "incomplete"]
    return {
        "n_attempt": results[0].attempt,
        "total_instances": len(results),
        **{f"{name}_instances": len(groups[name]) for name in counted},
        "resolved_rate": round(len(groups["resolved"]) / len(results), 4),
        "pass_rate": round(sum(rates) / len(results), 4),
        **{
            f"{name}_ids": [_inference_log(inference_folder, result) for result in members]
            for name, members in groups.items()
        },
    }


def _groups(results: Sequence[Result]) -> dict[str, list[Result]]:
    completed = [result for result in results if result.status != "not_run"]
    unapplied = [result for result in completed if not result.detail.get("patch_applied")]
    return {
        "submitted": list(results),
        "completed": completed,
        "incomplete": [result for result in results if result.status == "not_run"],
        "resolved": [result for result in completed if result.reference_score],
        "unresolved": [result for result in completed if not result.reference_score],
        "not_applied_patch_empty": [r for r in unapplied if r.detail.get("patch_exists") is False],
        "not_applied_patch_other": [r for r in unapplied if r.detail.get("patch_exists", True)],
        "error": [result for result in completed if result.status == "error"],
    }


def _inference_log(folder: Path, result: Result) -> str:
    return str(folder / "run_outputs" / result.id / f"attempt-{result.attempt}" / "infer.log")
