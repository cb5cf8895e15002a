"""One row for each task in an `eval_outputs` folder."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from checkers.featurebench.reports import Report
from checkers.featurebench.tokens import tokens_used
from engine.errors import InputError
from engine.files import read_text

_ATTEMPT = re.compile(r"attempt-([0-9]+)")


class Line(Struct, frozen=True):
    task_id: str
    repo: str
    level: str
    is_resolved: int
    pass_rate: float
    total: int
    num_passed: int
    num_failed: int
    prompt_tokens: float
    completion_tokens: float


def read_tasks(folder: Path) -> list[dict[int, Line]]:
    """Each task's attempts in order, level 1 first and then by id."""
    tasks = (path for path in folder.iterdir() if path.suffix in (".lv1", ".lv2"))
    ordered = sorted(tasks, key=lambda path: (path.suffix, path.name))
    return [dict(sorted(_attempts(task))) for task in ordered]


def choose(attempts: Mapping[int, Line], mode: str | int, *, merge: bool) -> Line | None:
    """Of attempts with equal pass rates, resolution decides, and then the earliest stands."""
    if isinstance(mode, str):
        pick = max if mode == "best" else min
        return pick(attempts.values(), key=_merit, default=None)
    if not merge:
        return attempts.get(mode)
    lines = [line for number, line in attempts.items() if 1 <= number <= mode]
    return _merged(lines) if lines else None


def _merit(line: Line) -> tuple[float, int]:
    return line.pass_rate, line.is_resolved


def _attempts(task: Path) -> Iterator[tuple[int, Line]]:
    for path in task.glob("attempt-*/report.json"):
        if number := _ATTEMPT.fullmatch(path.parent.name):
            logs = task.parents[1] / "run_outputs" / task.name / path.parent.name
            yield int(number[1]), _line(task.name, _read_report(path, task.name), logs)


def _read_report(path: Path, task_id: str) -> Report:
    try:
        return msgspec.json.decode(read_text(path), type=dict[str, Report])[task_id]
    except (msgspec.DecodeError, KeyError) as error:
        raise InputError(f"{path} is not a report on {task_id} ({error}); grade it again") from None


def _line(task_id: str, report: Report, logs: Path) -> Line:
    tally = report.tests_status.fail_to_pass
    repo, level = task_id.partition(".")[0].replace("__", "/"), task_id.rpartition(".")[2]
    counts = (tally.total, len(tally.success), len(tally.failure))
    return Line(
        task_id, repo, level, int(report.resolved), report.pass_rate, *counts, *tokens_used(logs)
    )


def _merged(lines: Sequence[Line]) -> Line:
    pass_rate = fmean(line.pass_rate for line in lines)
    total = lines[0].total or max(line.total for line in lines)
    passed = round(pass_rate * total)
    return replace(
        lines[0],
        is_resolved=max(line.is_resolved for line in lines),
        pass_rate=round(pass_rate, 10),
        total=total,
        num_passed=passed,
        num_failed=total - passed,
        prompt_tokens=round(fmean(line.prompt_tokens for line in lines), 2),
        completion_tokens=round(fmean(line.completion_tokens for line in lines), 2),
    )
