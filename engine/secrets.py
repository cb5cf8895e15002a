"""Keeping credentials out of files and messages."""

import re
from collections.abc import Iterable

_USER_INFO = re.compile(r"(?<=://)[^/?#\s]*@")
_QUERY = re.compile(r"(https?://[^?\s]*)\?\S*")

# A shorter "key" is a placeholder for a local server, and replacing it would garble messages.
_SHORTEST_SECRET = 8


def without_credentials(text: str) -> str:
    """Remove the user, password and query from every URL in the text."""
    return _QUERY.sub(r"\1", _USER_INFO.sub("", text))


def redact(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "[redacted]")
    return without_credentials(text)
