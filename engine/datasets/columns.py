"""`--columns`: reads the user's columns under the names that a benchmark knows."""

from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from typing import Any, TypeAlias

from engine.errors import InputError, unknown

Columns: TypeAlias = Mapping[str, str] | Sequence[str]

_ABSENT = object()
_NAMES_FOR_ID = ("id", "key", "instance_id")


class Renaming:
    """Applies to every file that one pass over the items reads, wherever a row has the column."""

    def __init__(self, written: Columns) -> None:
        self._theirs = _parsed(written)
        self._unmatched = set(filter(None, self._theirs.values()))
        self._known: set[str] | None = set()
        self._seen: dict[str, None] = {}

    @property
    def sources(self) -> Collection[str]:
        return self._theirs.values()

    def for_reader(self, known: Collection[str]) -> dict[str, str]:
        """Map our names to the user's, for a reader that knows `known`, or any name if empty."""
        self._known = {*self._known, *known} if known and self._known is not None else None
        id_name = next((name for name in _NAMES_FOR_ID if name in known), "id")
        return {id_name if ours == "id" else ours: theirs for ours, theirs in self._theirs.items()}

    def apply(self, fields: Mapping[str, Any], names: Mapping[str, str], *, keep: bool) -> Any:
        """The row with our names. With `keep`, it has the user's names too."""
        values = {ours: _value_at(fields, theirs) for ours, theirs in names.items() if theirs}
        found = {ours: value for ours, value in values.items() if value is not _ABSENT}
        if self._unmatched:
            self._unmatched -= {names[ours] for ours in found}
            self._seen |= dict.fromkeys(islice(fields, 40)) if len(self._seen) < 200 else {}
        gone = {ours for ours, theirs in names.items() if not theirs}
        if not keep:
            gone.update(names[ours] for ours in found)
        return {name: value for name, value in fields.items() if name not in gone} | found

    def apply_within(self, fields: Mapping[str, Any]) -> Any:
        return self.apply(fields, self._theirs, keep=True)

    def check(self) -> None:
        """Refuse a name that did nothing: a mistyped `id` or `subset` would go unnoticed."""
        for theirs in sorted(self._unmatched):
            raise InputError(f"`columns`: {unknown('column', theirs, map(str, self._seen))}")
        for ours, theirs in self._theirs.items():
            if theirs and self._known and ours not in {*self._known, "id"}:
                raise InputError(f"`columns` is OURS=THEIRS: {unknown('name', ours, self._known)}")


def folded(name: str) -> str:
    """Normalise a header, so that different spellings of one name are equal."""
    return name.casefold().replace(" ", "_").replace("-", "_")


def _parsed(written: Columns) -> dict[str, str]:
    if isinstance(written, Mapping):
        written = [f"{ours}={theirs}" for ours, theirs in written.items()]
    names: dict[str, str] = {}
    for entry in [written] if isinstance(written, str) else map(str, written):
        for pair in entry.split(",") if entry.count("=") > 1 else [entry]:
            ours, equals, theirs = map(str.strip, pair.partition("="))
            if not (ours and equals):
                raise InputError(f"`columns` is written OURS=THEIRS, such as id=uid, not {pair!r}")
            if names.setdefault(ours, theirs) != theirs:
                raise InputError(f"`columns` gives `{ours}` twice")
    return names


def _value_at(fields: Mapping[str, Any], path: str) -> Any:
    """A column, or a value inside one, such as `doc.question` or `answers.0`."""
    if path in fields:
        return fields[path]
    value: Any = fields
    for step in path.split("."):
        if isinstance(value, Mapping) and step in value:
            value = value[step]
        elif isinstance(value, list | tuple) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            return _ABSENT
    return value
