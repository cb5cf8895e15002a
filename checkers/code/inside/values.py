"""Plain data, which is all that passes between a program and its examiner.

It travels as a pickle whose reader imports nothing, so the bytes can make no object that has the
program's code in it. Any other object stays with the program, and is known by a number.
"""

import fractions
import pickle
import struct
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from io import BytesIO
from typing import Any

FRAME = struct.Struct("<cI")
"""A message's kind, and its size."""
PLAIN, WITH_OBJECTS, RAISED = b"p", b"o", b"r"

_STAND_IN = ascii
"""A pickle must name a function to call. The reader ignores which."""


class Fraction(fractions.Fraction):
    __slots__ = ()
    __setstate__ = None  # or a pickle could give it a denominator of 0


_BUILDERS: dict[str, Callable[..., object]] = {
    "same": lambda value: value,
    "complex": complex,
    "range": range,
    "decimal": Decimal,
    "fraction": Fraction,
    "date": date.fromisoformat,
    "time": time.fromisoformat,
    "datetime": datetime.fromisoformat,
    "timedelta": timedelta,
    "deque": deque,
    "counter": Counter,
    "ordered": OrderedDict,
    "keys": lambda keys: dict.fromkeys(keys).keys(),
    "items": lambda items: dict(items).items(),
}
_PARTS: dict[type, Callable[[Any], tuple[object, ...]]] = {
    complex: lambda value: ("complex", float(value.real), float(value.imag)),
    range: lambda value: ("range", value.start, value.stop, value.step),
    Decimal: lambda value: ("decimal", str(value)),
    fractions.Fraction: lambda value: ("fraction", value.numerator, value.denominator),
    date: lambda value: ("date", value.isoformat()),
    time: lambda value: ("time", value.isoformat()),
    datetime: lambda value: ("datetime", value.isoformat()),
    timedelta: lambda value: ("timedelta", value.days, value.seconds, value.microseconds),
    deque: lambda value: ("deque", list(value)),
    Counter: lambda value: ("counter", dict(value)),
    OrderedDict: lambda value: ("ordered", dict(value)),
    type({}.keys()): lambda value: ("keys", list(value)),
    type({}.items()): lambda value: ("items", list(value)),
    str: lambda value: ("same", "".join(value)),
}
_BASES = (int, float, bytes, list, tuple, dict, set, frozenset)


class _Writer(pickle.Pickler):
    number_of: Callable[[Any], int]

    def reducer_override(self, value: Any) -> Any:
        """It is asked about everything but the exact built-in types."""
        return NotImplemented if value is _STAND_IN else (_STAND_IN, self._parts(value))

    def _parts(self, value: Any) -> tuple[object, ...]:
        for kind in type(value).__mro__:
            if kind in _PARTS:
                return _PARTS[kind](value)
            if kind in _BASES:
                return "same", kind(value)
            if kind.__module__ == "numpy" and kind.__name__ in ("generic", "ndarray"):
                return "same", value.tolist()
        return "object", self.number_of(value), type(value).__name__


class _Reader(pickle.Unpickler):
    object_of: Callable[[int, str], object]

    def find_class(self, module: str, name: str) -> Any:
        return self._build

    def _build(self, kind: str, *parts: Any) -> object:
        return self.object_of(*parts) if kind == "object" else _BUILDERS[kind](*parts)


def dumps(value: object, number_of: Callable[[Any], int]) -> bytes:
    writer = _Writer(file := BytesIO(), 5)
    writer.number_of = number_of
    writer.dump(value)
    return file.getvalue()


def loads(data: bytes, object_of: Callable[[int, str], object]) -> Any:
    reader = _Reader(BytesIO(data))
    reader.object_of = object_of
    return reader.load()
