"""Write one self-contained HTML page about runs.

Example: engine report runs/a runs/b --out report.html
"""

import argparse
from contextlib import closing
from pathlib import Path

from engine.cli import own_code
from engine.cli.terminal import say
from engine.errors import InputError


def configure(parser: argparse.ArgumentParser, words: list[str]) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="Runs, or their parent.")
    parser.add_argument(
        "-o", "--out", type=Path, default="report.html", metavar="FILE", help="Default: %(default)s"
    )
    own_code.add_flag(parser)


def main(arguments: argparse.Namespace) -> int:
    from engine.analysis.document import page
    from engine.analysis.names import runs_in
    from engine.analysis.report import Report

    if arguments.out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{arguments.out}: the file's name must end in .html")
    with closing(Report(runs_in(arguments.runs))) as report:
        embedded = report.embedded()
    arguments.out.write_bytes(page(embedded))
    print(arguments.out)
    held, total = len(embedded["items"]), len(embedded["snapshot"].columns[0])
    if held < total:
        say(f"It holds {held:,} of {total:,} items, failures first; `engine view` shows them all.")
    return 0
