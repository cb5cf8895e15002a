"""One attempt at a chat request over HTTP: encoding it, and reading the reply or the error."""

import errno
import json
import os
import re
from functools import partial
from time import monotonic
from urllib.parse import urljoin

import msgspec
from msgspec.structs import replace

from engine.api.models import ChatModel, ChatRequest, Completion, Message
from engine.calls.caps import SMALLER_CAP, CapFitter
from engine.calls.faults import SYSTEM_ROLE, ErrorReply, seconds_until
from engine.calls.streams import EventReader, StreamPolicy
from engine.calls.wire import Api, Fault, Reply, Transport
from engine.scheduling.limiter import ModelQuota
from engine.scheduling.rates import AnnouncedQuota
from engine.text import redact

_ASKS_FOR_A_FIELD = re.compile(r"enable_thinking|(parameter|field).{1,60}must be set", re.I)
_LONGEST_RESET = 60.0


class AdaptiveCodec:
    """Speaks to one model, and remembers which preferences it refuses."""

    def __init__(self, api: Api) -> None:
        self._codec = api.codec
        self._url = api.url
        self._secrets = api.secrets
        self._refused = set(api.codec.never_accepts)
        self._has_no_system_role = False
        self._has_answered = False
        self._caps = CapFitter()

    def write(self, request: ChatRequest) -> tuple[ChatRequest, bytes]:
        """The request as it will be sent, and its bytes."""
        if self._refused:
            request = _without(request, self._refused)
        if self._caps.has_learnt:
            request = self._caps.fit(request)
        if self._has_no_system_role:
            request = _without_system_role(request)
        return request, self._codec.encode(request)

    def read(
        self, reply: Reply, request: ChatRequest, sent: bytes, *, has_begun: bool = False
    ) -> Completion:
        """Raise `Fault` unless the reply is the model's answer. `has_begun`: some text came."""
        if reply.status < 300 and (completion := self._decode(reply.body)):
            dropped = [name for name in request.optional if getattr(request, name, None) is None]
            if self._caps.has_learnt and "max_tokens" in request.optional:
                dropped.append(SMALLER_CAP)
            self._has_answered = True
            return replace(completion, dropped=tuple(dropped)) if dropped else completion
        error_reply = ErrorReply(reply, request)
        if error_reply.is_cut_off:
            return Completion("", "length")
        # A reply that was blocked part of the way is billed, at a cost that we are not told.
        if error_reply.is_filtered and (has_begun or error_reply.has_usage):
            return Completion("", "refusal", blocked=str(error_reply.fault(self.redact)))
        raise self._fault(error_reply, request, sent)

    def redact(self, text: str) -> str:
        return redact(text, self._secrets)

    def _decode(self, body: bytes) -> Completion | None:
        try:
            return self._codec.decode(body)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            pass
        # A model that stops inside a character leaves half of it. It is paid for: keep the rest.
        try:
            mended = json.dumps(json.loads(body.decode(errors="replace")), ensure_ascii=False)
            return self._codec.decode(mended.encode(errors="replace"))
        except (ValueError, msgspec.DecodeError, RecursionError):
            return None

    def _fault(self, error_reply: ErrorReply, request: ChatRequest, sent: bytes) -> Fault:
        fault = error_reply.fault(self.redact)
        if error_reply.status in (404, 405):
            advice = "" if "/v1" in self._url else ", and most base URLs end in /v1"
            return Fault(fault.kind, f"{fault}; the address is {self.redact(self._url)}{advice}")
        if fault.kind != "rejected":
            return fault
        if error_reply.refuses_system_role and request.messages[0].role == "system":
            self._has_no_system_role = True
            return Fault("adapted", str(fault))
        if self._codec.respell(sent, error_reply.text):
            return Fault("adapted", str(fault))
        if smaller := self._caps.after_refusal(request, error_reply.text):
            return Fault("adapted", str(fault), instead=replace(request, max_tokens=smaller))
        if fault.is_too_large:
            return fault
        if (field := self._refused_field(request, error_reply.text)) is not None:
            return Fault("fatal", f"the model does not accept `{field}` from `extra_body`: {fault}")
        said = error_reply.text.lower()
        for name, spellings in self._codec.wire_names.items():
            if getattr(request, name) is not None and any(each in said for each in spellings):
                return self._parameter_fault(name, request, fault)
        if _ASKS_FOR_A_FIELD.search(error_reply.text):
            return Fault(fault.kind, f"{fault}; --extra-body adds fields to each request")
        return fault

    def _refused_field(self, request: ChatRequest, error: str) -> str | None:
        """Every request has the same extra fields, so they are not at fault once one has passed."""
        fields = () if self._has_answered else request.extra_body or ()
        return next((name for name in fields if re.search(rf"\b{re.escape(name)}\b", error)), None)

    def _parameter_fault(self, name: str, request: ChatRequest, fault: Fault) -> Fault:
        # A cap can be too large for one prompt's context and right for every other.
        is_about_this_prompt = name == "max_tokens"
        if name not in request.optional:
            advice = f"the model does not accept this `{name}`: {fault}"
            return fault if is_about_this_prompt or self._has_answered else Fault("fatal", advice)
        if not is_about_this_prompt:
            self._refused.add(name)
        return Fault("adapted", str(fault), instead=_without(request, {name}))


