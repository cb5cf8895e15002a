"""What a remote provider supplies: an address and a codec, used over a transport."""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct

from engine.api.models import ChatModel, ChatRequest, Completion
from engine.calls.policy import POLICIES, FaultKind, Policy

MAX_REPLY = 32 * 2**20
CONNECT_TIMEOUT = 5.0
IDLE_TIMEOUT = 4.0  # under the 5 s after which uvicorn, and so vLLM, closes an idle connection
LINGER = 1.0
USER_AGENT = "async-eval-engine"


class Fault(Exception):
    """One attempt's failure."""

    def __init__(
        self,
        kind: FaultKind,
        message: str,
        *,
        wait: float | None = None,
        instead: ChatRequest | None = None,
        is_too_large: bool = False,
        reached_the_model: bool = False,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.wait = wait
        self.instead = instead
        self.is_too_large = is_too_large
        self.reached_the_model = reached_the_model

    @property
    def policy(self) -> Policy:
        return POLICIES[self.kind]

    @property
    def may_be_billed(self) -> bool:
        return self.reached_the_model or self.policy.may_be_billed

    @classmethod
    def timed_out(cls, timeout: float) -> "Fault":
        return cls("timeout", f"no reply within {timeout:g} s")

    @classmethod
    def too_large(cls) -> "Fault":
        return cls("unusable", f"the reply is over the limit of {MAX_REPLY >> 20} MiB")


class Reply(Struct, frozen=True):
    status: int
    header: Callable[[str], str | None]
    body: bytes


class Sink(Protocol):
    @property
    def has_ended(self) -> bool:
        """The last event has come, so the end of the body is awaited only for `LINGER` seconds."""

    def feed(self, chunk: bytes) -> bool:
        """Take the next part of a body, and say whether it shows that the model is at work."""


class Assembler(Protocol):
    """Puts one reply's streamed events together."""

    size: int
    """About how many bytes it is holding. It grows with the model's words, and only with them."""
    is_thinking: bool
    """The model is at work on words that are not sent, so only pings show that it is alive."""

    def add(self, payloads: Iterable[bytes]) -> None: ...

    def body(self) -> bytes | None:
        """What the server would have sent without streaming, or `None` if events are missing."""


class StreamFormat(Struct, frozen=True):
    """How a protocol streams. The fields are JSON text, to be added at the end of a body."""

    assembler: Callable[[], Assembler]
    fields: bytes
    usage_fields: bytes = b""


class Transport(Protocol):
    async def post(
        self,
        url: str,
        headers: Mapping[str, str],
        body: bytes,
        timeout: float,
        sink: Sink | None = None,
    ) -> Reply:
        """Raise `Fault` if no whole reply of at most `MAX_REPLY` bytes comes in time.

        With a `sink`, the body goes there as it arrives, and each sign of work renews the timeout.
        """

    async def aclose(self) -> None: ...


class Codec(Protocol):
    """One wire protocol, for one model."""

    never_accepts: frozenset[str]
    """Parameters to leave out from the start, if they are only preferences."""
    wire_names: Mapping[str, Sequence[str]]
    """For each parameter that can be left out, how an error would refer to it."""
    quota_headers: Mapping[Literal["requests", "tokens"], tuple[str, str]]
    """The headers that say what remains, and when it resets."""

    def encode(self, request: ChatRequest) -> bytes: ...

    def decode(self, body: bytes) -> Completion | None:
        """`None` means that the body holds an error or nothing, whatever its status said."""

    def respell(self, sent: bytes, error_text: str) -> bool:
        """Learn another spelling from a refusal, and say whether the request is worth resending."""


class BatchApi(Protocol):
    """A provider's batch API. Every method raises `Fault`."""

    max_requests: int
    max_bytes: int

    async def submit(self, lines: Sequence[tuple[str, bytes]], tag: str) -> str:
        """Submit keys and request bodies, and return the batch's id."""

    async def find(self, tag: str, since: float, size: int) -> list[str]:
        """The batches that could be one whose submission may or may not have got through."""

    async def has_ended(self, batch_id: str) -> bool: ...

    def replies(self, batch_id: str) -> AsyncIterator[tuple[str, Reply]]: ...

    async def aclose(self) -> None: ...


class Api(Struct, frozen=True, kw_only=True):
    url: str
    headers: Mapping[str, str]
    codec: Codec
    stream_format: StreamFormat | None = None
    stream: bool | None = None
    """Whether to ask for streams, if the user has said."""
    secrets: Sequence[str] = ()
    missing_key: str | None = None
    """The variable that must be set before anything can be sent."""
    listed_as: str | None = None
    """The provider's name in the price library."""
    advice: Mapping[FaultKind, str] = {}
    """What may mend a fault of each kind."""
    models_url: str = ""
    """Where a server that is not the provider's own lists its models."""
    keeps_limit: bool = False
    """The provider's documents say that the token limit covers reasoning."""
    client: Any = None
    batches: "Callable[[Api], BatchApi] | None" = None
    client_over: "Callable[[Callable[[Api], ChatModel]], ChatModel] | None" = None
    """For a protocol with several routes: makes the model, given a way to connect to each."""
