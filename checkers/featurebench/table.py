"""One row for each task in an `eval_outputs` folder, with the tokens that its agent used."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from checkers.featurebench.reports import Report
from engine.errors import InputError
from engine.files import read_text

_ATTEMPT = re.compile(r"attempt-([0-9]+)")
Tokens = tuple[int, int]

_CLAUDE_INPUTS = ("inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens")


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
    """The line for a task: its best, worst or numbered attempt, or the first few merged.

    Of attempts with equal pass rates, a resolved one is better, and then the earliest is taken.
    """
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


def tokens_used(folder: Path) -> Tokens:
    """Prompt and completion tokens, from the last entry that has them in the first known log."""
    readers: dict[str, Callable[[Any], Tokens | None]] = {
        "trajectory.json": _openhands,
        "gemini_cli_stream_output.jsonl": _gemini,
        "claude_code_stream_output.jsonl": _claude,
        "codex_events.jsonl": _codex,
    }
    for name, read in readers.items():
        if (path := folder / name).is_file():
            return next(filter(None, map(read, _last_first(path))), (0, 0))
    return 0, 0


def _last_first(path: Path) -> Iterator[Any]:
    """An agent's log may be cut short or hold plain text, and such parts are passed over."""
    content = path.read_bytes()
    for text in [content] if path.suffix == ".json" else reversed(content.splitlines()):
        with suppress(ValueError, RecursionError):
            entry = json.loads(text)
            yield from reversed(entry) if isinstance(entry, list) else [entry]


def _openhands(entry: Any) -> Tokens | None:
    metrics = _under(entry, "llm_metrics")
    places = [_under(metrics, "accumulated_token_usage"), metrics]
    return _first(places, "prompt_tokens", "completion_tokens")


def _gemini(entry: Any) -> Tokens | None:
    places = [_under(entry, "stats"), entry, _under(entry, "usage")]
    return _first(places, "input_tokens", "output_tokens")


def _codex(entry: Any) -> Tokens | None:
    return _first([_under(entry, "usage"), entry], "input_tokens", "output_tokens")


def _claude(entry: Any) -> Tokens | None:
    usage = _under(entry, "modelUsage") or _under(_under(entry, "result"), "modelUsage")
    if isinstance(usage, Mapping):
        is_one = any(key in usage for key in (*_CLAUDE_INPUTS, "outputTokens"))
        usage = [usage] if is_one else list(usage.values())
    if not (isinstance(usage, list) and usage):
        return None
    prompt = sum(_count(each, key) for each in usage for key in _CLAUDE_INPUTS)
    return prompt, sum(_count(each, "outputTokens") for each in usage)


def _first(places: list[Any], prompt: str, completion: str) -> Tokens | None:
    for place in places:
        if _under(place, prompt) is not None or _under(place, completion) is not None:
            return _count(place, prompt), _count(place, completion)
    return None


def _under(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, Mapping) else None


def _count(value: Any, key: str) -> int:
    try:
        return int(_under(value, key))
    except (TypeError, ValueError, OverflowError):
        return 0
