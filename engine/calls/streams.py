"""Decides when to ask for a reply as a stream, and reads its server-sent events.

A stream keeps a connection from going silent, so that no proxy cuts a long reply. Its events are
put together into the body that the server would otherwise have sent, and the codec reads that.
"""

import math
import re
from collections.abc import Iterable
from time import monotonic

from engine.api.models import Completion
from engine.calls.wire import MAX_REPLY, Assembler, Fault, Reply, StreamFormat

_PARSE_EVERY = 2**14  # bytes; parsing many events at once is several times cheaper
_CHECKS_PER_TIMEOUT = 4
_LONGEST_THINKING = 3600.0
_SHORT_CAP = 1024
_QUICK_SECONDS = 1.0
_SLOW_SECONDS = 10.0
_ENOUGH_QUICK_REPLIES = 256
_GATEWAY_TIMEOUTS = (408, 502, 504, 524)
_REFUSALS = (400, 403, 422, 501)

_DATA = re.compile(rb"^(?:data|error): ?(.*)", re.MULTILINE)
_LAST_EVENTS = (b"[DONE]\n\n", b"[DONE]\r\n\r\n", b'"message_stop"}\n\n')
_IS_JSON = re.compile(rb"\s*[{\[<]")  # or a gateway's page of HTML
_ABOUT_STREAMS = re.compile(rb"(?<!up)(?<!down)stream", re.IGNORECASE)
_KEEP_ALIVE = re.compile(rb'"type": ?"(?:ping|keepalive)"')


class EventReader:
    """The sink of one reply. A body that is not a stream of events passes through unchanged.

    Events renew the `timeout` only while they bring words, which is checked a few times in each.
    """

    __slots__ = ("_assembler", "_check_at", "_chunks", "_format", "_interval", "_size", "_words")

    def __init__(self, stream_format: StreamFormat, timeout: float = math.inf) -> None:
        self._interval = timeout / _CHECKS_PER_TIMEOUT
        self._check_at = monotonic() + self._interval
        self._words = 0
        self._format = stream_format
        self._assembler: Assembler | None = None
        self._chunks: list[bytes] = []
        self._size = 0

    @property
    def has_events(self) -> bool:
        return self._assembler is not None

    @property
    def has_text(self) -> bool:
        """Whether the events that have been parsed hold some of the model's words."""
        return bool(self._assembler and self._assembler.size)

    @property
    def has_ended(self) -> bool:
        return bool(self._chunks) and self._chunks[-1].endswith(_LAST_EVENTS)

    def feed(self, chunk: bytes) -> bool:
        self._chunks.append(chunk)
        self._size += len(chunk)
        if self._size > _PARSE_EVERY:
            self._parse_whole_events(chunk)
        if (now := monotonic()) > self._check_at:
            return self._has_new_words(chunk) or self._is_thinking(now)
        # Comments and pings keep a connection open, but may go on after the model has hung.
        return b"data:" in chunk and not (len(chunk) < 80 and _KEEP_ALIVE.search(chunk))

    def finish(self) -> bytes | None:
        """The whole body, or `None` if the stream ended early."""
        text = b"".join(self._chunks)
        if not self._assembler and (
            text[:1] == b"{" or _IS_JSON.match(text) or not _DATA.search(text)
        ):
            return text
        self._chunks = []
        return self._add(text).body()

    def error_body(self) -> bytes:
        """The body of a reply with an error status, which some servers write as one event."""
        text = b"".join(self._chunks)
        return text if _IS_JSON.match(text) else next(reversed(_DATA.findall(text)), text)

    def _is_thinking(self, now: float) -> bool:
        is_thinking = bool(self._assembler and self._assembler.is_thinking)
        return is_thinking and now - self._check_at < _LONGEST_THINKING

    def _has_new_words(self, last: bytes) -> bool:
        """Until there are some, this is asked of every chunk."""
        if self.has_ended:
            return True
        if self._size:
            self._parse_whole_events(last)
        if not self._assembler or self._assembler.size <= self._words:
            return False
        self._words, self._check_at = self._assembler.size, monotonic() + self._interval
        return True

    def _parse_whole_events(self, last: bytes) -> None:
        if self._size > MAX_REPLY or (self._assembler and self._assembler.size > MAX_REPLY):
            raise Fault.too_large()
        if b"\n" not in last or not (self._assembler or self._is_stream()):
            return
        whole, _, rest = _with_newlines(b"".join(self._chunks)).rpartition(b"\n\n")
        self._chunks, self._size = [rest], len(rest)
        self._add(whole)

    def _is_stream(self) -> bool:
        return not _IS_JSON.match(next((chunk for chunk in self._chunks if chunk.strip()), b"{"))

    def _add(self, text: bytes) -> Assembler:
        self._assembler = self._assembler or self._format.assembler()
        self._assembler.add(_payloads(_with_newlines(text).removeprefix(b"\xef\xbb\xbf")))
        return self._assembler


