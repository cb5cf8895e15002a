"""Words in the two senses that the rules use: runs of word characters, and Treebank tokens."""

import re
from collections.abc import Iterable

_WORD = re.compile(r"\w+")
_ASCII_WORDS_ONLY = bytes(byte if _WORD.match(chr(byte)) else ord(" ") for byte in range(256))

_CLOSERS = "])}>\"'»”’ "
_APART = re.compile(r"""([`"«»“”„‘’()\[\]{}<>;@#$%&?!*]|[,:](?!\d)|''|--|\.\.+)""")
_BEFORE_LONE_LETTER = re.compile(r"'(?=[^\Wmtsdn]\b)", re.IGNORECASE)
# Each opens with its letters and then looks behind, as `re` can search for those quickly.
_ENDINGS = (
    re.compile(r"'(?<=[^' ]')(?= )"),
    re.compile(r"'(?<=[^' ]')[sSmMdD](?= )"),
    re.compile(r"(?:'ll|'LL|'re|'RE|'ve|'VE|n't|N'T)(?<=[^' ]...)(?= )"),
)
_FUSED_WORDS = (
    "cannot",
    "d'ye",
    "gimme",
    "gonna",
    "gotta",
    "lemme",
    "more'n",
    "wanna",
    "'tis",
    "'twas",
)
_FUSED = re.compile(
    r"\b(?:cannot|d'ye|gimme|gonna|gotta|lemme|more'n|wanna(?=\s))\b|(?<= )'t(?:is|was)\b",
    re.IGNORECASE,
)
_FIRST_HALF = {"d'": 1, "'t": 2, "mo": 4}  # by a fused word's first two characters; else 3


def count_words(text: str) -> int:
    if text.isascii():  # the same count, ten times as fast
        return len(text.encode().translate(_ASCII_WORDS_ONLY).split())
    return len(_WORD.findall(text))


def treebank_tokens(sentences: Iterable[str]) -> list[str]:
    """Words part where NLTK 3.8.1 parts them. Quotation marks stay as they were written."""
    text = " ".join(["", *map(_with_final_dot_apart, sentences), ""])
    if "'" in text:
        text = _BEFORE_LONE_LETTER.sub("' ", text)
    text = " ".join(_APART.split(text))
    if "'" in text:
        for ending in _ENDINGS:
            text = ending.sub(r" \g<0>", text)
    lowered = text.lower()
    if any(word in lowered for word in _FUSED_WORDS):
        text = _FUSED.sub(_in_halves, text)
    return text.split()


def _with_final_dot_apart(sentence: str) -> str:
    body = sentence.rstrip().rstrip(_CLOSERS)
    if not body.endswith(".") or body.endswith(".."):
        return sentence
    return f"{body[:-1]} . {sentence[len(body) :]}"


def _in_halves(fused: re.Match[str]) -> str:
    word = fused[0]
    cut = _FIRST_HALF.get(word[:2].lower(), 3)
    return f" {word[:cut]} {word[cut:]} "
