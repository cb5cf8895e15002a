"""Finds the answer in a response: its last box, or else what it states, or else its last formula.

This runs on the event loop, so each search is bounded or takes linear time.
"""

import re
from collections import deque
from collections.abc import Iterator
from itertools import accumulate

MOST_CHARACTERS = 4096
MOST_LEVELS = 32

_WINDOW = 2 * MOST_CHARACTERS
_MOST_TRIED = 8
_DENIALS = ("not", "isn't")

_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?:\{|(?<=\s)([^\s$]+))")
_BRACE = re.compile(r"\\.|[{}]")
_BRACKET = re.compile(r"[{(\[\])}]")
_JOINS_BOXES = re.compile(r"(?:[\s$,;]|\\[][(),; ]|\\q?quad|\\text|[{}]|and|or|\w\s*=(?!\s*\\?=))*")
_MARKER = re.compile(
    r"^####(?= *[-$\\\d.])(?![^\n]*\n\s*\w)|####(?= *-?[$\d][\d,./]*\s*$)|<answer>"
    r"|^A:(?=[^\n]{1,40}\s*\Z)"
    r"|(?i:(?P<final>final )?answer)(?:[*\"]*:|[^.\n$]{0,40}?(?P<verb> is\b):?|\**$)",
    re.MULTILINE,
)
_DELIMITED = (
    r"\$\$[^$]+\$\$|\\\[(?:(?!\\[][]).)+\\\]|\\\((?:(?!\\[()]).)+\\\)"
    # A price also begins with a dollar, but no other closes it.
    r"|\$(?:\\\$|(?! [a-z]{3,} )[^$\n])+\$(?!\d)"
)
_NOT_PROSE = r"(?:and|or|pi|ln|log|exp|sqrt|(?:arc)?(?:sin|cos|tan|cot|sec|csc))\b"
_WORD = (
    rf"(?<![^\W_])(?!{_NOT_PROSE})(?:[^\W\d_]{{4,}}"
    r"|(?<!= )(?<![=+^{])[^\W\d_]{2,3}\b(?! ?[=+^_]|\()"
    r"|[aAI](?= [a-z]{2}|'))(?:'[a-z]+)?"
)
_PIECE = re.compile(
    rf"{_DELIMITED}|\\(?:text\w*|m(?:box|athrm)|begin|end)\s*\{{[^{{}}]*\}}|\\[a-zA-Z]+|\\."
    rf"|(?P<gap>{_WORD}|\n|[.?:](?=\s|\Z)|[\u3000-\u9fff\uff0c\uff1a]|</?[a-z]+>|<\|\w+\|>|<<|>>)",
    re.DOTALL,
)
_EMPHASIS = re.compile(r"(?<!\w)\*\*|\*\*(?![\w(])|[`\"]")
_IS_MATHS = re.compile(r"[\d\\$π∞=^]")
_LOOSE_START = re.compile(r"(?:[\s,;:!=≈)\]}/*#]|-\s|and\b|or\b)*")
_LOOSE_END = re.compile(r"(?:[,;: ]\\|[\s,;:=(\[/*-]|dna\b|ro\b)*")  # reads backwards
_LEAD_IN = re.compile(
    r"[\s:]*(?:(?:therefore|thus|then|simply|just|approximately|about|exactly|equal to),? )*"
)
_IN_WORDS = re.compile(r"\s*([^\W\d_]+(?:[ ,-]+[^\W\d_]+){0,2}|\([A-Z]\))[.!]?[ \t]*(?:</|\n|\Z)")
_SUM = re.compile(r"[-+*/x×÷\d\s.,$()]+=(?P<total>[^=]+)")


def answer_in(text: str, *, in_words: bool = False) -> str | None:
    """With `in_words`, an answer may also be a few words, such as a name."""
    text = text.replace("\N{NO-BREAK SPACE}", " ")
    if marked := marked_answer(text, in_words=in_words):
        return marked
    if in_words and (words := _IN_WORDS.fullmatch(text[:_WINDOW].strip())):
        return words[1]
    return _last_formula(text)


def marked_answer(text: str, *, in_words: bool = False) -> str | None:
    """The answer that is boxed, or announced by words such as "the answer is"."""
    if boxed := _boxed(text):
        return boxed
    for marker in reversed(deque(_MARKER.finditer(text), _MOST_TRIED)):
        rest = _EMPHASIS.sub("", text[marker.end() : marker.end() + _WINDOW])
        rest = rest[_length_of(_LEAD_IN, rest) :]
        start, formula = next(_formulas(rest), (None, None))
        if start == 0:
            return formula
        if in_words and (words := _IN_WORDS.match(rest)):
            return words[1]
        if formula and (marker["final"] or not marker["verb"]):  # a sentence, or the working
            return _last_formula(text[marker.end() :])
    return None


def excess_of(answer: str) -> str | None:
    """Which limit the answer is past, if any."""
    if len(answer) > MOST_CHARACTERS:
        return f"has over {MOST_CHARACTERS:,} characters"
    levels = accumulate(1 if each in "{([" else -1 for each in _BRACKET.findall(answer))
    return f"is nested over {MOST_LEVELS} deep" if max(levels, default=0) > MOST_LEVELS else None


def _boxed(text: str) -> str | None:
    """Boxes that stand side by side are one list, so that a hedge earns nothing."""
    contents: list[str] = []
    limit = len(text)
    for box in reversed(deque(_BOX.finditer(text), 4 * _MOST_TRIED)):
        content, end = (box[1].rstrip("."), box.end()) if box[1] else _braced(text, box.end())
        if contents and not (end <= limit < end + 40 and _JOINS_BOXES.fullmatch(text, end, limit)):
            break
        if content.strip():  # an empty one is quoted from the prompt
            contents.append(content.strip())
            limit = box.start()
    return ", ".join(dict.fromkeys(reversed(contents))) or None


def _braced(text: str, start: int) -> tuple[str, int]:
    """What stands before the closing brace, and where that ends. An open box holds nothing."""
    depth, end = 1, start + _WINDOW
    for brace in _BRACE.finditer(text, start, end):
        if not (depth := depth + (brace[0] == "{") - (brace[0] == "}")):
            return text[start : brace.start()], brace.end()
    return text[start:end] if len(text) > end else "", end


def _last_formula(text: str) -> str | None:
    last = deque(_formulas(_EMPHASIS.sub("", text[-_WINDOW:])), 1)
    return last[0][1] if last else None


def _formulas(text: str) -> Iterator[tuple[int, str]]:
    """The stretches of maths between words, each with the place where the last word ended."""
    start, is_denied = 0, False
    for gap in (piece for piece in _PIECE.finditer(text + "\n") if piece["gap"]):
        run = "" if is_denied else text[start : gap.start()]
        if _IS_MATHS.search(run) and (run := _trimmed(run)):
            yield start, run
        start, is_denied = gap.end(), gap[0] in _DENIALS


def _trimmed(run: str) -> str:
    run = run[_length_of(_LOOSE_START, run) :]
    run = run[: len(run) - _length_of(_LOOSE_END, run[::-1])]
    if run.endswith((")", "}")) and not any(opening in run for opening in "([{"):
        run = run.rstrip(")}")
    if run.endswith("!") and run.rstrip("!").lstrip("-$").replace(",", "").isdigit():
        run = run.rstrip("!")  # outside a box or dollars, it is hardly ever a factorial
    if worked_out := _SUM.fullmatch(run):
        run = worked_out["total"].strip()
    return run if run.strip("$") else ""


def _length_of(pattern: re.Pattern[str], text: str) -> int:
    return found.end() if (found := pattern.match(text)) else 0
