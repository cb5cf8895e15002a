"""Reading a judge's reply: what it means, and what the reference takes it to mean."""

import re

_PADDING = r"[\s*_()\u200b-\u200d\u2060\ufeff]{0,12}"
_MARKER = re.compile(
    rf"\[\[{_PADDING}(?:(?:response|assistant|answer){_PADDING})?([a-z]){_PADDING}\]\]",
    re.IGNORECASE | re.ASCII,
)


def markers(answer: str, letters: str) -> list[str]:
    """Each verdict marker that names a real candidate. The last one stands."""
    return [letter for found in _MARKER.findall(answer) if (letter := found.upper()) in letters]


def reference_verdict(reply: str, letters: str) -> str | None:
    """The reference takes the earliest letter of the alphabet, wherever it stands."""
    for letter in letters:
        if f"[[{letter}]]" in reply:
            return letter
    return None