def _without(request: ChatRequest, refused: set[str]) -> ChatRequest:
    """The request less those of the refused parameters that are only preferences."""
    return replace(request, **dict.fromkeys(refused.intersection(request.optional)))


def _without_system_role(request: ChatRequest) -> ChatRequest:
    """The request with its system prompt at the head of the first user turn."""
    system, *rest = request.messages
    if system.role != "system":
        return request
    joined = [system.content, rest.pop(0).content] if rest and rest[0].role == "user" else []
    text = "\n\n".join(filter(None, joined or [system.content]))
    messages = [Message("user", text), *rest]
    return replace(request, messages=messages, optional=(*request.optional, SYSTEM_ROLE))


def connect(api: Api, transport: Transport, quota: ModelQuota, timeout: float) -> ChatModel:
    """The model at one server. Each of its calls is one attempt, and raises `Fault`."""
    plain = partial(HttpChat, transport=transport, quota=quota, timeout=timeout)
    return api.client_over(plain) if api.client_over else plain(api)


class HttpChat:
    """A `ChatModel` that raises `Fault`, and tells its quota what the headers announce."""

    def __init__(self, api: Api, transport: Transport, quota: ModelQuota, timeout: float) -> None:
        self._api = api
        self._codec = AdaptiveCodec(api)
        self._transport = transport
        self._timeout = timeout
        self._streams = StreamPolicy(api.stream_format, api.stream)
        self._quota = quota
        self._request_headers = api.codec.quota_headers.get("requests")
        self._token_headers = api.codec.quota_headers.get("tokens")

    async def complete(self, request: ChatRequest) -> Completion:
        request, body = self._codec.write(request)
        requests, tokens = self._quota.requests, self._quota.tokens
        requests_then, tokens_then = requests.taken, tokens.taken
        streams, sent_at = self._streams, monotonic()
        reply, stream = await self._post(body, fields := streams.fields(request.max_tokens))
        if reply.status >= 300 and (other := streams.alternative(fields, reply)) is not None:
            reply, stream = await self._post(body, other)
            if reply.status < 300:
                streams.accepted(other)
        _note_quota(reply, self._request_headers, requests, requests_then, sent_at)
        _note_quota(reply, self._token_headers, tokens, tokens_then, sent_at)
        was_stream, has_begun = stream is not None, stream is not None and stream.has_text
        try:
            completion = self._codec.read(reply, request, body, has_begun=has_begun)
        except Fault as fault:
            fault.reached_the_model |= has_begun
            raise self._explained(fault, reply, was_stream, monotonic() - sent_at) from None
        streams.answered(monotonic() - sent_at, was_stream=was_stream, reply=completion)
        return completion

    async def _post(self, body: bytes, stream_fields: bytes) -> tuple[Reply, EventReader | None]:
        """The whole reply, and its reader if it came as a stream."""
        api, reader, sent_at = self._api, None, monotonic()
        if stream_fields and api.stream_format:
            body = b"%b%b}" % (body[:-1], stream_fields)
            reader = EventReader(api.stream_format, self._timeout)
        try:
            reply = await self._transport.post(api.url, api.headers, body, self._timeout, reader)
        except Fault as fault:
            # Some servers drop the connection after the last event, and the reply is paid for.
            if reader and (whole := reader.finish()) and reader.has_events:
                return Reply(200, lambda name: None, whole), reader
            if os.strerror(errno.EMFILE) in str(fault):
                raise Fault("no_socket", "too many open files; raise `ulimit -n`") from None
            if not reader and fault.kind in ("broken", "timeout"):
                self._streams.was_cut(monotonic() - sent_at)
            raise Fault(fault.kind, self._codec.redact(str(fault))) from None
        if reader is None and api.stream_format and reply.body.startswith((b"data:", b"event:")):
            (reader := EventReader(api.stream_format)).feed(reply.body)  # it streams unasked
        if reader is None:
            return reply, None
        if reply.status >= 300:
            return replace(reply, body=reader.error_body()), None
        if (whole := reader.finish()) is None:
            self._streams.ended_early()
            raise Fault("broken", "the stream ended before the reply did")
        return Reply(reply.status, reply.header, whole), reader if reader.has_events else None

    def _explained(self, fault: Fault, reply: Reply, was_stream: bool, seconds: float) -> Fault:
        if 300 <= reply.status < 400 and (location := reply.header("location")):
            # Following it would hand the key to whichever server is named.
            moved = self._codec.redact(urljoin(self._api.url, location))
            return Fault("fatal", f"the server redirects to {moved}; correct the base URL")
        if advice := self._api.advice.get(fault.kind):
            return Fault(fault.kind, f"{fault}; {advice}")
        # The tokens before the error may be billed.
        if was_stream and fault.policy.is_own_failure:
            return Fault("broken", str(fault))
        self._streams.was_cut(seconds, reply.status)
        return fault


def _note_quota(
    reply: Reply, names: tuple[str, str] | None, quota: AnnouncedQuota, taken: float, sent_at: float
) -> None:
    """`taken` is how much of the quota had been used when the request was sent."""
    # Azure has been seen to send -1.
    if not (names and (left := reply.header(names[0])) and left.isdecimal()):
        return
    if wait := seconds_until(when := reply.header(names[1])):
        # A duration was measured when the request arrived, however long the answer took.
        start = monotonic() if ":" in (when or "") else sent_at
        quota.announce(int(left), start + min(wait, _LONGEST_RESET), taken)
