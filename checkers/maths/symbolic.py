"""Compares two answers with Math-Verify. Call it only in a process that can be killed."""

import logging
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

import sympy
import sympy.physics.units  # or `simplify` would import it, within an answer's time limit
from math_verify import LatexExtractionConfig, parse, verify
from sympy.parsing import sympy_parser

from checkers.maths.plain import SURELY_APART, Comparison, value_of

_IN_A_BOX = [LatexExtractionConfig(boxed_match_priority=0)]
_AROUND = re.compile(
    r"(?<!\\)\\[][()]|(?<!\\right)\.(?=[\s$]*\Z)"
    r"|\A\\text(?:bf)?\{\([A-E]\)[\\ ]*\}(?=.)"  # the letter that contests put before an answer
    r"|(?<=\d) (?:[cmk]m|ft|in)\^[23]\Z"
)
_SCIENTIFIC = re.compile(r"\A(-?[\d.]+)e([-+]?)0*(\d+)\Z")
_MIXED_NUMBER = re.compile(r"\A(-?\d+) (\d+)/(\d+)\Z")
_AS_LATEX = str.maketrans(
    {
        "−": "-",
        "×": r"\times ",
        "·": r"\cdot ",
        "÷": r"\div ",
        "±": r"\pm ",
        "²": "^2",
        "≤": r"\leq ",
        "≥": r"\geq ",
        "≠": r"\neq ",
        "∞": r"\infty ",
        "∪": r"\cup ",
        "³": "^3",
        "π": r"\pi ",
        "√": r"\sqrt ",
        "°": r"^\circ ",
        "\N{NO-BREAK SPACE}": " ",
        **{chr(code + 0xFEE0): chr(code) for code in range(0x21, 0x7F)},  # the full-width forms
        **dict.fromkeys("€£¥₹", ""),
    }
)
_SPACED_NUMBER = re.compile(r"-?\d{1,3}(?:(?:\s|\\,)\d{3})+(?:\.\d+)?")
_ROOT = re.compile(r"(?:√|(?<!\\)\bsqrt) ?(?:\(([^()]*)\)|(\d+))")
_LAYOUT = re.compile(
    r"(?<!\\)\$|\\left|\\right|(?<=\\)d(?=frac)"
    r"|(?<![\w,]) +| +(?![\w\\])|(?<=,) +(?!\d{3})"
)
_HARMLESS = re.compile(r"[-+]?[\d./]+(?:[eE][-+]?\d+)?|[A-Za-z]\w*")
_PLACES = 6

# It would warn that its own alarms are off. They do not stop a tower of powers, and we do.
logging.getLogger("math_verify").setLevel(logging.ERROR)


def is_parsed(gold: str) -> bool:
    with _without_eval():
        return _expression(gold) is not None


def compare(gold: str, answer: str) -> Comparison:
    with _without_eval():
        if (expected := _expression(gold)) is None:
            return Comparison(None, answer)
        if _LAYOUT.sub("", gold) == _LAYOUT.sub("", answer):
            return Comparison(True, gold)
        given = _expression(answer)
        is_equal = not _are_apart(expected, given) and verify(
            _parsed(gold), _parsed(answer), float_rounding=_places(expected), timeout_seconds=None
        )
        return Comparison(is_equal, gold if is_equal else _value(given) or answer)


@lru_cache(maxsize=256)
def _parsed(latex: str) -> list[Any]:
    """The expression, if there is one, and the normalised text.

    The whole must parse. By default, Math-Verify would make do with any number inside it.
    """
    latex = _SCIENTIFIC.sub(r"\1 \\times 10^{\2\3}", latex)
    latex = _MIXED_NUMBER.sub(r"\1\\frac{\2}{\3}", latex)
    latex = _AROUND.sub("", _ROOT.sub(r"\\sqrt{\1\2}", latex)).translate(_AS_LATEX)
    latex = re.sub(r"\s|\\,", "", latex) if _SPACED_NUMBER.fullmatch(latex) else latex
    found: list[Any] = parse(
        rf"\boxed{{{latex}}}", _IN_A_BOX, extraction_mode="first_match", parsing_timeout=0
    )
    return found


def _expression(latex: str) -> Any:
    return next((each for each in _parsed(latex) if not isinstance(each, str)), None)


def _are_apart(gold: Any, answer: Any) -> bool:
    """Whether they differ at one point, which shows at once what `simplify` takes long to find."""
    if not all(isinstance(each, sympy.Expr) and not each.is_Symbol for each in (gold, answer)):
        return False
    if any(each.has(sympy.UnevaluatedExpr) for each in (gold, answer)):  # 9% may mean 9
        return False
    symbols = sorted(gold.free_symbols | answer.free_symbols, key=str)
    point = {symbol: sympy.Rational(13 + 4 * n, 7) for n, symbol in enumerate(symbols)}
    first, second = (_number(each, point) for each in (gold, answer))
    return abs(first - second) > SURELY_APART * max(1.0, abs(first))


def _number(expression: Any, point: dict[Any, Any] | None = None) -> float:
    """NaN unless it is a real number that takes no calculus to find."""
    with suppress(Exception):  # SymPy raises errors of every kind
        if not expression.has(sympy.Sum, sympy.Product, sympy.Integral, sympy.Limit):
            return float(expression.evalf(subs=point, strict=True))
    return math.nan


def _places(gold: Any) -> int:
    """At six places, every tiny number would equal every other."""
    size = abs(_number(gold))
    return max(_PLACES, 2 - math.floor(math.log10(size))) if 0 < size < 1 else _PLACES


def _value(expression: Any) -> str | None:
    if isinstance(expression, sympy.Eq) and expression.lhs.is_Symbol:
        expression = expression.rhs
    if math.isfinite(number := _number(expression)):
        return value_of(number)
    with suppress(Exception):
        return None if expression is None else str(expression)
    return None


@contextmanager
def _without_eval() -> Iterator[None]:
    """SymPy evaluates as Python any text that it is handed. Here it gets a numeral or a name."""

    def parse_harmless(text: str, *arguments: Any, **settings: Any) -> Any:
        if not _HARMLESS.fullmatch(text):
            raise ValueError("only a numeral or a name may be evaluated")
        return original(text, *arguments, **settings)

    original, sympy_parser.parse_expr = sympy_parser.parse_expr, parse_harmless
    try:
        yield
    finally:
        sympy_parser.parse_expr = original
