"""Remove the containers that killed runs have left.

Only containers that the engine made on this machine, and whose process is dead, are removed.

Example: engine clean
"""

import argparse


def configure(parser: argparse.ArgumentParser, words: list[str]) -> None:
    """It has no options."""


def main(arguments: argparse.Namespace) -> int:
    import anyio

    from adapters.docker.sandbox import clean

    print(f"Removed {anyio.run(clean)} container(s).")
    return 0
