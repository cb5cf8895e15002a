"""A benchmark's typed fields, read once for flags, `engine.toml`, Python and `run.json`."""

import inspect
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from os import PathLike, fspath
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import msgspec

from engine.datasets.frames import as_rows, is_frame
from engine.errors import InputError, unknown
from engine.text import without_credentials, without_secrets

ROWS = "<rows>"
"""What stands in records for rows that were given in Python."""

S = TypeVar("S", bound=msgspec.Struct)

_BARE_FRACTION = re.compile(r"\.\d+")
_URL = re.compile(r"\s*\w+://\S+\s*")

Count = Annotated[int, msgspec.Meta(ge=1)]
Natural = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
NotNegative = Annotated[float, msgspec.Meta(ge=0)]
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]


@dataclass(frozen=True)
class Option:
    """Describes a benchmark's field: `Annotated[int, Option("What it does.")]`.

    `role` says what a change means when a run is resumed:

    - `identity`: it would be another run, so it is refused;
    - `input`: it is allowed, and an item whose data differs is evaluated again;
    - `scoring`: it is allowed, and every item is evaluated again from its saved replies;
    - `operation`: it cannot change a result.
    """

    help: str
    role: Literal["identity", "input", "scoring", "operation"] = "identity"
    flags: tuple[str, ...] = ()
    """More spellings on the command line."""
    written: Any = None
    """The type in a flag or TOML file, if Python callers may also pass objects."""
    value_name: str = ""
    """What `--help` calls its value, such as COLUMN."""
    is_code: bool = False
    """Its value names code to run. A command never takes that from a folder."""
    is_subject: bool = False
    """It names the model under test, in a benchmark whose `model` is a judge."""
    has_effects: bool = False
    """It makes the run write or send something beyond its folder. Rescoring leaves it out."""
    may_hold_secrets: bool = False
    """It is JSON, of which fields such as `api_key` are recorded without their values."""


@dataclass(frozen=True)
class Field:
    name: str
    type: Any
    default: Any
    option: Option
    takes_paths: bool

    @property
    def required(self) -> bool:
        return self.default is msgspec.NODEFAULT

    @property
    def is_fraction(self) -> bool:
        return self.type in (Fraction, Fraction | None)

    def convert(self, value: object, *, quote: bool = True) -> Any:
        """Check a value as written, and turn text into the numbers and booleans it spells."""
        if isinstance(value, str) and _BARE_FRACTION.fullmatch(value):
            with suppress(msgspec.ValidationError):
                return msgspec.convert(float(value), self.type)
        try:
            converted = msgspec.convert(value, self.type, strict=False, dec_hook=_to_path)
        except msgspec.ValidationError as error:
            shown = f"cannot be {value!r}" if quote else "is wrong"
            reason = _as_fraction(value) if self.is_fraction and quote else error
            raise InputError(f"`{self.name}` {shown}: {reason}") from None
        if isinstance(converted, float) and not math.isfinite(converted):
            raise InputError(f"`{self.name}` cannot be {value!r}: it must be finite")
        return converted


def _as_fraction(value: object) -> str:
    """Tables show scores times 100, so that is how people write them."""
    points = re.fullmatch(r"(\d\d?(?:\.\d+)?|100) ?%?", str(value))
    example = float(points[1]) if points else 80
    return f"it is a fraction from 0 to 1, so for {example:g} points write {example / 100:g}"


def _to_path(kind: type, value: Any) -> Path:
    return Path(value).expanduser()


@cache
def fields(kind: type[msgspec.Struct]) -> dict[str, Field]:
    hints = get_type_hints(kind, include_extras=True)
    parents = (base for base in kind.__bases__ if getattr(base, "__struct_fields__", ()))
    inherited = {name: each.option for base in parents for name, each in fields(base).items()}
    declared = {}
    for field in msgspec.structs.fields(kind):
        hint, option = hints[field.name], inherited.get(field.name, Option(""))
        if get_origin(hint) is Annotated and isinstance(hint.__metadata__[-1], Option):
            *constraints, option = hint.__metadata__
            hint = Annotated[hint.__origin__, *constraints] if constraints else hint.__origin__
        has_factory = field.default_factory is not msgspec.NODEFAULT
        default = field.default_factory() if has_factory else field.default
        declared[field.name] = Field(
            field.name, option.written or hint, default, option, _takes_paths(hint)
        )
    return declared


def spellings(kind: type[msgspec.Struct]) -> dict[str, str]:
    """Each key that a configuration file may use, with the field that it means."""
    return {
        spelling.lstrip("-").replace("-", "_"): field.name
        for field in fields(kind).values()
        for spelling in (field.name, *field.option.flags)
    }


