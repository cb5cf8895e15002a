"""What EvalPlus knows of some tasks, and its files do not say."""

import math
from collections.abc import Callable
from typing import Any

Rule = Callable[[Any, Any, list[Any]], bool]
"""From a result, the expected one and the arguments, whether that other result is right too."""

_ANY_DEPTH = range(100)
_TUPLES = {
    # The depths at which a list stands for a tuple, where 0 is the argument itself.
    (0,): (
        *(2, 116, 132, 143, 222, 261, 273, 394, 399, 421, 424, 429, 470, 560, 579, 596, 616, 630),
        *(726, 740, 744, 809),
    ),
    (1,): (
        *(63, 64, 70, 75, 94, 120, 237, 272, 299, 400, 409, 413, 417, 438, 444, 473, 614, 753, 780),
    ),
    (0, 1): (259, 278, 401, 445),
    _ANY_DEPTH: (580, 615, 791),
}
_ONE_TUPLE = {**dict.fromkeys((250, 307, 405, 446, 617, 720, 763, 808), 0), 106: 1, 750: 1}
"""The place of the one argument that is a tuple."""
_OTHERS: dict[int, Callable[..., list[Any]]] = {
    115: lambda groups: [[set(g) if g and isinstance(g, list) else {} for g in groups]],
    124: lambda real, other: [float(real), complex(other)],
    252: lambda number: [complex(number)],
    722: lambda table, *rest: [{key: tuple(row) for key, row in table.items()}, *rest],
}


def restored(name: str, inputs: list[list[Any]]) -> list[list[Any]]:
    """The arguments with the tuples, sets and complex numbers that JSON has lost."""
    number = int(name[5:]) if name.startswith("Mbpp/") and name[5:].isdigit() else 0
    if number in _OTHERS:
        return [_OTHERS[number](*arguments) for arguments in inputs]
    if (at := _ONE_TUPLE.get(number)) is not None:
        return [[*each[:at], tuple(each[at]), *each[at + 1 :]] for each in inputs]
    for depths, numbers in _TUPLES.items():
        if number in numbers:
            return [[_with_tuples(value, depths) for value in each] for each in inputs]
    return inputs


def _with_tuples(value: Any, depths: Any, depth: int = 0) -> Any:
    if not isinstance(value, list):
        return value
    items = [_with_tuples(each, depths, depth + 1) for each in value]
    return tuple(items) if depth in depths else items


def _is_root(actual: Any, expected: Any, arguments: list[Any]) -> bool:
    return bool(abs(sum(c * math.pow(actual, n) for n, c in enumerate(arguments[0]))) <= 1e-4)


def _has_same_members(actual: Any, expected: Any, arguments: list[Any]) -> bool:
    return set(actual) == set(expected)


def matches_alike(actual: Any, expected: Any, arguments: list[Any]) -> bool:
    """The task's own solution returns what `re.search` does."""
    return (actual if isinstance(actual, bool) else actual is not None) == (expected is not None)


def _takes_height_as_upright(actual: Any, expected: Any, arguments: list[Any]) -> bool:
    edge, height = arguments
    return bool(actual == round(edge**2 + 2 * edge * math.sqrt((edge / 2) ** 2 + height**2)))


def _pads_digits(actual: Any, expected: Any, arguments: list[Any]) -> bool:
    width = max(len(str(number)) for number in arguments)
    digits = (map(int, str(number).zfill(width)) for number in arguments)
    return bool(actual == sum(abs(one - other) for one, other in zip(*digits, strict=True)))


RULES: dict[str, Rule] = {
    "HumanEval/32": _is_root,
    "Mbpp/558": _pads_digits,
    "Mbpp/581": _takes_height_as_upright,
    **{f"Mbpp/{n}": _has_same_members for n in (2, 7, 111, 140, 232, 249, 579, 769)},
    **{f"Mbpp/{n}": matches_alike for n in (737, 787, 794)},
}
