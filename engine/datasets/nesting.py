"""A limit on how deep a row's values go, as much that reads or shows them is recursive."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from engine.errors import InputError

MOST_LEVELS = 100
TOO_DEEP = f"is nested over the limit of {MOST_LEVELS} levels"

_CONTAINERS = frozenset({dict, list, tuple})


def check_nesting(row: object, origin: str) -> None:
    """`row` is its JSON or its fields. Whatever else is wrong with it is left to its reader."""
    try:
        is_refused = is_too_deep(_parsed(row) if isinstance(row, str) else row)
    except RecursionError:
        is_refused = True
    if is_refused:
        raise InputError(f"{origin}: {TOO_DEEP}")


def _parsed(text: str) -> object:
    """Few rows have enough brackets to be worth parsing."""
    try:
        return text.count("[") + text.count("{") > MOST_LEVELS and json.loads(text)
    except ValueError:
        return None


def is_too_deep(row: object) -> bool:
    values: Collection[Any] = row.values() if isinstance(row, Mapping) else ()
    for _ in range(MOST_LEVELS):
        if _CONTAINERS.isdisjoint(map(type, values)):
            return False
        # By identity, as a caller's row may hold itself several times.
        inner = {id(value): value for value in values if type(value) in _CONTAINERS}.values()
        values = [v for each in inner for v in (each.values() if type(each) is dict else each)]
    return True