def build(
    kind: type[S],
    written: Mapping[str, object],
    *,
    also: Iterable[str] = (),
    quote_values: bool = True,
) -> S:
    """Make a benchmark from options as they were written in flags or a file.

    `also` names keys that the caller has taken out, which a misspelt one may have meant.
    """
    declared, known = fields(kind), spellings(kind)
    values = {}
    for key, value in written.items():
        if (name := known.get(key.replace("-", "_"))) is None:
            raise unknown("option", key, [*declared, *also])
        values[name] = declared[name].convert(value, quote=quote_values)
    if missing := [name for name, f in declared.items() if f.required and name not in values]:
        raise InputError(f"`{missing[0]}` is required")
    return kind(**values)


def checked(benchmark: S) -> S:
    """Hold a Python caller's arguments to the same types as flags, and read frames as rows."""
    values = {
        field.name: field.convert(getattr(benchmark, field.name))
        for field in fields(type(benchmark)).values()
        if field.option.written is None
    }
    changed = {name: value for name, value in values.items() if value != getattr(benchmark, name)}
    given = msgspec.structs.asdict(benchmark)
    changed |= {name: as_rows(value) for name, value in given.items() if is_frame(value)}
    return msgspec.structs.replace(benchmark, **changed) if changed else benchmark


@cache
def refuse_collisions(kind: type[msgspec.Struct], *bases: type[msgspec.Struct]) -> None:
    """Raise `InputError` if the class gives a meaning of its own to a name that a base uses.

    It may declare an option again, for another default or help, unless that says how to run.
    """
    for base in bases:
        below = [each for each in kind.__mro__ if each not in base.__mro__]
        for name in {n for each in below for n in (*vars(each), *inspect.get_annotations(each))}:
            if _collides(kind, base, name):
                raise collision(kind, name)


def collision(kind: type, name: str) -> InputError:
    return InputError(
        f"{kind.__name__}.{name} has the name of one of the engine's own options or methods; "
        "rename it"
    )


def _collides(kind: type[msgspec.Struct], base: type[msgspec.Struct], name: str) -> bool:
    is_field = name in kind.__struct_fields__ and inspect.ismemberdescriptor(getattr(kind, name))
    if (theirs := fields(base).get(name)) is None:
        return is_field and hasattr(base, name)
    if not is_field or theirs.option.role == "operation":
        return True
    if (default := fields(kind)[name].default) in (msgspec.NODEFAULT, theirs.default):
        return False
    try:
        msgspec.convert(default, theirs.type, dec_hook=_to_path)
    except msgspec.ValidationError:
        return True
    return False


def label(value: object) -> str:
    """What stands in records for a model or data set, which may be the caller's own object."""
    name = value if isinstance(value, str) else getattr(value, "name", None)
    return name if isinstance(name, str) else f"<{type(value).__qualname__}>"


def recorded(benchmark: msgspec.Struct, *roles: str) -> dict[str, Any]:
    """The options with one of `roles` (or all), as JSON values that hold no secret and no rows."""
    return {
        field.name: _record(getattr(benchmark, field.name), field)
        for field in fields(type(benchmark)).values()
        if not roles or field.option.role in roles
    }


def _record(value: Any, field: Field) -> Any:
    option = field.option
    if option.may_hold_secrets:
        return masked(value)
    if isinstance(value, PathLike) and option.role == "operation":  # it need not exist yet
        return str(Path(value).expanduser().resolve())
    if isinstance(value, str | PathLike):
        return _record_text(fspath(value), field)
    if option.written is None or value is None or isinstance(value, int | float | Mapping):
        return msgspec.json.decode(msgspec.json.encode(value, enc_hook=str))
    if not isinstance(value, Iterable):
        return label(value)
    if isinstance(value, list | tuple) and not (value and _is_row(value[0], option)):
        return [_record(member, field) for member in value]
    return ROWS


def masked(written: Any) -> Any:
    """JSON, or its text, without the values of fields such as `api_key`."""
    if not isinstance(written, str):
        return without_secrets(msgspec.json.decode(msgspec.json.encode(written, enc_hook=str)))
    try:
        fields = msgspec.json.decode(written)
    except msgspec.DecodeError:
        return None  # it is refused before anything is recorded
    return written if (safe := without_secrets(fields)) == fields else safe


def _record_text(text: str, field: Field) -> str:
    if _URL.fullmatch(text):
        return without_credentials(text)
    # In full, so that `rescore` finds the file from any working directory.
    if field.takes_paths and field.option.role != "identity":
        with suppress(OSError, RuntimeError, ValueError):
            return str(Path(text).expanduser().resolve(strict=True))
    return text


def _is_row(value: object, option: Option) -> bool:
    return option.role == "input" and not isinstance(value, str | PathLike)


def _takes_paths(hint: Any) -> bool:
    return (get_origin(hint) or hint) in (Path, PathLike) or any(map(_takes_paths, get_args(hint)))
