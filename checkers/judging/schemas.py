"""A JSON schema that is checked whole when it is loaded, and whose validation always ends."""

import threading
import time
from collections.abc import Iterator, Mapping
from copy import deepcopy
from graphlib import CycleError, TopologicalSorter
from typing import Any

import regex
from jsonschema import SchemaError, ValidationError, validators
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from engine.errors import InputError

Part = Mapping[str, Any]

_MOST_SECONDS = 0.25
_IN_PLACE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")


class Schema:
    def __init__(self, written: Part) -> None:
        self._clock = threading.local()
        try:
            self._stock = validators.validator_for(written)
            self._stock.check_schema(dict(written))
            root = _checked_copy(written)
        except (SchemaError, AttributeError, TypeError) as error:
            problem = getattr(error, "message", error)
            raise InputError(f"`schema` is not a JSON schema: {problem}") from None
        except RecursionError:
            raise InputError("`schema` is nested too deeply") from None
        if written.keys().isdisjoint(self._stock.VALIDATORS):
            raise InputError('`schema` has no keyword such as "properties", so anything would fit')
        limited = {
            "$ref": self._reference,
            "pattern": self._pattern,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
        }
        # An empty registry, so that a `$ref` can never make a request.
        kind = validators.extend(self._stock, limited)  # type: ignore[no-untyped-call]
        self._validator = kind(root, registry=Registry())

    def fits(self, value: object) -> bool:
        """Whether the value is valid. One that takes too long to check is not."""
        self._clock.deadline = time.thread_time() + _MOST_SECONDS
        try:
            return bool(self._validator.is_valid(value))
        except (TimeoutError, RecursionError, OverflowError):
            return False

    def _time_left(self) -> float:
        left: float = self._clock.deadline - time.thread_time()
        if left <= 0:
            raise TimeoutError
        return left

    def _matches(self, pattern: str, text: str) -> bool:
        return bool(regex.search(pattern, text, timeout=self._time_left()))

    def _reference(self, *arguments: Any) -> Any:
        self._time_left()
        return self._stock.VALIDATORS["$ref"](*arguments)

    def _pattern(self, _: Any, pattern: str, value: Any, part: Part) -> Iterator[ValidationError]:
        if isinstance(value, str) and not self._matches(pattern, value):
            yield ValidationError(f"does not match {pattern!r}")

    def _pattern_properties(
        self, validator: Any, patterns: Part, value: Any, part: Part
    ) -> Iterator[ValidationError]:
        for name in value if isinstance(value, dict) else ():
            for pattern, inner in patterns.items():
                if self._matches(pattern, name):
                    yield from validator.descend(value[name], inner)

    def _additional_properties(self, validator: Any, allowed: Any, value: Any, part: Part) -> Any:
        if isinstance(value, dict) and (patterns := part.get("patternProperties")):
            others = (n for n in value if not any(self._matches(each, n) for each in patterns))
            value = {name: value[name] for name in others}
            part = {"properties": part.get("properties", {})}
        return self._stock.VALIDATORS["additionalProperties"](validator, allowed, value, part)


def _checked_copy(written: Part) -> Part:
    """The schema without `$schema`, which would switch back to a validator that has no limits."""
    dialect = specification_with(str(written.get("$schema")), default=DRAFT202012)
    root = dialect.create_resource(deepcopy(dict(written)))
    targets: dict[int, Any] = {}
    parts: dict[int, dict[str, Any]] = {}
    pending: list[tuple[Resource[Any], Any]] = [(root, Registry().resolver_with_root(root))]
    while pending:
        resource, resolver = pending.pop()
        if not isinstance(part := resource.contents, dict) or id(part) in parts:
            continue
        parts[id(part)] = part
        pending += [(inner, resolver.in_subresource(inner)) for inner in resource.subresources()]
        if isinstance(reference := part.get("$ref", part.get("$dynamicRef")), str):
            target = _resolved(reference, resolver)
            targets[id(part)] = target.contents
            pending.append((dialect.create_resource(target.contents), target.resolver))
    _refuse_loops(parts, targets)
    if {"unevaluatedProperties", "patternProperties"} <= {k for p in parts.values() for k in p}:
        raise InputError("`schema`: with patternProperties, use additionalProperties")
    for part in parts.values():
        part.pop("$schema", None)
    return root.contents  # type: ignore[no-any-return]


def _resolved(reference: str, resolver: Any) -> Any:
    try:
        target = resolver.lookup(reference)
    except (Unresolvable, ValueError):
        raise InputError(f"`schema` refers to {reference}, which it does not have") from None
    if not isinstance(target.contents, dict | bool):
        raise InputError(f"`schema` refers to {reference}, which is not a schema")
    return target


def _refuse_loops(parts: Mapping[int, Part], targets: Mapping[int, Any]) -> None:
    """Raise `InputError` for a reference that leads back to itself, and so never ends."""
    graph = {
        key: [id(inner) for inner in (targets.get(key), *_in_place(part)) if id(inner) in parts]
        for key, part in parts.items()
    }
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        loop = (parts[key]["$ref"] for key in error.args[1] if "$ref" in parts[key])
        raise InputError(f"`schema` refers to {next(loop, 'a part')} in an endless loop") from None


def _in_place(part: Part) -> Iterator[Any]:
    for inner in map(part.get, _IN_PLACE):
        yield from inner if isinstance(inner, list) else [inner]
