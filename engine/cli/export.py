"""Write runs' results, or your own rows with their verdicts, as CSV, JSONL or Parquet.

Examples:
  engine export runs/a --rows --out labelled.jsonl
  engine export runs/a runs/b --out results.csv
"""

import argparse
import sys
from contextlib import ExitStack, closing
from pathlib import Path

from engine.analysis import export
from engine.cli import own_code
from engine.errors import InputError
from engine.storage.folder import SavedRun, is_runs_own
from engine.storage.log import Log

_SUFFIXES = (".csv", ".jsonl", ".parquet")


def configure(parser: argparse.ArgumentParser, words: list[str]) -> None:
    add = parser.add_argument
    add("runs", type=Path, nargs="+", metavar="RUN", help="Runs' folders.")
    add("--rows", action="store_true", help="One run's own rows, in order, with verdict columns.")
    add("-o", "--out", type=Path, metavar="FILE", help="Its suffix is the format (default: CSV).")
    own_code.add_flag(parser)


def main(arguments: argparse.Namespace) -> int:
    out: Path | None = arguments.out
    if arguments.rows and len(arguments.runs) > 1:
        raise InputError("--rows takes one run")
    with ExitStack() as stack:
        runs = [stack.enter_context(SavedRun(path)) for path in arguments.runs]
        if out:
            _check(out, runs)
        if arguments.rows:
            table = export.of_rows(runs[0], stack.enter_context(closing(Log.temporary(near=out))))
        else:
            table = export.of_results(runs)
        _write(table, out)
    return 0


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
