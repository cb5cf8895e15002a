"""A verdict that is a JSON object, held to a schema."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import msgspec

from checkers.judging.mentions import Mention, Place, Reading, settle
from checkers.judging.objects import Found, objects_in
from checkers.judging.panel import plurality
from checkers.judging.schemas import Schema
from checkers.judging.verdicts import Choices, Kind, Scale, spelt
from engine.errors import InputError, unknown
from engine.files import read_text

_TYPES = {"integer": int, "number": int | float, "boolean": bool}
_DEEPEST_REFERENCE = 16


class Structured:
    """One field of the object is voted on and scored, as the kind that its own schema implies."""

    def __init__(self, written: str | Mapping[str, Any], field: str | None) -> None:
        self.schema = _load(written)
        self._checked = Schema(self.schema)
        root = _plainest(self.schema, self.schema)
        if "object" not in root.get("type", "object"):
            raise InputError('`schema` must describe an object; put its value under "properties"')
        declared = root.get("properties", {})
        properties = {name: _plainest(part, self.schema) for name, part in declared.items()}
        if field and field not in properties:
            raise unknown("field of the schema", field, properties)
        self._field = field or _obvious_field(properties)
        self.inner = _kind_of(properties[self._field]) if self._field else Unordered()
        self.instruction = (
            f"Reply with one JSON object that fits this schema:\n{json.dumps(self.schema)}"
        )

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Structured, (self.schema, self._field)

    def parse(self, answer: str, *, is_whole: bool = True) -> Reading:
        """The object that the judge meant, if it fits. It may stand among prose or in a fence."""
        mentions, objects = [], {}
        for found in objects_in(answer, is_whole=is_whole):
            if self._is_repeated(answer[found.start : found.end], found):
                return Reading(None, conflicting=True)
            value = self._fitted(answer, found)
            if (verdict := self.verdict_in(value)) is not None or value:
                objects[verdict] = value
            if self._field in found.value or (value and not self._field):
                mentions.append(Mention(verdict, found.start, found.end, at_most=Place.STATED))
        verdict, conflicting = settle(answer, mentions)
        return Reading(objects.get(verdict), conflicting)

    def verdict_in(self, parsed: Mapping[str, Any] | None) -> Any:
        value = parsed.get(self._field) if parsed and self._field else parsed
        return None if value is None else self.inner.value_of(value)

    def _fitted(self, answer: str, found: Found) -> dict[str, Any] | None:
        if not self._checked.fits(value := found.value):
            value = _with_types(value, self.schema, self.schema)
            if repr(value) == repr(found.value) or not self._checked.fits(value):
                return None
        if found.is_repaired and not self._is_as_written(answer[found.start : found.end], value):
            return None
        return value

    def _is_as_written(self, text: str, repaired: Mapping[str, Any]) -> bool:
        """Whether a repair left the verdict as it was written, and did not make 7 of `7 or 8`."""
        verdict = repaired.get(self._field or "")
        if isinstance(verdict, dict | list | None) or isinstance(self.inner, Unordered):
            return True
        return self.inner.value_of(verdict) in self._as_written(text)

    def _is_repeated(self, text: str, found: Found) -> bool:
        """Whether the object gives the verdict's field twice, with different values."""
        if not self._field or text.count(self._field) < 2:
            return False
        kept = json.dumps(found.value, ensure_ascii=False)
        written = self._as_written(text)
        return len(written) > len(self._as_written(kept)) and len(set(written)) > 1

    def _as_written(self, text: str) -> list[Any]:
        name, quote = re.escape(self._field or ""), "[\"'“”]?"
        value = r"""("[^"\n]*"|'[^'\n]*'|“[^”\n]*”|(?:[^,}\n"'/#]|,(?=\d)|/(?=\d))+)"""
        found = re.findall(rf"(?<!\w){name}{quote}\s*:\s*{value}", text)
        verdicts = (self.inner.value_of(each.strip().strip("\"'“”")) for each in found)
        return [verdict for verdict in verdicts if verdict is not None]


class Unordered(Kind):
    """A value with no order to it: votes must be equal, and all it earns is for being valid."""

    instruction = ""

    def reading(self, answer: str, *, is_whole: bool = True) -> Reading:
        return Reading(self.value_of(answer))

    def value_of(self, written: object) -> str:
        is_nested = isinstance(written, dict | list)
        return json.dumps(written, sort_keys=True) if is_nested else spelt(written)

    def combine(self, verdicts: Sequence[str]) -> str | None:
        return plurality(verdicts)

    def score(self, verdict: str) -> float:
        return 1.0

    def category(self, verdict: str) -> str:
        return verdict


def _plainest(part: Any, root: Mapping[str, Any]) -> Mapping[str, Any]:
    """See through the references and the "or null" that generators such as Pydantic write."""
    for _ in range(_DEEPEST_REFERENCE):
        if not isinstance(part, Mapping):
            break
        either = part.get("anyOf") or part.get("oneOf") or part.get("allOf") or ()
        if len(real := [each for each in either if each != {"type": "null"}]) == 1:
            part = real[0]
        elif str(part.get("$ref")).startswith("#/"):
            steps, part = unquote(part["$ref"]).split("/")[1:], root
            for step in steps:
                name = step.replace("~1", "/").replace("~0", "~")
                part = part.get(name) if isinstance(part, Mapping) else None
        else:
            return part
    return {}


def _with_types(value: Any, part: Any, root: Mapping[str, Any]) -> Any:
    """The value with `"8"` as 8 and `"Yes"` as `yes`, where that is what the schema asks for."""
    part = _plainest(part, root)
    if isinstance(value, dict):
        declared = part.get("properties", {})
        return {name: _with_types(each, declared.get(name), root) for name, each in value.items()}
    if isinstance(value, list):
        return [_with_types(each, part.get("items"), root) for each in value]
    if value in (options := part.get("enum", ())) or value is None:
        return value
    if len(same := [option for option in options if spelt(option) == spelt(value)]) == 1:
        return same[0]
    kinds = kind if isinstance(kind := part.get("type"), list) else [kind]
    if isinstance(value, str) and "string" not in kinds:
        for name in filter(_TYPES.__contains__, kinds):
            with suppress(msgspec.ValidationError):
                return msgspec.convert(value.strip(), _TYPES[name], strict=False)
    return value


def _kind_of(schema: Mapping[str, Any]) -> Kind:
    if schema.get("type") in ("boolean", ["boolean", "null"]):
        return Choices(["true", "false"])
    names = [name for name in schema.get("enum", ()) if name is not None]
    if len(names) > 1 and all(type(name) in (int, float) for name in names):
        return Scale(min(names), max(names))
    if len(names) > 1:
        return Choices(list(map(str, names)))
    low = schema.get("minimum", schema.get("exclusiveMinimum"))
    high = schema.get("maximum", schema.get("exclusiveMaximum"))
    return Unordered() if low is None or high is None else Scale(low, high)


def _obvious_field(properties: Mapping[str, Any]) -> str | None:
    if "verdict" in properties:
        return "verdict"
    scorable = [
        name for name in properties if not isinstance(_kind_of(properties[name]), Unordered)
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
    except RecursionError:
        raise InputError("`schema` is nested too deeply") from None
    if not isinstance(schema, dict):
        raise InputError("`schema` must be a JSON object")
    return schema
