"""Benchmarks and adapters, found by name through entry points and imported when asked for."""

from functools import cache
from importlib.metadata import EntryPoints, entry_points
from importlib.util import find_spec
from typing import Any

from engine.errors import InputError, unknown

_PREFIX = "async_eval_engine."


@cache
def _installed() -> EntryPoints:
    # One scan of site-packages serves every group.
    everything: Any = entry_points()
    groups = (group for group in everything.groups if group.startswith(_PREFIX))
    return EntryPoints(point for group in groups for point in everything.select(group=group))


@cache
def names(group: str) -> frozenset[str]:
    return frozenset(_installed().select(group=_PREFIX + group).names)


@cache
def load(group: str, name: str) -> Any:
    """Import one plug-in. This can take seconds, so call it off the event loop."""
    if name not in names(group):
        raise unknown(group.removesuffix("s").replace("_", " "), name, names(group))
    point = _installed().select(group=_PREFIX + group)[name]
    try:
        return point.load()
    except (ImportError, AttributeError) as error:
        raise InputError(f"the plug-in {name} = {point.value} cannot be loaded: {error}") from error


def name_of(group: str, plugin: type) -> str:
    """The name under which a class is registered, or its own name if it is not."""
    path = f"{plugin.__module__}:{plugin.__qualname__}"
    points = _installed().select(group=_PREFIX + group, value=path)
    return min(points.names, default=plugin.__name__)


def require_extra(extra: str, *modules: str, otherwise: str = "") -> None:
    """Refuse in one line, with the command to install it, if an extra's module is missing."""
    for module in modules:
        if find_spec(module) is None:
            raise InputError(
                f'{module} is not installed: run pip install ".[{extra}]" in a clone of the engine'
                + (otherwise and f", or {otherwise}")
            )
