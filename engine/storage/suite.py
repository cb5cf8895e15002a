"""`suite.json`: the place of a run in the suite that last made or reused it."""

from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from engine.storage.log import replace_json

SUITE = "suite.json"


class Place(Struct, frozen=True, array_like=True):
    model: str
    name: str
    """That of its column."""


class Layout(Struct, frozen=True, kw_only=True):
    """One start of a suite. All its runs' folders have the same."""

    file: str
    started_at: float
    models: list[str]
    names: list[str]
    baselines: list[Place] = []
    """The places that have no run, as the column's other models play against this one."""
    failures: list[tuple[Place, str]] = []
    """Why a run stopped, or did not begin. Whatever its folder holds is then not a result."""


class Membership(Struct, frozen=True):
    place: Place
    layout: Layout


def save_membership(folder: Path, membership: Membership) -> None:
    replace_json(folder / SUITE, membership)


def membership_of(folder: Path) -> Membership | None:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((folder / SUITE).read_bytes(), type=Membership)
    return None
