"""When a result is as good as the expected one."""

from typing import Any

TOLERANCE, RELATIVE_TOLERANCE = 1e-6, 1e-7


def is_close(actual: Any, expected: Any, tolerance: float = TOLERANCE) -> bool:
    """Equal, but for the last digits of the floats that are expected."""
    if actual == expected:
        return True
    if isinstance(expected, float | complex) and type(actual) in (int, float, complex):
        allowed = tolerance + RELATIVE_TOLERANCE * abs(expected)
        return bool(abs(actual - expected) <= allowed < float("inf"))
    if isinstance(expected, dict) and isinstance(actual, dict):
        is_alike = actual.keys() == expected.keys()
        return is_alike and all(is_close(actual[key], expected[key], tolerance) for key in expected)
    if isinstance(expected, list | tuple) and type(actual) is type(expected):
        pairs = zip(actual, expected, strict=True)
        return len(actual) == len(expected) and all(is_close(*pair, tolerance) for pair in pairs)
    return False


def as_json(value: Any) -> Any:
    """Expected values that were written in JSON have no tuples, and only text for keys."""
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if isinstance(value, dict):
        return {str(key) if type(key) is int else key: as_json(each) for key, each in value.items()}
    return value
