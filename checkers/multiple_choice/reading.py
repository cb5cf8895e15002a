"""Reads which option a response chose. Its last statement counts, and nothing is guessed."""

import re
from collections import deque

from checkers.multiple_choice.options import Key

_MOST_TRIED = 16
_LONGEST_LINE = 1000

_MARKUP = re.compile(r"\\(?:text|math)\w*\s*\{|\\[][()]|[*$`\"]|(?<!\w)_+|_+(?!\w)")
_STATEMENT = re.compile(
    r"(?P<box>\\boxed\s*\{|<answer>)"
    r"|(?P<doubt>\b(?:if|whether|unless|suppose|wrong|incorrect|(?:an)?other|not|don't)"
    r"(?: \w+){0,2} )?"
    r"(?:(?P<answer>answer|(?:correct|best|right|final|my) (?:option|choice|letter))"
    r"(?:(?:[^.\n]{0,40}?)(?: is| (?:would|should|must) be)\b:?| ?[:=]| [-–] | *$)"
    r"|\bI(?: will| would|'ll|'d)? (?:choose|pick|select|go with)\b|答案[是为]?[:：]?)",
    re.IGNORECASE | re.MULTILINE,
)
_LEAD_IN = re.compile(
    r"(?:[\s:]|(?:therefore|thus|actually|clearly|indeed|probably|(?:most )?likely),? "
    r"|(?:option|choice|letter)\b)*",
    re.IGNORECASE,
)
_GOES_ON = r"(?:because|since|as|and|or|is|which|but|given|with|based)\b"
_LABEL = (
    r"(?:[(\[{]+ ?(\w) ?[)\]}]"
    # "A" and "I" also begin sentences, and "C-14" or "B12" is no letter.
    rf"|(?![AI] (?!{_GOES_ON})[a-z\d])([A-Z])(?![A-Za-z\d'’=/+-]| =)"
    r"|([a-z\d])(?=[.)]? *(?:[}<\n]|\Z)|\) ))"
)
_CHOICE = re.compile(_LABEL)
_SECOND_CHOICE = re.compile(
    rf"[)}}]?(?:,? (?:or|and|&) |, ?| ?/ ?)(?:option )?{_LABEL}(?! (?:is|are))"
)
_TWO_LETTERS = re.compile(r"[A-Z]/[A-Z]\b")
_REFUSAL = re.compile(r"[(\[]?(?:none|neither|either|both)\b", re.IGNORECASE)
_OPENS_LINE = re.compile(r"^[ #>-]*(?:Option )?[(\[]?([A-Z])(?:[.):\]](?: |$)| *$)", re.MULTILINE)
_CALLED_RIGHT = re.compile(
    r"(?:(?i:option|choice) \(?|\(|^)([A-Z])\)? is (?:the )?(?:correct|right|best|answer)\b"
    r"|(?:(?:\bis|\bto|\bmatches) (?:(?:option|choice) \(?|\()|(?:Therefore|Thus|So), \(?)"
    r"([A-Z])\)?\.?\s*\Z",
    re.MULTILINE,
)


def choice_in(text: str, key: Key) -> str | None:
    """The option's letter."""
    # Most replies end in a statement, and the rest need not be read unless it has another box.
    before, _, last_line = text.rstrip().rpartition("\n")
    letters = _stated(_unmarked(last_line), key) if before and "boxed" not in before else None
    if letters is None:
        letters = _stated(text := _unmarked(text), key)
    if letters is None:
        letters = _implied(text.strip(), key)
    return letters if len(letters) == 1 and letters in key.letters else None


def is_another_question(before: str, after: str, key: Key) -> bool:
    """Whether a heading in a response begins an invented question, and not a copy of its own."""
    if not before.strip():
        return False
    if _stated(_MARKUP.sub("", before), key) is not None:
        return True
    first = re.search(r"^\(?A[.)] (.+)$", after, re.MULTILINE)
    return first is not None and _plain(key.options[0])[:20] not in _plain(first[1])


def _unmarked(text: str) -> str:
    return _MARKUP.sub("", text).replace("\N{NO-BREAK SPACE}", " ").replace("\r\n", "\n")


def _stated(text: str, key: Key) -> str | None:
    """The letters in the last statement. It names none if it says that no option is right."""
    for statement in reversed(deque(_STATEMENT.finditer(text), _MOST_TRIED)):
        rest = text[statement.end() : statement.end() + _LONGEST_LINE]
        if not statement["doubt"] and (letters := _named(rest, key)) is not None:
            return letters + _boxed_beside(text, statement, key)
    return None


def _named(rest: str, key: Key) -> str | None:
    rest = rest[found.end() :] if (found := _LEAD_IN.match(rest)) else rest
    line = rest.partition("\n")[0].partition("</")[0]
    if len(line) == 1 and line in key.letters:
        return line
    by_text = _with_text(line, key)
    if (first := _CHOICE.match(rest)) and not (by_text and len(_plain(line)) > 1):
        is_spelt_out = _letter(first, key) in _with_text(line[first.end() :].lstrip(", "), key)
        second = None if is_spelt_out else _SECOND_CHOICE.match(rest, first.end())
        letters = "".join(dict.fromkeys(_letter(each, key) for each in (first, second) if each))
        if letters.isalpha() and (first[2] or not by_text or letters in key.letters):
            return letters
    return by_text or ("" if _REFUSAL.match(rest) or _TWO_LETTERS.match(rest) else None)


def _boxed_beside(text: str, statement: re.Match[str], key: Key) -> str:
    """Another letter in a box just before this one, which makes the two a hedge."""
    before = text[max(0, statement.start() - 24) : statement.start()]
    found = statement["box"] and re.search(r"boxed\{\(?([A-Z])\)?\}+[\s,]*(?:or|and)?\s*\Z", before)
    return found[1] if found and found[1] not in text[statement.end() :][:3] else ""


def _implied(text: str, key: Key) -> str:
    """With no statement: a reply that is one option, or that singles one out."""
    if len(text) <= _LONGEST_LINE and (whole := _CHOICE.fullmatch(text.rstrip("."))):
        letter = _letter(whole, key)
        return letter if letter in key.letters else _with_text(text, key)
    if by_text := _with_text(text[:_LONGEST_LINE], key):
        return by_text
    called_right = {first or second for first, second in _CALLED_RIGHT.findall(text)}
    listed = list(_OPENS_LINE.finditer(text))
    if called_right or not listed:
        return "".join(called_right)
    if len({each[1] for each in listed}) == 1:
        is_at_an_end = listed[0].start() == 0 or "\n" not in text[listed[-1].end() :]
        return listed[0][1] if is_at_an_end else ""
    return ""


def _letter(found: re.Match[str], key: Key) -> str:
    label = (found[1] or found[2] or found[3]).upper()
    numbers = dict(zip("123456789", key.letters, strict=False)) if key.is_numbered else {}
    return numbers.get(label, label)


def _with_text(text: str, key: Key) -> str:
    """The letters of the options that are this text."""
    said = _plain(text)
    pairs = zip(key.letters, key.options, strict=True)
    return "".join(letter for letter, option in pairs if said and _plain(option) == said)


def _plain(text: str) -> str:
    return " ".join(_MARKUP.sub("", text).casefold().split()).rstrip(".}")
