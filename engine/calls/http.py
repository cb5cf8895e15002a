"""One attempt at a chat request over HTTP."""

from time import monotonic

from engine.calls.faults import seconds_until
from engine.calls.translator import Translator
from engine.calls.wire import Api, Fault, Reply, Transport
from engine.models import ChatRequest, Completion
from engine.scheduling.gate import Lane

_LONGEST_RESET = 60.0


class HttpChat:
    """A `ChatModel` that raises `Fault`, and tells its lane what the headers announce."""

    def __init__(self, api: Api, transport: Transport, lane: Lane, timeout: float) -> None:
        self._api = api
        self._translator = Translator(api)
        self._transport = transport
        self._timeout = timeout
        self._quotas = [
            (getattr(lane, unit), *names) for unit, names in api.codec.quota_headers.items()
        ]

    async def complete(self, request: ChatRequest) -> Completion:
        request, body = self._translator.write(request)
        taken = [allowance.taken for allowance, _, _ in self._quotas]
        sent_at = monotonic()
        try:
            reply = await self._transport.post(
                self._api.url, self._api.headers, body, self._timeout
            )
        except Fault as fault:
            raise Fault(fault.kind, self._translator.redact(str(fault))) from None
        self._note_quota(reply, taken, sent_at)
        return self._translator.read(reply, request, body)

    def _note_quota(self, reply: Reply, taken: list[float], sent_at: float) -> None:
        for (allowance, remaining, reset), taken_then in zip(self._quotas, taken, strict=True):
            left = reply.header(remaining)
            # Azure has been seen to send -1.
            if left and left.isdecimal() and (wait := seconds_until(when := reply.header(reset))):
                # A duration was measured when the request arrived, however long the answer took.
                start = monotonic() if ":" in (when or "") else sent_at
                allowance.announce(int(left), start + min(wait, _LONGEST_RESET), taken_then)
