"""Each service's address, key and headers, from its usual environment variables."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import SplitResult, urlsplit

from msgspec import Struct

from adapters.chat.anthropic import VERSION, AnthropicCodec
from adapters.chat.batches import AnthropicBatches, OpenAIBatches
from adapters.chat.openai import OpenAICodec
from adapters.chat.responses import ResponsesCodec
from adapters.chat.streams import STREAM_FORMATS
from engine.api.models import ModelSpec, Provider
from engine.calls.wire import Api, BatchApi, Codec
from engine.errors import InputError
from engine.text import secrets_in, without_credentials

_OPENAI = "https://api.openai.com/v1"
_ONLY_RESPONSES = re.compile(r"(gpt-[\d.]+|o\d)-(pro|codex|(mini-)?deep-research)\b")


class Service(Struct, frozen=True):
    """Reads `PREFIX_API_KEY`, `PREFIX_BASE_URL` and `PREFIX_CUSTOM_HEADERS`."""

    prefix: str
    home: str
    listed_as: str
    other_key: str = ""
    header_variables: Mapping[str, str] = {}
    batches: Callable[[Api], BatchApi] | None = None
    keeps_limit: bool = False


class Access(Struct, frozen=True):
    base_url: str
    key: str
    missing_key: str | None
    headers: Mapping[str, str]
    listed_as: str | None
    client: Any = None


def openai(spec: ModelSpec) -> Api:
    headers = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}
    service = Service("OPENAI", _OPENAI, "openai", "", headers, OpenAIBatches, keeps_limit=True)
    return _openai_like(spec, service)


def together(spec: ModelSpec) -> Api:
    return _openai_like(spec, Service("TOGETHER", "https://api.together.ai/v1", "together"))


def openrouter(spec: ModelSpec) -> Api:
    return _openai_like(spec, Service("OPENROUTER", "https://openrouter.ai/api/v1", "openrouter"))


def gemini(spec: ModelSpec) -> Api:
    home = "https://generativelanguage.googleapis.com/v1beta/openai"
    return _openai_like(spec, Service("GEMINI", home, "google", "GOOGLE_API_KEY"))


def azure(spec: ModelSpec) -> Api:
    resource = _variable("AZURE_OPENAI_ENDPOINT").rstrip("/").removesuffix("/openai/v1")
    home = resource and f"{resource}/openai/v1"
    service = Service("AZURE_OPENAI", home, "azure", batches=OpenAIBatches, keeps_limit=True)
    return _openai_like(spec, service)


def anthropic(spec: ModelSpec) -> Api:
    home, token = "https://api.anthropic.com", "ANTHROPIC_AUTH_TOKEN"
    service = Service("ANTHROPIC", home, "anthropic", token, {}, AnthropicBatches, keeps_limit=True)
    access = _access(spec, service)
    path = "/messages" if urlsplit(access.base_url).path.endswith("/v1") else "/v1/messages"
    return _api(access, service, path, AnthropicCodec(spec.name), {"anthropic-version": VERSION})


def _openai_like(spec: ModelSpec, service: Service) -> Api:
    access = _access(spec, service)
    is_asked_for = spec.provider is not None and spec.provider.api == "openai-responses"
    if is_asked_for or (access.listed_as == "openai" and _ONLY_RESPONSES.match(spec.name)):
        return _api(access, service, "/responses", ResponsesCodec(spec.name), {})
    # OpenAI's newer models refuse `max_tokens`; some other servers ignore its successor in silence.
    is_newer = access.base_url == _OPENAI or service.listed_as == "azure"
    codec = OpenAICodec(spec.name, newer_cap_field=is_newer)
    return _api(access, service, "/chat/completions", codec, {})


def _api(access: Access, service: Service, path: str, codec: Codec, own: Mapping[str, str]) -> Api:
    base = urlsplit(access.base_url)
    headers = {"content-type": "application/json", "accept": "application/json", **own}
    if access.key:
        headers["authorization"] = f"Bearer {access.key}"
    whole = base.path.removesuffix(path) + path
    models = base._replace(path=whole.removesuffix(path.removeprefix("/v1")) + "/models")
    is_home = access.base_url == service.home.rstrip("/")
    return Api(
        url=base._replace(path=whole).geturl(),
        models_url="" if is_home else models.geturl(),
        headers={**headers, **access.headers},
        codec=codec,
        stream_format=STREAM_FORMATS[path.rpartition("/")[2]],
        secrets=[access.key, *secrets_in(access.base_url), *access.headers.values()],
        missing_key=access.missing_key,
        listed_as=access.listed_as,
        keeps_limit=service.keeps_limit and is_home,
        client=access.client,
        batches=service.batches,
    )


def _access(spec: ModelSpec, service: Service) -> Access:
    provider = spec.provider or Provider()
    if client := provider.client:
        key = getattr(client, "api_key", None)
        base_url = str(client.base_url).rstrip("/")
        return Access(base_url, str(key or ""), None, {}, service.listed_as, client)
    if provider.base_url:
        # Someone else's server: it gets its own key or none, and never the service's.
        key = _key(provider.api_key_env or "")
        address = _checked(spec.base_url or str(provider.base_url))
        return Access(address, key, None if key else provider.api_key_env, {}, None)
    variable = provider.api_key_env or f"{service.prefix}_API_KEY"
    key = _key(variable) or _key(service.other_key)
    address = _checked(spec.base_url or _variable(f"{service.prefix}_BASE_URL") or service.home)
    missing_key = variable if not key and address == service.home else None
    listed_as = None if spec.base_url and address != service.home else service.listed_as
    return Access(address, key, missing_key, _headers(service), listed_as)


def _headers(service: Service) -> dict[str, str]:
    headers = {name: _key(variable) for name, variable in service.header_variables.items()}
    for line in _variable(f"{service.prefix}_CUSTOM_HEADERS").splitlines():
        name, _, value = line.partition(":")
        headers[name.strip().lower()] = value.strip()
    return {name: value for name, value in headers.items() if value}


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _key(variable: str) -> str:
    key = _variable(variable)
    if not (key.isascii() and key.isprintable()):
        raise InputError(f"{variable} holds a character that cannot be in a key")
    return key


def _checked(address: str) -> str:
    if not address:
        raise InputError("azure needs an address: set AZURE_OPENAI_ENDPOINT, or give --base-url")
    try:
        parts = urlsplit(address.strip())
        is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_url = False
    if "@" in address and not (is_url and _has_plain_login(parts)):
        raise InputError(
            "a base URL with a login is written https://USER:PASSWORD@HOST/PATH, "
            "with each /, ? and # in the password as %2F, %3F and %23"
        )
    if not is_url:
        shown = address.partition("?")[0]
        raise InputError(f"a base URL is written http://HOST:PORT/PATH or https://…, not {shown!r}")
    return parts._replace(path=parts.path.rstrip("/")).geturl()


def _has_plain_login(address: SplitResult) -> bool:
    """A password with a bare `/` would be taken for a port and a path of another host."""
    return urlsplit(without_credentials(address.geturl())).hostname == address.hostname
