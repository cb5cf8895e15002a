"""A caller's own OpenAI or Anthropic SDK client, with its Azure, Bedrock or Vertex credentials."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import anyio
import msgspec

from engine.calls.wire import MAX_REPLY, Fault, Reply
from engine.errors import InputError, describe


class Refused(Exception):
    """An SDK's status error, as the reply that caused it."""

    def __init__(self, reply: Reply) -> None:
        self.reply = reply


def sdk_of(client: object) -> Any:
    """The `openai` or `anthropic` module that made an async client."""
    for kind in type(client).__mro__:
        package = kind.__module__.partition(".")[0]
        if package in ("openai", "anthropic") and kind.__name__.startswith("Async"):
            return import_module(package)
    raise InputError(f"`client` must be an async openai or anthropic client, not {type(client)}")


@contextmanager
def translated(sdk: Any) -> Iterator[None]:
    """Turn an SDK's errors into `Refused` and `Fault`."""
    try:
        yield
    except sdk.APIStatusError as error:
        raise Refused(_reply(error.response)) from None
    except (TimeoutError, sdk.APITimeoutError):
        raise Fault("timeout", "no reply in time") from None
    except sdk.APIConnectionError as error:
        cause = error.__cause__ or error
        never_sent = "Connect" in type(cause).__name__
        raise Fault("unreachable" if never_sent else "broken", describe(cause)) from None
    except (import_module("httpx2").TransportError, ValueError, msgspec.DecodeError) as error:
        # The SDKs do not wrap what goes wrong while a body is being streamed.
        raise Fault("broken", describe(error)) from None


class SdkTransport:
    def __init__(self, client: Any) -> None:
        self._sdk = sdk_of(client)
        self._client = client.with_options(max_retries=0)
        self._path = "/chat/completions" if self._sdk.__name__ == "openai" else "/v1/messages"
        self._raw = import_module("httpx2").Response

    async def post(
        self, url: str, headers: Mapping[str, str], body: bytes, timeout: float
    ) -> Reply:
        # As fields and not bytes: the cloud clients move the model's name into the URL.
        fields = msgspec.json.decode(body)
        try:
            with translated(self._sdk), anyio.fail_after(timeout):
                response = await self._client.post(
                    self._path, cast_to=self._raw, body=fields, options={"timeout": timeout}
                )
        except Refused as refused:
            return refused.reply
        if len(response.content) > MAX_REPLY:
            raise Fault.too_large()
        return _reply(response)

    async def aclose(self) -> None:
        """The client is its owner's to close."""


def _reply(response: Any) -> Reply:
    return Reply(response.status_code, response.headers.get, response.content)
