"""Reading a judge's reply: what it means, and what the reference takes it to mean."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

_PADDING = r"[\s*_()\u200b-\u200d\u2060\ufeff]{0,12}"
_LEAD = rf"{_PADDING}(?:(?i:response|assistant|answer){_PADDING})?"
# Outside brackets, a small letter is a verdict only if it ends its line: it may be the article.
_LETTER = rf"\[{{0,2}}([A-Z](?!\w)|[a-z](?={_PADDING}[.\]]*\r?$))"

_BRACKETS = rf"\[\[{_LEAD}([A-Za-z]){_PADDING}\]\]"
_PROMETHEUS = rf"\[(?i:result)\]{_PADDING}:?{_LEAD}{_LETTER}"
_ATLA = rf"(?:Result|RESULT){_PADDING}:{_LEAD}{_LETTER}"
_OFFSETBIAS = r"(?i:output)[\s*_]{0,4}\([\s*_]{0,4}([A-Za-z])[\s*_]{0,4}\)"


class Reader(NamedTuple):
    markers: Callable[[str, str], list[str]]
    """Each verdict marker that names one of the given letters. The last one stands."""
    reference: Callable[[str, str], str | None]


def _markers(pattern: str) -> Callable[[str, str], list[str]]:
    # Compiled on first use, as a run needs only one of them and start-up counts.
    find = partial(re.findall, f"(?am){pattern}")
    return lambda answer, letters: [
        letter for found in find(answer) if (letter := found.upper()) in letters
    ]


def _earliest_letter(label: Callable[[str], str], reply: str, letters: str) -> str | None:
    """The reference takes the earliest letter of the alphabet, wherever it stands."""
    for letter in letters:
        if label(letter) in reply:
            return letter
    return None


def _last_character(reply: str, letters: str) -> str | None:
    return reply[-1] if "[RESULT]" in reply and reply[-1] in letters else None


def _first_result(reply: str, letters: str) -> str | None:
    found = re.search(r"\*\*Result:\*\*\s*(\w+)", reply)
    return found[1] if found and found[1] in tuple(letters) else None


_FIELD = "更好的回答"
_NUMBERED = {"1": "A", "１": "A", "2": "B", "２": "B"}
_DIGIT = f"([{''.join(_NUMBERED)}])"
# What the reference guesses from, in its order. The last two are just the word "answer".
_LIKE_THE_FIELD = (
    f"{_FIELD}|更好回答|更好得回答|更好地回答|better_answer|better answer|更好答案|更好得答案|"
    "更好的答案|更好地答案|更佳回答|更佳答案|更好答|最佳答案|更好答 案|更好 的 回答|betterAnswer|"
    "更好 的 回应|更好得回应回答|答案|回答"
)


def _field_values(reply: str) -> Iterator[str]:
    """Con-J's verdict field in fenced blocks, in the whole reply, and in each span of braces."""
    line = reply.replace("\n", " ").strip()
    for text in (*re.findall("```json(.*?)```", line), line, *re.findall("{.*?}", line)):
        with suppress(ValueError, RecursionError, TypeError, KeyError):
            yield str(json.loads(text)[_FIELD])


def _field_markers(answer: str, letters: str) -> list[str]:
    """A reason with a stray quote breaks the JSON around a field that is still plain to read."""
    loose = rf"""{_FIELD}["'”*]*\s*[:：][\s"'“*]*(?:回答\s*)?{_DIGIT}(?!\.?\d)"""
    values = [value.removeprefix("回答").strip() for value in _field_values(answer)]
    return [_NUMBERED[value] for value in values or re.findall(loose, answer) if value in _NUMBERED]


def _field_or_guess(reply: str, letters: str) -> str | None:
    if (value := next(_field_values(reply), None)) is not None:
        return _NUMBERED.get(value)
    line = reply.replace("\n", " ")
    for key in filter(line.__contains__, _LIKE_THE_FIELD.split("|")):
        as_field = re.search(rf'"{key}"\s*:(.*)', line)
        for text in (as_field[1] if as_field else "", line.partition(key)[2], line):
            if digit := re.search(_DIGIT, text):
                return _NUMBERED[digit[1]]
    return None


BRACKETS = Reader(_markers(_BRACKETS), partial(_earliest_letter, "[[{}]]".format))
READERS: Mapping[str, Reader] = {
    "prometheus": Reader(_markers(_PROMETHEUS), _last_character),
    "Con-J": Reader(_field_markers, _field_or_guess),
    "offsetbias": Reader(
        _markers(_OFFSETBIAS), partial(_earliest_letter, lambda slot: f"Output ({slot.lower()})")
    ),
    "Atla": Reader(_markers(_ATLA), _first_result),
}


def reference_rating(reply: str) -> int | None:
    """The reference reads `6/10` as 10 and `3.5` as 5, and nothing in `4.`."""
    found = re.search(r"(?<!\w)(10|[1-9])\Z", reply.rstrip()[-3:])
    return int(found[1]) if found else None
