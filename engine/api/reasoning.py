"""Separates a model's answer from the reasoning that comes in the same text."""

import re

from msgspec import Struct

# These mean reasoning wherever they stand. A chat template may have written the opening one.
MARKERS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<seed:think>": "</seed:think>",
    "<mm:think>": "</mm:think>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<longcat_think>": "</longcat_think>",
    "<|inner_prefix|>": "<|inner_suffix|>",
    "<unused94>thought": "<unused95>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis": "<|channel|>final<|message|>",
}
# A prompt may ask for these as part of the answer, so they count only when they come first.
LEADING_MARKERS = {
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "Here is my thought process:": "Here is my response:",
    "Here are my reasoning steps:": "[BEGIN FINAL RESPONSE]",
}
WRAPPERS = {
    "<answer>": "</answer>",
    "<response>": "</response>",
    "<|begin_of_solution|>": "<|end_of_solution|>",
    "<|START_RESPONSE|>": "<|END_RESPONSE|>",
    "<|begin_of_box|>": "<|end_of_box|>",
}
_TRAILERS = ("<|return|>", "<|end|>", "[END FINAL RESPONSE]")

_OPENS = re.compile("|".join(map(re.escape, MARKERS)))
_CLOSES = re.compile(
    "|".join(
        [*map(re.escape, MARKERS.values()), r"<\|channel\|>final ?<\|constrain\|>\w+<\|message\|>"]
    )
)
# gpt-oss's channels, decoded without special tokens: `analysis…assistantfinal…`.
_BARE_CHANNEL = re.compile(r"analysis[A-Z]")
_BARE_FINAL = re.compile(r"assistant ?final(?: ?json(?=\s*[{\[]))?")
_OPENINGS = (*MARKERS, *LEADING_MARKERS)
_FIRST_WORDS = (*LEADING_MARKERS, *WRAPPERS, "analysis")

# A pattern that begins with plain characters is found many times as fast.
_UNKNOWN_MARKER = re.compile(
    r"[<\[◁](?i:(?:\|?/|\|?end[ _]?(?:of_)?)[\w:-]{0,20}"
    r"(?:think|thought|reason|scratch|reflect|analysis|monologue|plan|cot\b)[\w:-]{0,20}\|?[>\]▷]"
    r"|\|(?:content|message)\|>)"
)
_UNKNOWN_ENDS = ("assistantfinal", "...done thinking.")
_MUSING = re.compile(
    r"\s*(?:(?:Okay|OK|Alright|Hmm+)[,.] (?:so\b|let(?:'s| me) (?:see|think|tackle|try|break)"
    r"|the user|I (?:need|have|must|should))|The user (?:wants|asks|is asking|says)"
    r"|\W{0,3}(?:Thinking|Thought) Process\b|[*_]?Thinking\.\.\.|Here's a thinking process"
    r"|#{1,3} Thinking(?:\n|$)|<\|think\|>|<details type=\"reasoning\")"
)


class Split(Struct, frozen=True, gc=False):
    answer: str
    opened: bool = False
    """The text has a marker that begins reasoning."""
    closed: bool = False
    """It has one that ends the reasoning, and no more reasoning follows."""


def split(text: str, end: str | None = None, prompt: str = "", *, is_rest: bool = False) -> Split:
    """Find the answer. Reasoning that never closes leaves none.

    `end` is one more marker that ends reasoning. A wrapper around the answer is removed, unless
    the `prompt` names it. `is_rest` says that the server has taken reasoning off the text's start.
    """
    text = text.lstrip() if is_rest else text
    if end and end in text:
        rest = text.rpartition(end)[2].lstrip()
        return Split(_unwrapped(split(rest, None, prompt).answer, prompt), True, True)
    is_plain = not ("<" in text or "THINK]" in text or "◁" in text)
    if is_plain and not text.lstrip().startswith(_FIRST_WORDS):
        return Split(text)
    found = _after_markers(text, prompt) or _after_leading_marker(text.lstrip(), prompt)
    found = found or Split(text)
    answer = _unwrapped(found.answer, prompt, is_alone=not (found.closed or is_rest))
    return Split(answer, found.opened, found.closed)


def _after_markers(text: str, prompt: str) -> Split | None:
    *thoughts, rest = _CLOSES.split(text)
    # Further in, a marker that is also in the prompt is a quotation, as of a response being judged.
    if _OPENS.match(rest.lstrip()) or any(marker not in prompt for marker in _OPENS.findall(rest)):
        return Split("", opened=True)
    if not thoughts:
        return None
    is_opened = not thoughts[0].strip() or bool(_OPENS.search(thoughts[0]))
    return Split(_without_trailer(rest), is_opened, True)


def _after_leading_marker(text: str, prompt: str) -> Split | None:
    if text.startswith("analysis"):
        *thoughts, rest = _BARE_FINAL.split(text)
        if thoughts:
            return Split(rest.lstrip(), True, True)
        return Split("", opened=True) if _BARE_CHANNEL.match(text) else None
    for opening, closing in LEADING_MARKERS.items():
        if text.startswith(opening) and opening not in prompt:
            _, closed, rest = text.partition(closing)
            if rest.strip() or not closed:
                return Split(_without_trailer(rest), True, bool(closed))
    return None


def _without_trailer(answer: str) -> str:
    for trailer in _TRAILERS:
        if answer.rstrip().endswith(trailer):
            answer = answer.rstrip().removesuffix(trailer).rstrip()
    return answer.lstrip()


def _unwrapped(answer: str, prompt: str, *, is_alone: bool = False) -> str:
    """`is_alone` says that no reasoning came first, so that `<response>` may well be plain XML."""
    whole = answer.strip()
    for opening, closing in WRAPPERS.items():
        is_meant = opening in prompt or (is_alone and opening == "<response>")
        if whole.startswith(opening) and not is_meant:
            inner, _, after = whole.removeprefix(opening).partition(closing)
            return answer if after else inner.strip()
    return answer


def open_marker(prompt: str) -> str:
    """The marker with which a chat template has begun the reasoning itself, if it has."""
    tail = prompt[-64:].rstrip()
    return next(filter(tail.endswith, _OPENINGS)) if tail.endswith(_OPENINGS) else ""


def sign_of_reasoning(answer: str, prompt: str = "") -> str | None:
    """The words that make an answer look as if reasoning were still in it."""
    has_bracket = "<" in answer or "[" in answer or "◁" in answer
    found = _UNKNOWN_MARKER.search(answer) if has_bracket else None
    for marker in [found[0]] if found else _UNKNOWN_ENDS:
        if marker in answer:
            is_asked_for = marker.replace("/", "") in prompt.replace("/", "")
            return None if is_asked_for else marker
    return musing[0].strip() if (musing := _MUSING.match(answer)) else None


def advice_for(sign: str) -> str:
    """The end of a note about answers in which `sign_of_reasoning` found `sign`."""
    marker = "MARKER" if _MUSING.match(sign) else f"'{sign}'"
    return (
        f"seem to hold reasoning ({sign!r}), which was scored as part of the answer. "
        f"To set it aside, name the text that ends it: --reasoning-end {marker}."
    )
