"""Requests to bytes, and replies to completions or faults, however they travel."""

import json

import msgspec
from msgspec.structs import replace

from engine.calls.faults import Complaint
from engine.calls.wire import Api, Fault, Reply
from engine.models import ChatRequest, Completion
from engine.records import FREE
from engine.secrets import redact


class Translator:
    """Speaks to one model, and remembers which preferences it refuses."""

    def __init__(self, api: Api) -> None:
        self._codec = api.codec
        self._url = api.url
        self._secrets = api.secrets
        self._refused = set(api.codec.never_accepts)

    def write(self, request: ChatRequest) -> tuple[ChatRequest, bytes]:
        """The request as it will be sent, and its bytes."""
        if self._refused:
            request = _without(request, self._refused)
        return request, self._codec.encode(request)

    def read(self, reply: Reply, request: ChatRequest, sent: bytes) -> Completion:
        """Raise `Fault` unless the reply is the model's answer."""
        if reply.status < 300 and (completion := self._decode(reply.body)):
            dropped = [name for name in request.optional if getattr(request, name) is None]
            return replace(completion, dropped=tuple(dropped)) if dropped else completion
        complaint = Complaint(reply)
        if complaint.is_filtered:
            return Completion("", "refusal", usage=FREE)
        raise self._fault(complaint, request, sent)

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

    def _fault(self, complaint: Complaint, request: ChatRequest, sent: bytes) -> Fault:
        fault = complaint.fault(self.redact)
        if complaint.status in (404, 405):
            advice = "" if "/v1" in self._url else ", and most base URLs end in /v1"
            return Fault(fault.kind, f"{fault}; the address is {self.redact(self._url)}{advice}")
        if fault.kind != "rejected":
            return fault
        if self._codec.respell(sent, complaint.text):
            return Fault("adapted", str(fault))
        for name, spellings in self._codec.wire_names.items():
            if getattr(request, name) is not None and any(s in complaint.text for s in spellings):
                return self._parameter_fault(name, request, fault)
        return fault

    def _parameter_fault(self, name: str, request: ChatRequest, fault: Fault) -> Fault:
        # A cap can be too large for one prompt's context and right for every other.
        is_about_this_prompt = name == "max_tokens"
        if name not in request.optional:
            advice = f"the model does not accept this `{name}`: {fault}"
            return fault if is_about_this_prompt else Fault("fatal", advice)
        if not is_about_this_prompt:
            self._refused.add(name)
        return Fault("adapted", str(fault), instead=_without(request, {name}))


def _without(request: ChatRequest, refused: set[str]) -> ChatRequest:
    """The request less those of the refused parameters that are only preferences."""
    return replace(request, **dict.fromkeys(refused.intersection(request.optional)))
