"""Compares texts, and makes them safe to write: no credentials, lone surrogates or formulas."""

import re
from base64 import b64encode
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlsplit

_FORMULA_STARTS = tuple("=+-@＝＋－＠")
# A password that was typed without escapes may hold `/`, `?` or `#`. A port and a path are not one.
_USER_INFO = re.compile(r"(?<=://)(?:[^/?#\s:\[]*:(?:(?!\d+[/?#])\S*|[^?\s]*[^/?\s])|[^/?#\s]*)@")
_QUERY_OF_PATH = re.compile(r"(?<=\w)\?[\w.%-]+=[^\s\"'<>)]*")
_QUERY = re.compile(r"(https?://[^?\s]*)\?\S*")
_URL = re.compile(r"https?://[\w.:@%~-]+(/\S*)?$")
_NAMES_A_SECRET = re.compile(
    r"(?<!cache_)keys?$|(?<![be]os_)(?<!stop_)token$|secret|passw|credential|auth(?!or$)|cookie",
    re.I,
)
# A shorter "key" is a placeholder for a local server, and replacing it would garble messages.
_SHORTEST_SECRET = 8


def encodable(text: str) -> str:
    """Without halves of characters (lone surrogates), which UTF-8 cannot hold."""
    return text.encode(errors="replace").decode()


def shared_opening(texts: Sequence[str]) -> str:
    """The longest text that all of them begin with."""
    first, last = min(texts), max(texts)
    length = bisect_left(range(len(first)), True, key=lambda n: not last.startswith(first[: n + 1]))
    return first[:length]


def as_cell(value: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    is_formula = isinstance(value, str) and (
        value.startswith(("\t", "\r")) or value.lstrip().startswith(_FORMULA_STARTS)
    )
    return f"'{value}" if is_formula else value


def without_credentials(text: str) -> str:
    """Remove the user, password and query from every URL in the text."""
    return _QUERY.sub(r"\1", _USER_INFO.sub("", text))


def login_header(address: SplitResult, name: str = "authorization") -> dict[str, str]:
    """The header that stands for an address's user and password, if it has them."""
    if address.username is None:
        return {}
    login = unquote(f"{address.username}:{address.password or ''}")
    return {name: f"Basic {b64encode(login.encode()).decode()}"}


def secrets_in(url: str) -> list[str]:
    """A URL's login and the values in its query, in each form that a server might repeat."""
    parts = urlsplit(url)
    values = [pair.partition("=")[2] or pair for pair in parts.query.split("&")]
    values.append(parts.password or parts.username or "")
    values += (login.removeprefix("Basic ") for login in login_header(parts).values())
    return [form for v in values if v for form in (v, unquote(v), quote(unquote(v), safe=""))]


def redact(text: str, secrets: Iterable[str]) -> str:
    """Remove the secrets, and the credentials of every URL or path, from a server's message."""
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "[redacted]")
    return _QUERY_OF_PATH.sub("", without_credentials(text))


def secrets_among(fields: object, name: str = "") -> list[str]:
    """The texts, at any depth, whose fields' names say that they are secret."""
    if isinstance(fields, Mapping):
        return [text for key, value in fields.items() for text in secrets_among(value, str(key))]
    if isinstance(fields, list):
        return [text for value in fields for text in secrets_among(value, name)]
    if not isinstance(fields, str):
        return []
    if _URL.match(fields):
        return secrets_in(fields)
    return [fields, fields.rpartition(" ")[2]] if _is_secret(name, fields) else []


def without_secrets(fields: Any, name: str = "") -> Any:
    if isinstance(fields, Mapping):
        return {key: without_secrets(value, str(key)) for key, value in fields.items()}
    if isinstance(fields, list):
        return [without_secrets(value, name) for value in fields]
    return "[redacted]" if isinstance(fields, str) and _is_secret(name, fields) else fields


def _is_secret(name: str, value: str) -> bool:
    return bool(_NAMES_A_SECRET.search(name) or (_URL.match(value) and secrets_in(value)))
