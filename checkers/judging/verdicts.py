"""Verdicts that are a choice or a rating: how each is asked for, read, combined and scored."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Any, Protocol

from checkers.judging.mentions import Mention, Reading, Weight, settle
from checkers.judging.panel import plurality
from engine.datasets.rows import as_whole
from engine.errors import InputError

# The patterns are compiled on first use, as start-up counts.
_DECORATION = " \t\r*_`\"'“”‘’«».!:()[]<>#。\u200b\u200c\u200d\u2060\ufeff"
_ENCLOSED = r"""(?ix) \[\[ ([^\[\]\n]{1,200}) \]\]
    | <(?:final_)?(?:verdict|rating|score|grade)> \s* ([^<\n]{1,200}) \s* </\w+>
    | \\boxed\{ (?:\\text\{)? ([^{}\n]{1,200}) \}+
    | \[result\] :? \s* ([^\n]{1,200})"""
_SIGNS_OF_MARKERS = ("[[", "[result]", "</", "\\boxed", "```", "评分", "得分", "结论")
_LABEL_WORDS = (
    *("verdict", "rating", "score", "grade", "overall"),
    *("answer", "decision", "judgement", "judgment", "result"),
)
_LABEL = rf"""(?imx)
    (?: (?<![a-z]) ({"|".join(_LABEL_WORDS)}) | (评分|得分|结论) )
    (?: \ ?\( [^()\n]{{1,30}} \) )? [*_"'\ ]{{0,4}}
    (?: ([:=：] | \|(?=[*\ ]*\d) | (?<=\ )[-\u2013\u2014]\ ) | (\ is\b:?) | (?=\r?\n) )
    [*_\s]{{0,8}} (?=([^\n]{{1,200}}))"""
_ASKED_FOR = ("verdict", "rating", "score")
_OF_A_VERDICT = (*_ASKED_FOR, "grade", "评分", "得分", "结论")
"""The other labels have more uses, so they count only before a verdict and nothing else."""
_NOT_THE_JUDGES = r"""(?ix) \b(?: (?: max(?:imum)? | min(?:imum)? | possible | confidence ) \ \w+
    | (?:correct|right|true|expected|reference|['’]s)\ (?:final\ )?(?:answer|result) ) \Z"""
_BOXED_ANSWER = r"(?i)\b(?:answered|gave|gives|says|(?:correct|right) (?:answer|value) is)\W*\Z"
_NUMBERED_LIST = r"1[.)] .*\n\s*2[.)] "
_CHANGE_OF_MIND = r"(?i)\W*(?:wait|correction|on second thoughts?)[,.:!].*\b(\w+)\W*"
_DENIED = r"(?i)(?::[\s*_]*(?:no|false|wrong)|\W+wait)\b[*_]*(?! \w)"
_CONTRAST = r"\b(?:but|however|yet|though|although|except|unfortunately|nevertheless|that said)\b"
_NEGATIVE_CHOICE = r"no|false|fail(?:ed|s)?|incorrect|wrong|bad|invalid|reject(?:ed)?|un\w+|not\b.*"
_MEETS = r"(?:meet|satisf|answer|follow|work|pass|compl(?:y|ies)|fulfil|address|solve)"
_DISAPPROVAL = rf"""(?x) (?<!not\ ) (?<!n['’]t\ ) (?<!no\ ) (?<!nothing\ ) (?<!nothing\ is\ )
    \b(?: fail | wrong | incorrect | false | invalid | inaccurate | untrue | unacceptable | violat
        | misses | ignores | contradicts | falls\ short | crash | breaks )
    | (?:not|n['’]t|never) (?:\ \w+ly)? \ (?: {_MEETS} | correct | right | true | valid | accura
        | acceptable | enough )"""
_APPROVAL = rf"""(?x) \b(?: is | are | it['’]s | remains ) (?:\ (?:still|\w+ly))?
        \ (?: correct | right | true | valid | accurate | acceptable | fine | safe ) \b
    | \b(?: it | still | does ) (?:\ \w+ly)? \ (?!answer){_MEETS}"""
_ONE_VALUE = r"(?i)\W*\S+(?: out of \d+| ?/ ?\d+)?\W*"
_FINAL = r"(?<![a-z])(?:final|overall|total|revised|corrected)(?![a-z])|最终|总"
_FILLERS = r"\b(?:my|our|the|its|a|so|thus|hence|therefore|and|here is|i give it)\b"
_SAID_TO_BE = r"""(?ix) [^\w+-]*
    (?: (?:it|this|the\ (?:answer|response|reply|output)) \ is\  )?
    (?: (?:an?|response|assistant|answer|option) \  (?!is\b|wins) )?
    (.+?) (?:\ is\ better|\ wins)? [^\w+?-]*"""
# A comma is a decimal one only before a 5, as "1,2" is more likely a list.
_NUMBER = r"([-\u2212]? \d{1,9} (?: \.\d{1,9} | ,5 )?)"
_TOP = r"""(?:\ stars|\ points)? [\s*_\]()]{0,8}
    (?: / | out\ of | on\ a\ scale\ (?:of|from) (?:\ \d\ ?(?:-|\u2013|to))? )
    [\s*_]{0,8} (\d{1,9}) (?:\.0)?"""
_CALCULATION = r"\A[\s*_(]*\d[\d\s./()]*[-+*×][-+*×\d\s./()]*[=≈]"
_RATING = rf"{_NUMBER} (?: {_TOP} )?"
_IS_WHOLE = r"(?! [\d/%] | [.,]\d | \ ?(?:[-+→\u2013]|->|to|or)\ ?\d )"
_STARTS = (
    r"(?<![A-Za-z\d/\-\u2212\u2013]) (?<!\d\ to\ ) (?<!\d\ or\ )"  # not in a word or a range
    r"(?<![\d\s]\.) (?<!^\.) (?<!\d,)"  # nor the end of another number
)
_OPENING = rf"(?ix) (?: [^\w\-\u2212.] | _ | an?\  ){{0,24}}? {_RATING} {_IS_WHOLE}"
_CLOSING = rf"(?ix) {_STARTS} {_RATING} (?: </\w+> | [^\w%?？;；,，:：] | _ )* \Z"
_FRACTION = rf"(?ix) {_STARTS} {_NUMBER} {_TOP} {_IS_WHOLE}"
_ALONE = rf"""(?ix) \A [\s*_#]{{0,12}} {_RATING} [*_\ ]*
    (?: \.?\r?\n | (?=[-\u2013\u2014]\ \D) | (?<!\b1)\.\ (?!(?s:.*)\n\d+\.\ ) )  # and not a list"""
_ASPECT = rf"""(?imx) ^ [\ *\#|-]{{0,8}} \w[\w\ ]{{0,30}} [*_]* \ ?[:|] [*_\ ]* {_RATING}
    [*_.|\ \r]* $"""
_GIVEN = rf"""(?ix) \b (?: I (?:\ would|\ will|'d|'ll|’d)? \ (?:give|rate|score|award)
        \ (?:it|this|the|that) (?:\ (?:answer|response|reply|one))? | deserves | earns | merits )
    (?:\ as)? (?:\ an?)? (?:\ (?:solid|overall|final))? (?:\ (?:rating|score)\ of)? \ [*_]*
    {_RATING} {_IS_WHOLE} (?! [*_]* \ (?! out | because | for | as | since | overall | if | on | due
        | points? | stars? ) [a-z] )"""
_COUNTED = r" (?!points|stars|as\b|is\b|because|seems|feels)(?:of\b|[a-z]+s\b)"
_ENGLISH = (
    r"(?i)\b(?:the|it|is|are|was|in|of|to|but|and|this|says|got|step|point|see)\b"
    r"|(?:=|[a-z]s )\s*\Z"
)
_ABOUT_RATING = (
    r"(?i)\b(?:rat(?:e|ed|ing)|scor|grade|overall)|\b(?:an?|solid|so|say|it|worth|gets)[\s*_]+\Z"
)
_CHARACTERS_READ = 80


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


def _as_asked(text: str, label: str) -> str | None:
    """X, if the last line is `label` and X, and nothing above it is or introduces a verdict.

    Most replies are so, and this is several times as fast as finding and weighing mentions.
    """
    above, _, last = text.rpartition("\n")
    value, folded = last.removeprefix(label), above.casefold()
    if value == last or not (value.isascii() and value.isalnum()) or len(folded) != len(above):
        return None
    if above.rstrip().endswith(":") or any(map(folded.__contains__, _SIGNS_OF_MARKERS)):
        return None
    for word in filter(folded.__contains__, _LABEL_WORDS):
        place = -1
        while (place := folded.find(word, place + 1)) >= 0:
            if (found := re.compile(_LABEL).match(text, place)) and _may_label_a_verdict(found):
                return None
    return value


def _may_label_a_verdict(found: re.Match[str]) -> bool:
    label, colon, held = (found[1] or found[2]).lower(), found[3], found[5]
    return label in _OF_A_VERDICT or bool(colon and re.fullmatch(_ONE_VALUE, held))


def _marked(text: str, word: str, value_in: Callable[[str], Any]) -> list[Mention]:
    """Markers such as `[[X]]`, and labels such as `Verdict: X`.

    A label with the `word` that was asked for outranks others, such as a "Score:" after it.
    """
    enclosed = (_enclosed(found, value_in) for found in re.finditer(_ENCLOSED, text))
    labels = [
        (mention, (found[1] or "").lower() == word)
        for found in re.finditer(_LABEL, text)
        if (mention := _labelled(found, value_in))
    ]
    is_answered = any(
        is_asked and each.weight == Weight.STATED and each.value is not None
        for each, is_asked in labels
    )
    labelled = (
        each._replace(weight=Weight.ASIDE)
        if is_answered and not is_asked and each.weight == Weight.STATED
        else each
        for each, is_asked in labels
    )
    return [*filter(None, enclosed), *labelled]


def _enclosed(found: re.Match[str], value_in: Callable[[str], Any]) -> Mention | None:
    brackets, tagged, boxed, after_result = found.groups()
    value = value_in(brackets or tagged or boxed or after_result)
    if boxed:  # often the answer that is being judged
        before = found.string[max(found.start() - _CHARACTERS_READ, 0) : found.start()]
        if re.search(_BOXED_ANSWER, before):
            return Mention(value, *found.span(), Weight.DISMISSED)
        is_last = not re.search(r"\w", found.string[found.end() : found.end() + _CHARACTERS_READ])
        return Mention(value, *found.span(), Weight.PLAIN if is_last else Weight.ASIDE)
    if brackets and re.search(r",(?!5\b)", brackets) and (value is None or brackets[0].isdigit()):
        return None  # a nested list
    return Mention(value, *found.span(), None if brackets else Weight.STATED)


def _labelled(found: re.Match[str], value_in: Callable[[str], Any]) -> Mention | None:
    label, colon, verb, held = (found[1] or found[2]).lower(), found[3], found[4], found[5]
    if not _may_label_a_verdict(found):
        return None
    if re.compile(_NUMBERED_LIST).match(found.string, found.end()):
        return None
    value = value_in(re.split(r'"\s*[,}]', held)[0])
    if value is None and not (colon and label in _ASKED_FOR and "[[" not in held):
        return None  # a heading, or the word in a sentence
    line = found.string[max(found.start() - _CHARACTERS_READ, 0) : found.start()]
    lead = re.split(r"[\n.!?,;:{\"。，]", line)[-1]
    qualifiers = re.findall(r"[^\W\d_]+", re.sub(f"(?i){_FILLERS}|{_FINAL}", "", lead))
    if qualifiers and not (colon or verb):
        return None  # a line that happens to end in the word
    is_final = value is not None and re.search(f"(?i){_FINAL}", f"{lead} {label}")
    if qualifiers and re.search(_NOT_THE_JUDGES, f"{lead.rstrip()} {label}"):
        weight = Weight.DISMISSED
    elif label not in (*_OF_A_VERDICT, "overall"):
        weight = Weight.ASIDE
    elif qualifiers:
        weight = Weight.PLAIN if is_final or len(qualifiers) > 2 else Weight.ASIDE
    else:
        weight = Weight.FINAL if is_final and not verb else Weight.STATED
    return Mention(value, found.start(), found.end() + len(held.split(" ")[0]), weight, True)


def _is_closed(text: str, mentions: Sequence[Mention]) -> bool:
    """Whether the reply ends as it was asked to, so that no other form need be looked for."""
    return any(
        each.value is not None and each.weight == Weight.STATED and each.end == len(text)
        for each in mentions
    )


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
        self.instruction = (
            f"End your reply with the line `Verdict: X`, where X is one of: {', '.join(names)}."
        )

    def reading(self, answer: str, *, is_whole: bool = True) -> Reading:
        text = answer.strip() if is_whole else _finished(answer)
        if choice := self._by_spelling.get((_as_asked(text, "Verdict: ") or "").lower()):
            return Reading(choice)
        mentions = _marked(text, "verdict", self._marked_choice)
        if is_whole and all(m.value is None or m.weight == Weight.ASIDE for m in mentions):
            mentions += self._unmarked(text)
        last = text.rpartition("\n")[2]
        if (found := re.fullmatch(_CHANGE_OF_MIND, last)) and (choice := self.value_of(found[1])):
            start = len(text) - len(last) + found.start(1)
            mentions.append(Mention(choice, start, len(text), Weight.STATED))
        return settle(text, mentions)

    def value_of(self, written: object) -> str | None:
        return self._by_spelling.get(spelt(written))

    def combine(self, verdicts: Sequence[str]) -> str | None:
        return plurality(verdicts)

    def score(self, verdict: str) -> float:
        return float(verdict == self.names[0])

    def category(self, verdict: str) -> str:
        return verdict

    def _marked_choice(self, text: str) -> str | None:
        """The choice after a label, as in "yes, as there is no error" or "it is correct"."""
        text = text.strip(_DECORATION)
        return (
            self.value_of(text)
            or self._opening(text, r"(?=[\s*_]*(?:[.,;!)]|\Z))")
            or (self.value_of(found[1]) if (found := re.fullmatch(_SAID_TO_BE, text)) else None)
        )

    def _unmarked(self, text: str) -> Iterator[Mention]:
        """A choice that is the first or last line, or that opens a reply which names no other."""
        first, last = text.partition("\n")[0], text.rpartition("\n")[2]
        if choice := self.value_of(first):
            yield Mention(choice, 0, len(first), Weight.STATED)
        elif choice := self._opening(text, r"(?!\w)"):
            yield Mention(choice, 0, 0, Weight.PLAIN)
        if last != text and (choice := self.value_of(last)):
            yield Mention(choice, len(text) - len(last), len(text), Weight.STATED)

    def _opening(self, text: str, ending: str) -> str | None:
        """The choice that opens the text, unless another follows with `ending` or a "but"."""
        first, *rest = re.split(r"[,.;:!(\n]| [-–—] | because ", text, maxsplit=1)
        if (choice := self.value_of(first)) is None:
            return None
        remainder = "".join(rest).casefold()
        if re.match(_DENIED, text[len(first) :]):  # "Correct: no"
            return None
        others = "|".join(re.escape(s) for s, name in self._by_spelling.items() if name != choice)
        is_mixed = re.search(rf"(?<!\w)(?:{others}){ending}", remainder)
        return None if is_mixed or _is_taken_back(spelt(choice), others, remainder) else choice


def _is_taken_back(choice: str, others: str, remainder: str) -> bool:
    """Whether a "but" leads to the opposite finding, as in "Yes, it runs, but it fails"."""
    if not (contrast := re.search(_CONTRAST, remainder)):
        return False
    opposite = _APPROVAL if re.fullmatch(_NEGATIVE_CHOICE, choice) else _DISAPPROVAL
    after = remainder[contrast.end() :]
    return bool(re.search(opposite, after) or re.search(rf"\b(?:{others})(?:s|es|ed)\b", after))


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
        last = _as_asked(text, "Rating: ") or ""
        if last.isdigit() and len(last) < 9 and (rating := self.value_of(last)) is not None:
            return Reading(rating)
        mentions = _marked(text, "rating", self._marked_rating)
        if not is_whole or _is_closed(text, mentions):
            return settle(text, mentions)
        taken = {place for each in mentions for place in range(each.start, each.end)}
        for mention in self._unmarked(text):
            if mention.start not in taken:
                taken.update(range(mention.start, mention.end))
                mentions.append(mention)
        return settle(text, mentions)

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

    def _marked_rating(self, text: str) -> float | None:
        """The rating after a label, as in "8", "8/10, for depth", "8 of 10" or "3 + 5 = 8"."""
        text = re.sub(r"(?<=\d) of (?=\d)", "/", text)
        return self._value(re.match(_OPENING, re.sub(_CALCULATION, "", text)))

    def _unmarked(self, text: str) -> Iterator[Mention]:
        """Numbers that are ratings by their place or their wording, the surest forms first."""
        for pattern, weight in (
            (_ALONE, Weight.STATED),
            (_GIVEN, Weight.STATED),
            (_ASPECT, Weight.ASIDE),
            (_FRACTION, None),
        ):
            for found in re.finditer(pattern, text):
                if (value := self._value(found)) is not None:
                    end = max(found.end(1), found.end(2))
                    yield Mention(value, found.start(1), end, weight or _weight_of_fraction(found))
        yield from self._closing(text)

    def _closing(self, text: str) -> Iterator[Mention]:
        """The last number, unless it only ends a sentence about something else: "see step 2"."""
        found = re.compile(_CLOSING).search(text, max(0, len(text) - _CHARACTERS_READ))
        if not found or (value := self._value(found)) is None:
            return
        line = text[max(found.start() - _CHARACTERS_READ, 0) : found.start()].rpartition("\n")[2]
        clause = re.split(r"[.!,:\u2013\u2014]", line)[-1]
        if not re.search(_ENGLISH, clause) or re.search(_ABOUT_RATING, clause):
            is_alone = not line.strip(_DECORATION)
            yield Mention(
                value, found.start(), len(text), Weight.STATED if is_alone else Weight.PLAIN
            )

    def _value(self, found: re.Match[str] | None) -> float | None:
        """The matched rating, if it is on this scale: `7/10` is 7 only if 10 is the top."""
        if not found or float(found[2] or self.high) != self.high:
            return None
        value = float(found[1].replace(",", ".").replace("\u2212", "-"))
        return value if self.low <= value <= self.high else None


def _weight_of_fraction(found: re.Match[str]) -> Weight | None:
    """How surely a fraction is the rating: most if it opens the reply, not if it is a count."""
    if re.match(_COUNTED, found.string[found.end() : found.end() + 20]):
        return Weight.DISMISSED
    is_first = found.start() < 12 and not found.string[: found.start()].strip(_DECORATION)
    return Weight.STATED if is_first else None
