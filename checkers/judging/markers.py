"""Finds the markers by which a judge names the best of several answers, in each judge's format."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

from checkers.judging.mentions import WINS, Mention, Reading, settle

Reader = Callable[[str, str, bool], Reading]
"""From a reply, the letters of the answers shown and whether the reply is whole, to its pick."""

_PADDING = r"[\s*_()\u200b-\u200d\u2060\ufeff]{0,12}"
_LEAD = rf"{_PADDING}(?:(?i:response|assistant|answer){_PADDING})?"
# Outside brackets, a small letter is a verdict only if it ends its line: it may be the article.
_LETTER = rf"\[{{0,2}}([A-Z](?!\w)|[a-z](?={_PADDING}[.\]]*\r?$))"
_BRACKETS = rf"\[\[{_LEAD}([A-Za-z]|(?i:tie)){_PADDING}\]\]"
_PROMETHEUS = rf"\[(?i:result)\]{_PADDING}:?{_LEAD}{_LETTER}"
_ATLA = rf"(?:Result|RESULT){_PADDING}:{_LEAD}{_LETTER}"
_OFFSETBIAS = r"(?i:output)[\s*_]{0,4}\([\s*_]{0,4}([A-Za-z])[\s*_]{0,4}\)"
_NAMED = rf"(?i:assistant|response|answer)[ *_]{{1,4}}([A-Z])\b(?={WINS})"
_LABELLED = rf"(?i:verdict|winner){_PADDING}(?::| is){_LEAD}([A-Z])(?={_PADDING}[.!]?\r?$)"
_ENCLOSED = rf"(?:(?<![\w\]\[])\[|\\boxed\{{){_LEAD}([A-Z]){_PADDING}[\]}}](?=\W*\Z)"
CON_J_FIELD = "更好的回答"
CON_J_LETTERS = {"1": "A", "１": "A", "2": "B", "２": "B"}
CON_J_DIGIT = f"([{''.join(CON_J_LETTERS)}])"


def _mentions(pattern: str, answer: str, letters: str, *, is_labelled: bool) -> list[Mention]:
    """Each match as a mention. One of no answer that was shown, such as `[[C]]`, has no value."""
    shown = {letter: letter for letter in letters}
    # Compiled on first use, as a run needs only one format and start-up counts.
    return [
        Mention(letter, *found.span(), is_labelled)
        for found in re.finditer(f"(?am){pattern}", answer)
        if (letter := shown.get(found[1].upper())) or not (is_labelled or _is_index(found[1]))
    ]


def _is_index(marked: str) -> bool:
    """Whether the brackets hold an index, as in R's `list[[i]]`, and not a verdict."""
    return len(marked) == 1 and marked.islower()


def _markers(pattern: str, *, is_labelled: bool = False) -> Reader:
    return lambda answer, letters, is_whole: settle(
        answer, _mentions(pattern, answer, letters, is_labelled=is_labelled)
    )


def _brackets(answer: str, letters: str, is_whole: bool) -> Reading:
    answer = answer.rstrip()
    if (
        answer.endswith("]]")
        and 0 <= answer.find("[[") == len(answer) - 5
        and answer[-3] in letters
        and not answer[-7:-6].isalpha()  # a word before it may be "not" or "than"
    ):
        return Reading(answer[-3])  # what nearly every reply is
    found = _mentions(_BRACKETS, answer, letters, is_labelled=False)
    if found or not is_whole or "[[" in answer:
        return settle(answer, found)
    # The judge forgot the brackets, so it is believed only if it names one winner throughout.
    for pattern in (_NAMED, _LABELLED, _ENCLOSED):
        found += _mentions(pattern, answer, letters, is_labelled=False)
    reading = settle(answer, found)
    last = max((mention.end for mention in found), default=len(answer))
    others = set(re.findall(r"\b(?i:but|however),? ([A-Z])\b", answer[last:])) - {reading.verdict}
    return Reading(None, True) if reading.conflicting or others & set(letters) else reading


def con_j_values(reply: str) -> Iterator[str]:
    """Con-J's verdict field in fenced blocks, in the whole reply, and in each span of braces."""
    line = reply.replace("\n", " ").strip()
    for text in (*re.findall("```json(.*?)```", line), line, *re.findall("{.*?}", line)):
        with suppress(ValueError, RecursionError, TypeError, KeyError):
            yield str(json.loads(text)[CON_J_FIELD])


def _con_j(answer: str, letters: str, is_whole: bool) -> Reading:
    """Read Con-J's verdict field, even if a stray quote has broken the JSON around it."""
    loose = rf"""{CON_J_FIELD}["'”*]*\s*[:：][\s"'“*]*(?:回答\s*)?{CON_J_DIGIT}(?!\.?\d)"""
    values = [value.removeprefix("回答").strip() for value in con_j_values(answer)]
    picks = [
        CON_J_LETTERS[value]
        for value in values or re.findall(loose, answer)
        if value in CON_J_LETTERS
    ]
    is_mixed = len(set(picks)) > 1
    return Reading(picks[0] if picks and not is_mixed else None, is_mixed)


BRACKETS: Reader = _brackets
READERS: Mapping[str, Reader] = {
    "prometheus": _markers(_PROMETHEUS, is_labelled=True),
    "Con-J": _con_j,
    "offsetbias": _markers(_OFFSETBIAS),
    "Atla": _markers(_ATLA, is_labelled=True),
}
