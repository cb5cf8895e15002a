"""Flags from typed fields."""

import argparse
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Protocol, Union, get_args, get_origin

from engine.api.options import Field

_PREFIX = "option:"
_VALUE_NAMES = {
    **dict.fromkeys(("timeout", "wait_for_server"), "SECONDS"),
    **dict.fromkeys(("against", "reuse"), "RUN"),
    "dataset": "DATA",
    "columns": "OURS=THEIRS",
    "extra_body": "JSON",
    "max_cost": "DOLLARS",
    "price": "IN,OUT",
    "reasoning_end": "TEXT",
}
_TRUTH = {"yes": "true", "no": "false"}


class Group(Protocol):
    """A parser or one of its groups, for which argparse has no public type."""

    def add_argument(self, *flags: str, **settings: Any) -> argparse.Action: ...


def add_flags(
    group: Group, fields: Iterable[Field], extra: Mapping[str, str] | None = None
) -> None:
    """`extra` maps more spellings to fields. One that is another field's own flag takes it over."""
    extra = extra or {}
    for field in fields:
        own = "--" + field.name.replace("_", "-")
        others = [*field.option.flags, *(flag for flag in extra if extra[flag] == field.name)]
        shown = others if own in extra else [own, *others]
        settings = {"dest": _PREFIX + field.name, "default": argparse.SUPPRESS, **_shape(field)}
        if shown:
            group.add_argument(*shown, help=_help(field), **settings)
        if hidden := {twin for flag in shown for twin in _twins(flag)} - set(shown):
            group.add_argument(*sorted(hidden), help=argparse.SUPPRESS, **settings)


def given(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options that were typed, as `options.build` takes them."""
    return {
        name.removeprefix(_PREFIX): value
        for name, value in vars(arguments).items()
        if name.startswith(_PREFIX)
    }


def _twins(flag: str) -> list[str]:
    """Hyphens and underscores are the same to a user."""
    name = flag.removeprefix("--")
    return [] if name == flag else [f"--{name.replace('_', '-')}", f"--{name.replace('-', '_')}"]


def _shape(field: Field) -> dict[str, Any]:
    kinds = list(_alternatives(field.type))
    if bool in kinds:
        return {"nargs": "?", "const": True, "metavar": "BOOL", "type": _truth}
    choices = [str(c) for kind in kinds if get_origin(kind) is Literal for c in get_args(kind)]
    metavar = "|".join(choices) or _value_name(field, kinds)
    if field.name == "base_url" and list[str] in kinds:
        return {"nargs": "+", "action": _OneOrSeveral, "metavar": metavar}
    if any(get_origin(kind) is list for kind in kinds):
        return {"nargs": "+", "action": "extend", "metavar": metavar}
    return {"metavar": metavar}


def _value_name(field: Field, kinds: list[Any]) -> str:
    if named := field.option.value_name or _VALUE_NAMES.get(field.name):
        return named
    if field.is_fraction:
        return "FRACTION"
    if Path in kinds:
        return "PATH"
    return "N" if int in kinds or float in kinds else field.name.rpartition("_")[2].upper()


class _OneOrSeveral(argparse.Action):
    """One value is stored as itself and not in a list, and a repeated flag replaces it."""

    def __call__(self, _: Any, found: argparse.Namespace, values: Any, flag: Any = None) -> None:
        setattr(found, self.dest, values[0] if len(values) == 1 else values)


def _truth(word: str) -> str:
    return _TRUTH.get(word.lower(), word.lower())


def _alternatives(hint: Any) -> Iterator[Any]:
    if get_origin(hint) is Annotated:
        yield from _alternatives(get_args(hint)[0])
    elif get_origin(hint) in (Union, UnionType):
        for member in get_args(hint):
            yield from _alternatives(member)
    else:
        yield hint


def _help(field: Field) -> str:
    is_worth_saying = isinstance(field.default, int | float | str) and field.default is not False
    text = field.option.help
    if is_worth_saying:
        default = "true" if field.default is True else field.default
        text = f"{text.removesuffix('.')} (default: {default})."
    return text.replace("%", "%%")
