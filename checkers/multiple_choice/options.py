"""Reads a row's options and its right one, in the layouts of MMLU, MMLU-Pro, ARC and GPQA."""

import ast
import random
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from string import ascii_uppercase
from typing import Any

import msgspec
from msgspec import Struct

from checkers.conversations.messages import is_given
from checkers.grading.rows import GROUND_TRUTHS, Fields, first_in
from engine.datasets.rows import Row, as_whole, fields_present
from engine.digests import digest

LISTS = ("options", "choices")
CORRECT = "Correct Answer"
INCORRECT = tuple(f"Incorrect Answer {number}" for number in (1, 2, 3))
LETTERED = tuple(ascii_uppercase[:10])
GOLDS = ("answer_index", "answer", "Answer", "answerKey", "answer_text", *GROUND_TRUTHS, "label")

_LABELLED = re.compile(r"\(?([A-Z])[.):]\s+(.*)", re.DOTALL)
_LETTER = re.compile(r"\(?([A-Za-z])[.)]?")


class Key(Struct, frozen=True, omit_defaults=True):
    """The options in the order in which they are shown, and the letter of the right one."""

    options: Sequence[str]
    letter: str
    is_numbered: bool = False
    """The row labels them 1, 2, 3 and so on, which a response may then do too."""

    @property
    def letters(self) -> str:
        return ascii_uppercase[: len(self.options)]

    @property
    def listed(self) -> str:
        return "\n".join(map("{}. {}".format, self.letters, self.options))


def key_in(row: Row[Any], fields: Fields) -> Key:
    labels, options = _options_in(row, fields)
    if not 1 <= len(options) <= len(ascii_uppercase) or len(labels) != len(options):
        raise row.error(f"a question has 1 to 26 options with a label each, not {len(options)}")
    place = _place_of(row, fields, labels, options)
    texts = [str(option).strip() for option in options]
    return Key(texts, ascii_uppercase[place], labels[0] == "1")


def needs_shuffling(fields: Fields) -> bool:
    """GPQA has its right option in a column of its own."""
    return is_given(fields.get(CORRECT)) and not any(is_given(fields.get(n)) for n in LISTS)


def shuffled_key(row: Row[Any], fields: Fields, seed: int) -> Key:
    right, *wrong = texts = _right_first(row, fields)
    random.Random(digest((seed, right, wrong), row.origin)).shuffle(texts)
    return Key(texts, ascii_uppercase[texts.index(right)])


def key_as_shown(row: Row[Any], fields: Fields, prompt: str) -> Key | None:
    """For such a row, the order in which its prompt lists the options, if it does."""
    shown = {}
    for text in (texts := _right_first(row, fields)):
        if found := re.findall(rf"(?<!\w)([A-Z])[.):] +{re.escape(text)} *$", prompt, re.MULTILINE):
            shown[found[-1]] = text
    if "".join(sorted(shown)) != ascii_uppercase[: len(texts)]:
        return None
    options = [shown[letter] for letter in sorted(shown)]
    return Key(options, ascii_uppercase[options.index(texts[0])])


def _right_first(row: Row[Any], fields: Fields) -> list[str]:
    texts = [str(fields[n]).strip() for n in (CORRECT, *INCORRECT) if is_given(fields.get(n))]
    if len(texts) < 2:
        raise row.error(f"missing the field `{INCORRECT[0]}`{fields_present(fields)}")
    return texts


def _options_in(row: Row[Any], fields: Fields) -> tuple[list[str], list[Any]]:
    """The row's own labels, and its options."""
    if "A" in fields and not any(is_given(fields.get(name)) for name in LISTS):
        value: Any = {name: fields[name] for name in LETTERED if name in fields}
        while value and not is_given(value[last := max(value)]):
            del value[last]
    else:
        value = _decoded(first_in(row, fields, LISTS))
    match value:
        case {"text": list(texts), "label": list(labels)}:
            return list(map(str, labels)), texts
        case Mapping():
            labels = sorted(name for name in value if value[name] is not None)
            return [str(name).upper() for name in labels], [value[name] for name in labels]
        case [{"text": _, "label": _}, *_]:
            return [str(each["label"]) for each in value], [each["text"] for each in value]
        case list() if all(isinstance(each, str | int | float) for each in value):
            return list(ascii_uppercase[: len(value)]), _without_letters(value)
    raise row.error('`options` must be a list of texts; a table has ["…", "…"], or columns A, B, …')


def _decoded(value: Any) -> Any:
    """A table holds a list as JSON, or as Python writes it."""
    for decode in (msgspec.json.decode, ast.literal_eval) if isinstance(value, str) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # NumPy writes no commas, and Python would join its texts into one.
            return decoded if len(decoded := decode(value)) > 1 else value
    return value


def _without_letters(options: list[Any]) -> list[Any]:
    found = [labelled for each in options if (labelled := _LABELLED.fullmatch(str(each)))]
    is_lettered = "".join(each[1] for each in found) == ascii_uppercase[: len(options)]
    return [each[2] for each in found] if is_lettered else options


def _place_of(row: Row[Any], fields: Fields, labels: list[str], options: list[Any]) -> int:
    """The gold is a label, an index from 0 or an option's text, in that order."""
    gold, texts = first_in(row, fields, GOLDS), [str(option).strip() for option in options]
    written = str(gold).strip()
    by_text = texts.index(written) if written in texts else None
    by_index = _index(written, len(options))
    if is_given(fields.get("answer_index")):
        place = by_index
    elif gold is fields.get("answer_text"):
        place = by_text
    elif (by_label := _label(written, labels, is_text=by_text is not None)) is not None:
        place = by_label
    elif not row.all_text and isinstance(gold, str):
        place = by_index if by_text is None else by_text
    elif not row.all_text and isinstance(options[0], str):
        place = by_index
    elif len(places := {by_text, by_index} - {None}) > 1:
        raise row.error(
            f"`answer` {written} is both an option and another's index; say which with "
            "--columns answer_index=answer or --columns answer_text=answer"
        )
    else:
        place = places.pop() if places else None
    if place is None:
        raise row.error(
            f"`answer` {written[:80]!r} names none of the {len(texts)} options, "
            "by its letter, its index from 0 or its text"
        )
    return place


def _label(written: str, labels: list[str], *, is_text: bool) -> int | None:
    if written in labels:
        return labels.index(written)
    found = None if is_text else _LETTER.fullmatch(written)
    place = ascii_uppercase.index(found[1].upper()) if found else len(labels)
    return place if place < len(labels) else None


def _index(written: str, count: int) -> int | None:
    whole = as_whole(written)
    return int(whole) if whole in map(str, range(count)) else None
