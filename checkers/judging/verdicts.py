"""Verdicts that are a choice or a rating: how each is asked for, read, combined and scored."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Any, Protocol

from checkers.judging.mentions import Mention, Place, Reading, settle
from checkers.judging.panel import plurality
from engine.datasets.rows import as_whole
from engine.errors import InputError

# The patterns are compiled on first use, as start-up counts.
_DECORATION = " \t\r*_`\"'“”‘’«».!:()[]<>#。\u200b\u200c\u200d\u2060\ufeff"
_ENCLOSED = r"""(?ix) \[\[ ([^\[\]\n]{1,200}) \]\]
    | <(?:final_)?(?:verdict|rating|score|grade)> \s* ([^<\n]{1,200}) \s* </\w+>
    | \[result\] :? \s* ([^\n]{1,200})
    | (?:\A|[\n:]|\bso) [\s$*]{0,8} \\boxed\{ (?:\\text\{)? ([^{}\n]{1,200}) \}+ (?=\W*\Z)"""
_LABEL = r"""(?imx) (?:
    (?<![a-z]) (verdict|rating|score|grade|评分|得分|结论) (?: \ ?\( [^()\n]{1,30} \) )?
        [*_"'\ ]{0,4} [:=：]
    | \b(?:my|the|final|overall) \ (?:verdict|rating|score) \ is\b :?
    | ^[*\#\ ]{1,8} (?:final\ )? (?:verdict|rating|score) [*\ \r]* $
    | ^[*\#\ ]{0,8} (?:final\ )? (?:%s) [*\ ]* :
) [*_\s]{0,8}"""
"""A label, such as "Verdict:". Each kind has more words, which count at the start of a line."""
_MARKUP = r"""[ \t\r*_`"'“”‘’«»#\[\u200b-\u200d\u2060\ufeff]{0,12}"""
_SENTENCE_START = r"(?: ^ | (?<=[.!?]\ ) )"
_CHOICE_ENDS = rf"""(?!,\ or\b | \)\ and\b | [.,]\d | :[\s*_]*(?:no|false)\b[*_]*(?!\ \w))
    (?= [^\w\n]*$ | {_MARKUP} (?: [,.;:!()\]。，] | [-\u2013\u2014]\ | because | is\ better ) )"""
"""What tells the choice "A" from the article, and "Correct" from "Correct: no"."""
# A comma is a decimal one only before a 5, as "1,2" is more likely a list.
_NUMBER = r"([-\u2212]? \d{1,9} (?: \.\d{1,9} | ,5 )?)"
_OUT_OF = r"""(?:\ stars|\ points)? [\s*_\]()]{0,8}
    (?: / | (?:out\ )?of | on\ a\ scale\ (?:of|from) (?:\ \d\ ?(?:-|\u2013|to))? ) [\s*_]{0,8}"""
_TOP = rf"{_OUT_OF} (\d{{1,9}}) (?:\.0)?"
_RATING_ENDS = rf"""(?! [a-z\d%] | [.,]\d | {_OUT_OF}\d | \ ?(?:[-+→\u2013]|->|to|or)\ ?\d
    | \ (?!points|stars)[a-z]{{2,}}s\b | (?<=\b1)[.)]\ (?s:.{{0,2000}})\n\s*2[.)]\  )"""
"""What tells a rating from a range, a count such as "7 tests", and the start of a list."""
_RATING = rf"{_NUMBER} (?: {_TOP} )? {_RATING_ENDS}"
_MARKED_RATING = rf"(?ix) (?: [^\w\-\u2212.] | _ | an?\  ){{0,24}}? {_RATING}"
_BARE_RATINGS = (
    rf"(?ix) \A {_MARKUP} {_RATING} (?= {_MARKUP} (?: [.\n] | [-\u2013\u2014]\  | \Z ) )",
    rf"(?ix) (?: [\n。>] | (?<![\d\s])[.!] ) {_MARKUP} {_RATING} (?= (?:</\w+>|[^\w?%])* \Z )",
    rf"""(?ix) \b(?: (?:give|rate) \ (?:it|this|the) (?:\ answer|\ response)? (?:\ as)? (?:\ an?)?
        | an? (?:\ overall)? \ (?:rating|score) \ of ) \ [*_]* {_RATING}""",
    rf"(?ix) (?<![\w/.,\-\u2212\u2013]) (?<!\d\ to\ |\d\ or\ ) {_NUMBER} {_TOP} {_RATING_ENDS}",
)
"""A number that is the first or the last sentence, "I give it an 8", and "8/10"."""
_CHARACTERS_READ = 200

_Found = tuple[Any, int] | None
"""The verdict that a text opens with, and where it ends."""


class Kind(Protocol):
    """A kind of verdict. Its `instruction` tells the judge how to write one."""

    instruction: str

    def read(self, answer: str, *, is_whole: bool = True) -> Any:
        """The verdict in a reply, or `None`. One that was cut off must have a finished marker."""
        return self.reading(answer, is_whole=is_whole).verdict

    def reading(self, answer: str, *, is_whole: bool = True) -> Reading:
        """As `read`, and also whether the reply names several verdicts."""

    def value_of(self, written: object) -> Any:
        """The verdict that a label or a JSON value spells, or `None`."""

    def combine(self, verdicts: Sequence[Any]) -> Any:
        """The panel's verdict from its readable votes, or `None`."""

    def score(self, verdict: Any) -> float: ...

    def category(self, verdict: Any) -> str:
        """What must be equal for a verdict to agree with a label."""


def _as_asked(text: str, label: str) -> str:
    """X, if the last line is `label` and X. Most replies are so, and need no search."""
    last = text.rpartition("\n")[2]
    return last[len(label) :] if last.startswith(label) else ""


def _enclosed(text: str, opening: Callable[[str], _Found]) -> Iterator[Mention]:
    """Markers such as `[[X]]`. A box may hold the answer that is judged, so it is the weakest."""
    for found in re.finditer(_ENCLOSED, text):
        held = opening(next(filter(None, found.groups())))
        at_most = Place.PASSING if found[4] else Place.CLOSING
        yield Mention(held[0] if held else None, *found.span(), at_most=at_most)


def _labelled(
    text: str, opening: Callable[[str], _Found], asked: str, others: str
) -> Iterator[Mention]:
    """Labels such as `Verdict: X`. One with the word that was `asked` for counts even with no X."""
    for found in re.finditer(_LABEL % others, text):
        held = opening(text[found.end() : found.end() + _CHARACTERS_READ])
        is_asked = (found[1] or "").lower() == asked
        if held or is_asked:
            value, length = held or (None, 0)
            at_most = Place.CLOSING if is_asked else Place.FINAL
            yield Mention(value, found.start(), found.end() + length, True, at_most)


def _finished(answer: str) -> str:
    """The whole lines of a reply that was cut off."""
    return answer.rpartition("\n")[0]


def spelt(value: object) -> str:
    """The same text for `true`, `True` and `TRUE`, and for 1, 1.0 and "1"."""
    return as_whole(value).strip(_DECORATION).casefold()


class Choices(Kind):
    """One of some names. The first is the one that earns credit."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self._by_spelling = {spelt(name): name for name in names}
        if len(self._by_spelling) < max(len(names), 2) or "" in self._by_spelling:
            raise InputError(f"`choices` needs two or more different names, not {self.names}")
        written = sorted((as_whole(name).strip(_DECORATION) for name in names), key=len)
        self._choice = f"({'|'.join(map(re.escape, reversed(written)))}) {_CHOICE_ENDS}"
        self.instruction = (
            f"End your reply with the line `Verdict: X`, where X is one of: {', '.join(names)}."
        )

    def reading(self, answer: str, *, is_whole: bool = True) -> Reading:
        text = answer.strip() if is_whole else _finished(answer)
        if choice := self._by_spelling.get(_as_asked(text, "Verdict: ").casefold()):
            return Reading(choice)
        mentions = [
            *_enclosed(text, self._opening),
            *_labelled(text, self._opening, "verdict", "answer|decision|judge?ment|result"),
        ]
        is_marked = any(mention.value is not None for mention in mentions)
        return settle(text, mentions + self._bare(text) if is_whole and not is_marked else mentions)

    def value_of(self, written: object) -> str | None:
        return self._by_spelling.get(spelt(written))

    def combine(self, verdicts: Sequence[str]) -> str | None:
        return plurality(verdicts)

    def score(self, verdict: str) -> float:
        return float(verdict == self.names[0])

    def category(self, verdict: str) -> str:
        return verdict

    def _opening(self, text: str) -> _Found:
        noun = r"(?: (?:an?|response|assistant|answer|option) \  )??"
        found = re.match(rf"(?imx) {_MARKUP} \(? {noun} {self._choice}", text)
        return (self.value_of(found[1]), found.end()) if found else None

    def _bare(self, text: str) -> list[Mention]:
        """The choices that open sentences, if one opens the reply or is its last line."""
        found = list(re.finditer(rf"(?imx) {_SENTENCE_START} {_MARKUP} {self._choice}", text))
        if not (found and (found[0].start() == 0 or self.value_of(text.rpartition("\n")[2]))):
            return []
        return [Mention(self.value_of(each[1]), *each.span()) for each in found]


class Scale(Kind):
    """A number within a range. A panel's is the mean, and the credit is its place in the range."""

    def __init__(self, low: float, high: float) -> None:
        if not -math.inf < low < high < math.inf:
            raise InputError(f"`scale` must run from low to high, not from {low:g} to {high:g}")
        self.low, self.high = low, high
        self.instruction = (
            f"End your reply with the line `Rating: N`, where N is from {low:g} to {high:g}."
        )

    def reading(self, answer: str, *, is_whole: bool = True) -> Reading:
        text = answer.strip() if is_whole else _finished(answer)
        last = _as_asked(text, "Rating: ")
        if last.isdecimal() and (rating := self.value_of(last)) is not None:
            return Reading(rating)
        marked = [
            *_enclosed(text, self._opening),
            *_labelled(text, self._opening, "rating", "overall"),
        ]
        # Where two forms find one number, as in "Rating: 8/10", the later here is the surer.
        by_end = {each.end: each for each in (*(self._bare(text) if is_whole else ()), *marked)}
        return settle(text, by_end.values())

    def value_of(self, written: object) -> float | None:
        try:
            number = float(str(written))
        except ValueError:
            return None
        return number if self.low <= number <= self.high else None

    def combine(self, verdicts: Sequence[float]) -> float | None:
        return fmean(verdicts) if verdicts else None

    def score(self, verdict: float) -> float:
        return (verdict - self.low) / (self.high - self.low)

    def category(self, verdict: float) -> str:
        return str(math.floor(verdict + 0.5))

    def _opening(self, text: str) -> _Found:
        found = re.match(_MARKED_RATING, text)
        return (value, found.end()) if found and (value := self._value(found)) is not None else None

    def _bare(self, text: str) -> Iterator[Mention]:
        for pattern in _BARE_RATINGS:
            for found in re.finditer(pattern, text):
                if (value := self._value(found)) is not None:
                    yield Mention(value, found.start(1), found.end(), at_most=Place.STATED)

    def _value(self, found: re.Match[str]) -> float | None:
        """The matched rating, if it is on this scale: `7/10` is 7 only if 10 is the top."""
        if float(found[2] or self.high) != self.high:
            return None
        value = float(found[1].replace(",", ".").replace("\u2212", "-"))
        return value if self.low <= value <= self.high else None
