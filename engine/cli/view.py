"""Serve the report on this machine, with every item, also of runs that are still going.

Example: engine view runs/a runs/b
"""

import argparse
from contextlib import suppress
from pathlib import Path

from engine.cli import own_code
from engine.cli.terminal import say
from engine.errors import InputError
from engine.storage.folder import read_manifest


def configure(parser: argparse.ArgumentParser, words: list[str]) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="Runs, or their parent.")
    parser.add_argument("--port", type=int, default=0, metavar="N", help="Default: a free one.")
    own_code.add_flag(parser)


def main(arguments: argparse.Namespace) -> int:
    from engine.analysis.names import runs_in
    from engine.analysis.server import ReportServer

    for path in runs_in(arguments.runs):
        read_manifest(path)
    try:
        server = ReportServer(arguments.runs, arguments.port)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on --port {arguments.port}: {error}") from error
    with server, suppress(KeyboardInterrupt):
        print(server.url, flush=True)
        say("Open that address in a browser. Ctrl-C stops the server.")
        server.serve_forever()
    return 0
