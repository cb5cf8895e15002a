"""One attempt at a score. Retries, limits and replicas are the engine's, as for a chat model."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal
from urllib.parse import urlsplit

import anyio
import msgspec
from msgspec.structs import replace

from adapters.local.rewards import chosen_output
from adapters.local.settings import Settings
from adapters.reward_servers.protocols import SERVERS_LIMIT, Protocol, Text
from adapters.reward_servers.texts import TextWriter
from engine.api.models import Assessment, ChatModel, ChatRequest, Completion, Message
from engine.api.records import Usage
from engine.calls.wire import Api, Fault
from engine.errors import InputError
from engine.text import without_credentials
from engine.threads import in_thread

_OTHER_PROTOCOL = ("unknown", "rejected", "unusable")
"""How a server may refuse a request that was written for another kind of server."""
_PROBE = [Message("user", "Hello."), Message("assistant", "Hello.")]


class RawCodec:
    """The request's one message is the whole body, and so is the completion's text."""

    never_accepts: frozenset[str] = frozenset()
    wire_names: Mapping[str, Sequence[str]] = {}
    quota_headers: Mapping[Literal["requests", "tokens"], tuple[str, str]] = {}

    def encode(self, request: ChatRequest) -> bytes:
        return request.messages[0].content.encode()

    def decode(self, body: bytes) -> Completion | None:
        reply = msgspec.json.decode(body)
        return None if isinstance(reply, dict) and "error" in reply else Completion(body.decode())

    def respell(self, sent: bytes, error_text: str) -> bool:
        return False


class RewardClient:
    """Its completion's text is an `Assessment` in JSON. The first reply settles the protocol."""

    def __init__(
        self,
        api: Api,
        protocols: Sequence[Protocol],
        settings: Settings,
        connect: Callable[[Api], ChatModel],
    ) -> None:
        self._url = api.url
        self._settings = settings
        self._writer = TextWriter(settings)
        self._routes = {each.path: connect(_at(api, each.path)) for each in protocols}
        self._candidates = protocols
        self._protocol: Protocol | None = None
        self._finding = anyio.Lock(fast_acquire=True)
        self._thread = anyio.CapacityLimiter(1)

    async def complete(self, request: ChatRequest) -> Completion:
        if self._protocol is None:
            async with self._finding:
                if self._protocol is None:
                    return await self._first(request.messages)
        return await self._score(self._protocol, request.messages)

    async def _first(self, messages: Sequence[Message]) -> Completion:
        """A refusal may be about the row, so it is a short text that tells the protocols apart."""
        likeliest = self._candidates[0]
        try:
            completion = await self._score(likeliest, messages)
        except Fault as fault:
            if fault.kind not in _OTHER_PROTOCOL:
                raise
            self._protocol = await self._probe(fault)
            if self._protocol is likeliest and not self._settings.max_length:
                raise
            return await self._score(self._protocol, messages)
        self._protocol = likeliest
        return completion

    async def _probe(self, first: Fault) -> Protocol:
        for protocol in self._candidates:
            text = Text(_PROBE, None if protocol.applies_template else _PROBE[0].content)
            try:
                await self._post(protocol, text)
            except Fault as fault:
                if fault.kind not in _OTHER_PROTOCOL:
                    raise
            else:
                return protocol
        said = str(first).partition("; the address is")[0]
        routes, address = ", ".join(self._routes), without_credentials(self._url)
        raise Fault(first.kind, f"{address} scores nothing at {routes}: {said}")

    async def _score(self, protocol: Protocol, messages: Sequence[Message]) -> Completion:
        settings, text = self._settings, Text(messages)
        if not protocol.applies_template or settings.force_chat_template or settings.tokenizer:
            text = await in_thread(self._write, protocol, messages, limiter=self._thread)
        text, outputs, tokens = await self._post_to_fit(protocol, text)
        if not math.isfinite(score := chosen_output(outputs, settings.head_output)):
            raise Fault("unusable", f"the score is not a number: {score}")
        setup = {
            "model_type": "Seq. Classifier",
            "device": f"a server ({protocol.name})",
            "chat_template": text.template,
        }
        detail: dict[str, Any] = {"setup": setup}
        if text.ids or text.cut_to:
            detail["truncated"] = True
        return Completion(_json(Assessment([score], detail)), usage=Usage(tokens, cost=0.0))

    def _write(self, protocol: Protocol, messages: Sequence[Message]) -> Text:
        return self._writer.write(messages, needs_template=not protocol.takes_pairs)

    async def _post_to_fit(self, protocol: Protocol, text: Text) -> tuple[Text, list[float], int]:
        """No server says whether it cut a text, so it may cut only one that has proved too long."""
        if (most := self._settings.max_length) and protocol.can_cut:
            for cut_to in (most, SERVERS_LIMIT):
                try:
                    outputs, tokens = await self._post(protocol, text)
                except Fault as fault:
                    if fault.kind != "rejected" or self._protocol is None:
                        raise
                else:
                    if text.cut_to or text.ids or tokens <= most:
                        return text, outputs, tokens
                text = replace(text, cut_to=cut_to)
        return text, *await self._post(protocol, text)

    async def _post(self, protocol: Protocol, text: Text) -> tuple[list[float], int]:
        """The model's outputs, and the tokens that it read if the server says."""
        body = Message("body", _json(protocol.request(text, self._settings)))
        answer = (await self._routes[protocol.path].complete(ChatRequest([body]))).text
        try:
            reply = msgspec.json.decode(answer)
            outputs = msgspec.convert(protocol.outputs(reply), list[float])
        except InputError:
            raise
        except (LookupError, TypeError, ValueError):
            outputs = []
        if not outputs:
            raise Fault("unusable", f"the reply of {protocol.path} holds no score")
        return outputs, _tokens_in(reply)


def _at(api: Api, path: str) -> Api:
    address = urlsplit(api.url)
    return replace(api, url=address._replace(path=address.path + path).geturl())


def _tokens_in(reply: Any) -> int:
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        return int((reply.get("usage") or reply["meta_info"])["prompt_tokens"])
    return 0


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
