"""Write runs' results, their scores, your rows with verdicts, or training data to a file.

Examples:
  engine export runs/a runs/b --out results.csv
  engine export runs --scores --out scores.csv
  engine export runs/a --rows --out labelled.jsonl
  engine export runs/a --pairs --min-margin 0.5 --out dpo.jsonl
"""

import argparse
import math
import sys
from contextlib import ExitStack, closing
from pathlib import Path

from engine.analysis import export
from engine.analysis.names import runs_in
from engine.analysis.scores import of_scores
from engine.analysis.training import Samples
from engine.cli import own_code
from engine.cli.terminal import say
from engine.errors import InputError
from engine.storage.folder import SavedRun, is_runs_own
from engine.storage.log import Log

_SUFFIXES = (".csv", ".jsonl", ".parquet")
_KINDS = {
    "scores": "A row for each run, with its headline and its cost.",
    "rows": "One run's own rows, in order, with verdict columns.",
    "best": "Each prompt's best sample, as `messages`.",
    "pairs": "Each prompt's best and worst sample, as `prompt`, `chosen` and `rejected`.",
}
_FOR_TRAINING = ("best", "pairs")


def configure(parser: argparse.ArgumentParser, words: list[str]) -> None:
    add = parser.add_argument
    add("runs", type=Path, nargs="+", metavar="RUN", help="Runs' folders.")
    kinds = parser.add_mutually_exclusive_group()
    for kind, about in _KINDS.items():
        kinds.add_argument(f"--{kind}", dest="kind", action="store_const", const=kind, help=about)
    add("-o", "--out", type=Path, metavar="FILE", help="Its suffix is the format (default: CSV).")
    own_code.add_flag(parser)
    add = parser.add_argument_group("with --best or --pairs, in scores such as 0.8").add_argument
    add("--min-score", type=number, metavar="N", help="The least that the best sample scores.")
    add("--min-margin", type=number, metavar="N", help="The least gap between a pair's scores.")


def number(written: str) -> float:
    if not math.isfinite(value := float(written)):
        raise ValueError(written)
    return value


def main(arguments: argparse.Namespace) -> int:
    out: Path | None = arguments.out
    _check_flags(arguments)
    with ExitStack() as stack:
        paths = runs_in(arguments.runs) if arguments.kind == "scores" else arguments.runs
        runs = [stack.enter_context(SavedRun(path)) for path in paths]
        if out:
            _check(out, runs)
        if arguments.kind in _FOR_TRAINING:
            _write_samples(runs[0], arguments)
        elif arguments.kind == "scores":
            _write(of_scores(runs), out)
        elif arguments.kind == "rows":
            spool = stack.enter_context(closing(Log.temporary(near=out)))
            _write(export.of_rows(runs[0], spool), out)
        else:
            _write(export.of_results(runs), out)
    return 0


def _check_flags(arguments: argparse.Namespace) -> None:
    kind, out = arguments.kind, arguments.out
    if kind in ("rows", *_FOR_TRAINING) and len(arguments.runs) > 1:
        raise InputError(f"--{kind} takes one run")
    if kind in _FOR_TRAINING and not (out and out.suffix.lower() in (".jsonl", ".parquet")):
        raise InputError(f"--{kind} needs --out, with a name that ends in .jsonl or .parquet")
    if arguments.min_score is not None and kind not in _FOR_TRAINING:
        raise InputError("--min-score is for --best and --pairs")
    if arguments.min_margin is not None and kind != "pairs":
        raise InputError("--min-margin is for --pairs")


def _write_samples(run: SavedRun, arguments: argparse.Namespace) -> None:
    with closing(Samples()) as samples:
        samples.read(run)
        if arguments.kind == "best":
            table = samples.best(arguments.min_score)
        else:
            table = samples.pairs(arguments.min_score, arguments.min_margin or 0.0)
        if has_rows := any(table.rows()):
            _write(table, arguments.out)
            say(f"Wrote {samples.written:,} row(s) to {arguments.out}.")
        for reason, count in samples.left_out.items():
            say(f"Left out {reason}: {count:,}.")
    if not has_rows:
        raise InputError("no prompt is left, so nothing was written")


def _check(out: Path, runs: list[SavedRun]) -> None:
    if out.suffix.lower() not in _SUFFIXES:
        raise InputError(f"{out}: the file's name must end in .csv, .jsonl or .parquet")
    if is_runs_own(out):
        raise InputError(f"{out} is one of a run's own files; use another --out")
    if any(_names_file(run.manifest.options, out.resolve()) for run in runs):
        raise InputError(f"{out} is the run's input, which would be lost; use another --out")


def _names_file(option: object, file: Path) -> bool:
    """Also among several files, each of which may be written NAME=FILE."""
    if isinstance(option, dict | list):
        members = option.values() if isinstance(option, dict) else option
        return any(_names_file(member, file) for member in members)
    written = (option, option.partition("=")[2]) if isinstance(option, str) else ()
    return any(text.endswith(file.name) and Path(text).resolve() == file for text in written)


def _write(table: export.Export, out: Path | None) -> None:
    if out is None:
        export.write_csv(table, sys.stdout)
    elif out.suffix.lower() == ".parquet":
        export.write_parquet(table, out)
    elif out.suffix.lower() == ".jsonl":
        with out.open("w", encoding="utf-8") as file:
            export.write_jsonl(table, file)
    else:
        # Excel needs the byte order mark to read UTF-8.
        with out.open("w", encoding="utf-8-sig", newline="") as file:
            export.write_csv(table, file)
