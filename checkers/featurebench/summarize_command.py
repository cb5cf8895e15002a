"""Write FeatureBench's CSV summary: a row for each task, with its result and tokens.

It reads the reports in eval_outputs, so it gives `fb eval`'s verdicts.

Example: engine summarize --path runs/agent/eval_outputs --attempt-mode best
"""

import argparse
import csv
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path

from engine.cli.terminal import plain
from engine.errors import InputError
from engine.text import as_cell


def configure(parser: argparse.ArgumentParser, words: list[str]) -> None:
    parser.add_argument("--path", type=Path, required=True, help="An eval_outputs folder.")
    parser.add_argument(
        "--attempt-mode",
        "--attempt_mode",
        type=_mode,
        default="best",
        metavar="best|worst|K",
        help="Which attempt stands for a task (default: %(default)s).",
    )
    parser.add_argument("--merge", action="store_true", help="Average attempts 1 to K.")


def main(arguments: argparse.Namespace) -> int:
    from msgspec.structs import astuple

    from checkers.featurebench.table import Line, choose, read_tasks

    mode, folder = arguments.attempt_mode, arguments.path.expanduser().absolute()
    if arguments.merge and isinstance(mode, str):
        raise InputError("--merge needs a number of attempts, as in --attempt-mode 3")
    path = folder.parent / f"cal_eval_outputs_{datetime.now():%Y%m%d_%H%M%S}.csv"
    try:
        tasks = read_tasks(folder)
        lines = [line for task in tasks if (line := choose(task, mode, merge=arguments.merge))]
        if not lines:
            raise InputError(f"{folder} has no INSTANCE/attempt-N/report.json for `{mode}`")
        _write(path, [Line.__struct_fields__, *map(astuple, lines)])
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from error
    resolved = sum(line.is_resolved for line in lines)
    pass_rate = sum(line.pass_rate for line in lines) / len(lines)
    print(f"{len(lines):,} tasks: {resolved:,} resolved, mean pass rate {pass_rate:.2%}.")
    if missing := len(tasks) - len(lines):
        print(f"Left out {missing:,} with no report for that attempt.")
    print(plain(str(path)))
    return 0


def _mode(word: str) -> str | int:
    if word.lower() in ("best", "worst"):
        return word.lower()
    if word.isdecimal() and int(word) > 0:
        return int(word)
    raise argparse.ArgumentTypeError(f"{word!r} is not best, worst or an attempt's number")


def _write(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
        csv.writer(file).writerows(map(as_cell, row) for row in rows)
