"""Asks a server of the user's own which weights are behind a model's name."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from engine.calls.members import Member
from engine.calls.wire import MAX_REPLY, USER_AGENT, Api
from engine.text import login_header, without_credentials

_TIMEOUT = 3.0


class _Listed(Struct):
    id: str
    root: str | None = None  # vLLM and SGLang
    meta: dict[str, Any] | None = None  # llama.cpp
    owned_by: str | None = None
    created: Any = None

    def weights(self, asked: str) -> str:
        meta = self.meta or {}
        facts = {
            "id": self.id not in (asked, f"{asked}:latest") and self.id,
            "root": self.root,
            "size": meta.get("size"),
            "parameters": meta.get("n_params"),
            # Ollama gives the time of the model's last change. Others give the present time.
            "created": self.owned_by == "library" and self.created,
        }
        said = ", ".join(f"{name} {value}" for name, value in facts.items() if value)
        return without_credentials(said)


class _List(Struct):
    data: list[_Listed]


def served_weights(members: Sequence[Member]) -> dict[str, list[str]]:
    """For each model whose servers say something of its weights, what they say. This blocks."""
    found = {
        member.name: sorted(
            {_ask(api, member.name.partition("/")[2]) for api in member.apis} - {""}
        )
        for member in members
        if member.is_own_server
    }
    return {name: said for name, said in found.items() if said}


def _ask(api: Api, name: str) -> str:
    try:
        listed = msgspec.json.decode(_get(api), type=_List).data
    except (OSError, ValueError, msgspec.DecodeError):
        return ""
    named = [each for each in listed if each.id in (name, f"{name}:latest")]
    # A server with one model may answer to any name.
    found = named or (listed if len(listed) == 1 else [])
    return found[0].weights(name) if found else ""


def _get(api: Api) -> bytes:
    """The opener has no handler for redirects, which would hand the key to another server."""
    from http.client import HTTPException
    from urllib import request

    opener = request.OpenerDirector()
    secure = [request.HTTPSHandler()] if api.models_url.startswith("https") else []
    for handler in (request.ProxyHandler(), request.HTTPHandler(), *secure):
        opener.add_handler(handler)
    address = urlsplit(api.models_url)
    headers = {"user-agent": USER_AGENT, **login_header(address), **api.headers}
    url = address._replace(netloc=address.netloc.rpartition("@")[2]).geturl()
    asked = request.Request(url, headers=headers)
    try:
        with opener.open(asked, timeout=_TIMEOUT) as reply:
            return bytes(reply.read(MAX_REPLY))
    except HTTPException as error:
        raise OSError from error
