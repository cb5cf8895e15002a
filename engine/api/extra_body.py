"""The user's own fields, which are added to each request."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from engine.errors import InputError

_CAP = "use --max-tokens, which the budget counts on"
_RESERVED = {
    "model": "use --model",
    "messages": "the benchmark writes them",
    "input": "the benchmark writes it",
    "stream": "use --stream",
    "n": "only the first reply would be read, and all would be billed",
    "max_tokens": _CAP,
    "max_completion_tokens": _CAP,
    "max_output_tokens": _CAP,
}
_EXAMPLE = """'{"top_k": 20}'"""

_encode = msgspec.json.Encoder().encode


def read_extra_body(written: str | Mapping[str, Any] | None) -> dict[str, Any]:
    """Check the fields, which a flag gives as JSON text."""
    if written is None:
        return {}
    try:
        # By way of JSON even if they are a mapping already, which may hold anything.
        text = written if isinstance(written, str) else json.dumps(dict(written), allow_nan=False)
        fields = msgspec.json.decode(text, type=dict[str, Any])
    except (TypeError, ValueError, msgspec.DecodeError) as error:
        raise InputError(
            f"`extra_body` must be a JSON object, such as {_EXAMPLE}: {error}"
        ) from None
    for name, reason in _RESERVED.items():
        if name in fields:
            raise InputError(f"`extra_body` cannot set `{name}`: {reason}")
    return fields


def merged(base: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    """Objects are merged at every depth. Any other value in `extra` replaces the one in `base`."""
    result = dict(base)
    for name, value in extra.items():
        are_objects = isinstance(value, Mapping) and isinstance(base.get(name), Mapping)
        result[name] = merged(base[name], value) if are_objects else value
    return result


def encode_with(body: msgspec.Struct, extra: Mapping[str, Any] | None) -> bytes:
    return _encode(merged(msgspec.to_builtins(body), extra) if extra else body)
