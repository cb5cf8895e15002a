"""Reads the gold answer of a row of GSM8K, MATH, AIME or a trainer's data."""

import re
from decimal import Decimal
from typing import Any

from checkers.conversations.messages import is_given
from checkers.grading.rows import GROUND_TRUTHS, Fields, Skip, first_in, values_in
from checkers.maths.answers import marked_answer
from engine.datasets.rows import Row, as_whole

_ANSWERS = ("answer", "Answer", "final_answer", "expected_answer", *GROUND_TRUTHS)
_SOLUTIONS = ("solution", "Solution")
COLUMNS = (*_ANSWERS, *_SOLUTIONS, "label")

_NO_VALUE = re.compile(r"nan|null|n/a|#[A-Z/0]+[!?]?", re.IGNORECASE)
_A_WORD = re.compile(r"(?<!\S)[^\W\d_]{2,}[.,]?(?!\S)")
_WORDS_IN_PROSE = 5
"""Math-Verify would parse a sentence as a product of letters, which no answer equals."""
_DECIMAL_COMMA = re.compile(r"-?[\d. ]+,(?!\d{3}$)\d+")


def gold_in(row: Row[Any], fields: Fields) -> str:
    value = first_in(row, fields, COLUMNS)
    if not has_gold(fields):
        raise Skip("`answer` is blank")
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, list | dict):
        raise row.error('`answer` must be one text or number; write several roots as "1, 2"')
    if isinstance(value, float):
        return as_whole(f"{Decimal(repr(value)):f}")
    text = str(value).strip()
    if row.all_text and _NO_VALUE.fullmatch(text):
        raise Skip("`answer` is blank")
    if row.all_text and _DECIMAL_COMMA.fullmatch(text):
        raise row.error(
            f"`answer` {text} may be a decimal or a list; write a point, or a space after the comma"
        )
    if marked := marked_answer(text):
        return marked
    if value in values_in(fields, _SOLUTIONS) and len(_A_WORD.findall(text)) >= _WORDS_IN_PROSE:
        raise Skip("its `solution` has no boxed or stated answer")
    return text


def has_gold(fields: Fields) -> bool:
    """Beside a blank `answer`, a `solution` may be another task's, unless it marks an answer."""
    if not (answers := values_in(fields, _ANSWERS)):
        return any(map(is_given, values_in(fields, COLUMNS)))
    solutions = (marked_answer(str(each)) for each in values_in(fields, _SOLUTIONS))
    return any(map(is_given, answers)) or any(solutions)
