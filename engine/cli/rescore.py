"""Score a run's saved replies again, with no request and no key.

Example: engine rescore runs/a
"""

import argparse
from pathlib import Path

import anyio

from engine.cli.terminal import print_json, say
from engine.core import Engine, resources_of


def configure(parser: argparse.ArgumentParser, words: list[str]) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="A run's folder.")
    parser.add_argument(
        "--code",
        nargs="+",
        default=[],
        metavar="FILE.py:NAME",
        help="Your own code that made the run. What a folder names is never run.",
    )
    parser.add_argument("--json", action="store_true", help="Print JSON instead of a table.")


def main(arguments: argparse.Namespace) -> int:
    from engine.cli.tables import print_summary
    from engine.running.replay import Rescored, rescore

    async def run() -> Rescored:
        async with Engine() as engine:
            return await rescore(arguments.run, resources_of(engine), arguments.code)

    rescoring = anyio.run(run, backend_options={"use_uvloop": True})
    if (summary := rescoring.summary) is None:
        say(
            f"engine: the code has changed, and {rescoring.unavailable:,} item(s) have no saved "
            "reply to what it asks, so nothing was changed. Repeat the run's command, which pays "
            "only for those."
        )
        return 3
    say(f"{rescoring.changed:,} result(s) changed.")
    if arguments.json:
        print_json(summary)
    else:
        print_summary(summary.benchmark, arguments.run, summary)
    if rescoring.unavailable:
        say(
            f"engine: {rescoring.unavailable:,} item(s) have no saved reply, or their rows have "
            "changed, and were left as they are. Repeat the run's command to evaluate them."
        )
    return 0 if summary.complete and not (rescoring.unavailable or summary.read_nothing) else 3
