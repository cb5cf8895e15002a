"""The flag with which a command that reads a folder may run the user's own benchmark."""

import argparse

from engine import plugins


def add_flag(parser: argparse.ArgumentParser) -> None:
    about = "Your own benchmark, to describe its results. What a folder names is never run."
    parser.add_argument("--code", type=_load, action="append", metavar="FILE.py:NAME", help=about)


def _load(reference: str) -> str:
    from engine.analysis.items import named_by_user

    kind = plugins.load("benchmarks", reference)
    named_by_user[kind.__name__] = kind
    return reference
