"""A verdict that is a JSON object, held to a schema."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from jsonschema import SchemaError
from jsonschema.validators import validator_for
from referencing import Registry

from checkers.judge.verdicts import Choices, Kind, Scale, spelt
from checkers.panel import plurality
from engine.data import read_text
from engine.errors import InputError, unknown

_MOST_STARTS_TRIED = 200


class Structured:
    """One field of the object is voted on and scored, as the kind that its own schema implies."""

    def __init__(self, written: str | Mapping[str, Any], field: str | None) -> None:
        self.schema = _load(written)
        validator = validator_for(self.schema)
        try:
            validator.check_schema(self.schema)
        except SchemaError as error:
            raise InputError(f"`schema` is not a JSON schema: {error.message}") from None
        # An empty registry, so that a `$ref` can never make a request.
        self._validator = validator(self.schema, registry=Registry())
        properties = self.schema.get("properties", {})
        if field and field not in properties:
            raise unknown("field of the schema", field, properties)
        self._field = field or _obvious_field(properties)
        self.inner = _kind_of(properties[self._field]) if self._field else _Anything()
        self.instruction = (
            f"Reply with one JSON object that fits this schema:\n{json.dumps(self.schema)}"
        )

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Structured, (self.schema, self._field)

    def parse(self, answer: str) -> dict[str, Any] | None:
        """The last object in the reply, if it fits. It may stand among prose or in a fence."""
        found, start = None, answer.find("{")
        for _ in range(_MOST_STARTS_TRIED):
            if start < 0:
                return found if self._validator.is_valid(found) else None
            try:
                found, end = json.JSONDecoder().raw_decode(answer, start)
            except (ValueError, RecursionError):
                end = start + 1
            start = answer.find("{", end)
        return None

    def verdict_in(self, parsed: Mapping[str, Any] | None) -> Any:
        value = parsed.get(self._field) if parsed and self._field else parsed
        return None if value is None else self.inner.value_of(value)


class _Anything:
    """A value with no order to it: votes must be equal, and any readable one earns full credit."""

    instruction = ""

    def read(self, answer: str) -> str:
        return self.value_of(answer)

    def value_of(self, written: object) -> str:
        is_nested = isinstance(written, dict | list)
        return json.dumps(written, sort_keys=True) if is_nested else spelt(written)

    def combine(self, verdicts: Sequence[str]) -> str | None:
        return plurality(verdicts)

    def score(self, verdict: str) -> float:
        return 1.0

    def category(self, verdict: str) -> str:
        return verdict


def _kind_of(schema: Any) -> Kind:
    if not isinstance(schema, Mapping):
        return _Anything()
    if schema.get("type") == "boolean":
        return Choices(["true", "false"])
    if len(schema.get("enum", ())) > 1:
        return Choices([str(name) for name in schema["enum"]])
    if "minimum" in schema and "maximum" in schema:
        return Scale(schema["minimum"], schema["maximum"])
    return _Anything()


def _obvious_field(properties: Mapping[str, Any]) -> str | None:
    if "verdict" in properties:
        return "verdict"
    scorable = [
        name for name in properties if not isinstance(_kind_of(properties[name]), _Anything)
    ]
    if len(scorable) > 1:
        raise InputError(f"say which field is the verdict, with --field: {', '.join(scorable)}")
    return scorable[0] if scorable else None


def _load(written: str | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(written, Mapping):
        return dict(written)
    is_inline = str(written).lstrip().startswith("{")
    try:
        schema = json.loads(written if is_inline else read_text(written))
    except json.JSONDecodeError as error:
        name = "`schema`" if is_inline else written
        raise InputError(f"{name}:{error.lineno}: not valid JSON: {error.msg}") from None
    if not isinstance(schema, dict):
        raise InputError("`schema` must be a JSON object")
    return schema
