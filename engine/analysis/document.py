"""Puts the page together from the files in `page/`."""

import base64
import hashlib
from functools import cache
from importlib.resources import files
from string import Template

import msgspec

_SCRIPTS = (
    "dom.js",
    "sources.js",
    "chart.js",
    "overview.js",
    "suite.js",
    "items.js",
    "item.js",
    "main.js",
)


def page(embedded: object = None) -> bytes:
    """With no data of its own, the page asks the server that it came from."""
    parts = {
        "policy": content_policy(is_served=embedded is None),
        "style": _asset("page.css"),
        "script": _script(),
    }
    before, after = (
        Template(half).substitute(parts).encode() for half in _asset("page.html").split("$data")
    )
    return b"".join([before, msgspec.json.encode(embedded).replace(b"<", b"\\u003c"), after])


def content_policy(*, is_served: bool) -> str:
    """Only our own script and style may apply, whatever the texts on the page hold."""
    script, style = (
        base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
        for text in (_script(), _asset("page.css"))
    )
    policy = f"default-src 'none'; script-src 'sha256-{script}'; style-src 'sha256-{style}'"
    return f"{policy}; img-src data:; base-uri 'none'" + ("; connect-src 'self'" * is_served)


def _script() -> str:
    return "\n".join(map(_asset, _SCRIPTS))


@cache
def _asset(name: str) -> str:
    return (files("engine.analysis") / "page" / name).read_text(encoding="utf-8")
