"""Sentences as Punkt (Kiss and Strunk, 2006) finds them in NLTK 3.8.1, the reference's release.

Later releases move some boundaries, and the `punkt` package follows them and is several times
slower, so only its trained parameters are used.
"""

import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise

import punkt

_BREAKER = r"""[)";}\]*:@'({\[?!]"""
_CANDIDATE = re.compile(rf"[.?!](?={_BREAKER}|\s++(\S+))")
_WORD_END = rf"\s|$|{_BREAKER}|--|\.\.|\.\s\.\s\."
_TOKEN = re.compile(
    r"-{2,}|\.{2,}|(?:\.\s){2,}\."
    r"""|[`("{\[:;&#*@)}\],-]"""
    rf"|\S+?(?=,?(?:{_WORD_END}))"
)
_NUMBER = re.compile(r"-?[.,]?\d[\d,.-]*")
_INITIAL = re.compile(r"[^\W\d]\.")
_CLOSERS = re.compile(r"""["')\]}]++(?=\s|--|$)(\s*)""")

_ANY_NUMBER = "##number##"
_MARKS = frozenset(".?!")
_NEVER_FIRST = frozenset(";:,.!?")

# Where, and in which case, training saw a word.
_UPPER_FIRST, _UPPER_INSIDE, _UPPER_UNKNOWN = 2, 4, 8
_LOWER_FIRST, _LOWER_INSIDE, _LOWER_UNKNOWN = 16, 32, 64
_UPPER = _UPPER_FIRST | _UPPER_INSIDE | _UPPER_UNKNOWN
_LOWER = _LOWER_FIRST | _LOWER_INSIDE | _LOWER_UNKNOWN


@cache
def splitter(model: str) -> "Splitter":
    return Splitter(model)


class Splitter:
    def __init__(self, model: str) -> None:
        trained = punkt.load_model(model)
        self._abbreviations = trained.abbrev_types
        self._collocations = trained.collocations
        self._starters = trained.sent_starters
        self._cases = trained.ortho_context
        self._doubtful = self._abbreviations | {first for first, _ in self._collocations}

    def split(self, text: str) -> list[str]:
        spans, start = [], 0
        for word_start, mark in _candidates(text):
            if self._ends_sentence(text, word_start, mark):
                spans.append((start, mark.end()))
                start = mark.start(1) if mark[1] else mark.end()
        spans.append((start, len(text.rstrip())))
        return _with_their_closers(text, spans)

    def _ends_sentence(self, text: str, word_start: int, mark: re.Match[str]) -> bool:
        word = text[word_start : mark.start()]
        is_plain = len(word) > 1 and word.isalpha() and word.lower() not in self._doubtful
        if is_plain or mark[0] != ".":
            return True
        context = text[word_start : mark.end(1) if mark[1] else mark.end() + 1]
        tokens = [token for line in context.split("\n") for token in _TOKEN.findall(line)]
        return any(self._breaks(token, following) for token, following in pairwise(tokens))

    def _looks_final(self, token: str) -> bool:
        """The first guess, made without looking at the next token."""
        if token in _MARKS:
            return True
        if not token.endswith(".") or token.endswith(".."):
            return False
        word, known = token[:-1].lower(), self._abbreviations
        return word not in known and word.rpartition("-")[2] not in known

    def _breaks(self, token: str, following: str) -> bool:
        guess = self._looks_final(token)
        if not token.endswith("."):
            return guess
        kind = _kind(token, keep_dot=False)
        next_kind = _kind(following, keep_dot=not self._looks_final(following))
        if (kind, next_kind) in self._collocations:
            return False
        opens, is_capital = self._opens_sentence(following, next_kind), following[0].isupper()
        if _INITIAL.fullmatch(token):
            is_name = opens is None and is_capital and not self._cases.get(next_kind, 0) & _LOWER
            return guess and opens is not False and not is_name
        if guess:
            return not (kind == _ANY_NUMBER and opens is False)
        is_abbreviation_or_ellipsis = not token.endswith("..") or not token.strip(".")
        return is_abbreviation_or_ellipsis and (
            opens is True or (is_capital and next_kind in self._starters)
        )

    def _opens_sentence(self, token: str, kind: str) -> bool | None:
        """What the token's case suggests, or `None` if it says nothing."""
        if token in _NEVER_FIRST:
            return False
        seen = self._cases.get(kind, 0)
        if token[0].isupper() and seen & _LOWER and not seen & _UPPER_INSIDE:
            return True
        if token[0].islower() and (seen & _UPPER or not seen & _LOWER_FIRST):
            return False
        return None


def _kind(token: str, *, keep_dot: bool) -> str:
    """The form under which the trained parameters list a token."""
    if _NUMBER.fullmatch(token):
        return _ANY_NUMBER
    return token.lower() if keep_dot or token == "." else token.lower().removesuffix(".")


def _candidates(text: str) -> Iterator[tuple[int, re.Match[str]]]:
    """Marks that may end a sentence, each with the start of its word.

    Of several in one word only the last counts, and one that is the word's first character.
    """
    spaced = text
    for blank in "\n\t\r\v\f":
        spaced = spaced.replace(blank, " ")
    held, held_start, held_at = None, 0, 0
    for mark in _CANDIDATE.finditer(text):
        space = spaced.rfind(" ", held_at + 1, mark.start())
        word_start = held_start if space < 0 else space + 1
        if held and held_at <= word_start:
            yield held_start, held
        held, held_start, held_at = mark, word_start, mark.start()
    if held:
        yield held_start, held


def _with_their_closers(text: str, spans: list[tuple[int, int]]) -> list[str]:
    """Give quotes and brackets that open a span to the sentence that they close."""
    sentences = []
    start, end = spans[0]
    for next_start, next_end in spans[1:]:
        if closers := _CLOSERS.match(text, next_start, next_end):
            end, next_start = closers.start(1), closers.end()
        sentences.append(text[start:end])
        start, end = next_start, next_end
    sentences.append(text[start:end])
    return [sentence for sentence in sentences if sentence]