def _with_newlines(text: bytes) -> bytes:
    return text.replace(b"\r\n", b"\n") if b"\r" in text else text


def _payloads(text: bytes) -> Iterable[bytes]:
    lines: list[bytes] = _DATA.findall(text)
    if all(line.endswith((b"}", b"]")) and line.startswith((b"{", b"[")) for line in lines):
        return lines
    # The format lets one event's data span several lines.
    return filter(None, (b"\n".join(_DATA.findall(event)).strip() for event in text.split(b"\n\n")))


class StreamPolicy:
    """Whether one model's requests ask for streams. `asked` is the user's choice, if any.

    Without one, they do unless replies are capped short or have all been quick, or the server
    has shown that it cannot stream, or leaves out the usage when it does.
    """

    def __init__(self, stream_format: StreamFormat | None, asked: bool | None) -> None:
        self.format = stream_format
        self._asked = asked if stream_format else False
        self._learnt: bool | None = None
        self._is_refused = False
        self._with_usage = True
        self._has_streamed = self._has_streamed_usage = False
        self._quick_replies = 0

    def fields(self, max_tokens: int | None) -> bytes:
        """What to add to the request's body, which is nothing if it is not to be streamed."""
        wanted = self._learnt if self._asked is None else self._asked
        if wanted is None:
            is_short = max_tokens is not None and max_tokens <= _SHORT_CAP
            wanted = not is_short and self._quick_replies < _ENOUGH_QUICK_REPLIES
        return self._fields(wanted)

    def alternative(self, sent: bytes, reply: Reply) -> bytes | None:
        """The fields to try instead, if the reply may be a refusal of those that were sent."""
        if (
            not self.format
            or reply.status not in _REFUSALS
            or not _ABOUT_STREAMS.search(reply.body)
        ):
            return None
        if self._has_streamed and sent:
            return None
        if sent != (bare := self.format.fields) and sent and b"stream_options" in reply.body:
            return bare
        return self._fields(not sent) if self._asked is None else None

    def accepted(self, fields: bytes) -> None:
        """The server took these after refusing others, which shows what the refusal was about."""
        assert self.format
        self._with_usage = self._with_usage and fields != self.format.fields
        self._learnt, self._is_refused = bool(fields), not fields

    def answered(self, seconds: float, *, was_stream: bool, reply: Completion) -> None:
        self._has_streamed |= was_stream
        self._has_streamed_usage |= was_stream and reply.usage.output_tokens > 0
        self._quick_replies = self._quick_replies + 1 if seconds < _QUICK_SECONDS else 0
        if was_stream and reply.text and not self._has_streamed_usage and self._learnt is None:
            self._learnt = False  # so that later calls have their cost
        elif seconds > _SLOW_SECONDS and self._learnt is None and self._has_streamed:
            self._learnt = True

    def ended_early(self) -> None:
        """A server whose streams never come to a proper end may still give whole replies."""
        if not self._has_streamed and self._learnt is None:
            self._learnt = False

    def was_cut(self, seconds: float, status: int | None = None) -> None:
        """A request that was not streamed got no reply, perhaps because it was silent too long."""
        is_cut = seconds > _QUICK_SECONDS and status in (None, *_GATEWAY_TIMEOUTS)
        if is_cut and not self._is_refused:
            self._learnt = True

    def _fields(self, wanted: bool) -> bytes:
        if not (wanted and self.format):
            return b""
        return self.format.fields + (self.format.usage_fields if self._with_usage else b"")
