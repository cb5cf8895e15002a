"""Write a commented engine.toml, with example data that runs offline.

Examples:
  engine init && engine run
  engine init --guides tour
"""

import argparse
from collections.abc import Iterator
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path

from engine.errors import InputError


def configure(parser: argparse.ArgumentParser, words: list[str]) -> None:
    parser.add_argument("folder", type=Path, nargs="?", default=".", help="Default: this folder.")
    parser.add_argument(
        "--guides", action="store_true", help="Write the files that the manual's guides use."
    )


def main(arguments: argparse.Namespace) -> int:
    source = files("engine.cli") / ("guide_files" if arguments.guides else "starter")
    copies = dict(_copies(source, arguments.folder))
    if taken := [path for path in copies if path.exists()]:
        raise InputError(f"{taken[0]} exists already, so nothing was written")
    for path, file in copies.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(file.read_bytes())
        print(path)
    return 0


def _copies(source: Traversable, folder: Path) -> Iterator[tuple[Path, Traversable]]:
    for entry in sorted(source.iterdir(), key=lambda entry: entry.name):
        if entry.is_file():
            yield folder / entry.name, entry
        elif entry.name != "__pycache__":
            yield from _copies(entry, folder / entry.name)
