"""The interfaces of chat models and reward models, with their requests and replies."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct
from msgspec.structs import asdict

from engine.api.reasoning import Split, open_marker, split
from engine.api.records import Usage
from engine.scheduling.gpus import GpuShare

Finish = Literal["stop", "length", "refusal"]

DEFAULT_CAP = 8192
"""The token limit. It has room for most models to think, and is within what most servers take."""


class Message(Struct, frozen=True, gc=False, omit_defaults=True):
    """One turn of a conversation. A new field needs a default, as `ChatRequest` explains."""

    role: str
    content: str


Conversations = Sequence[Sequence[Message]]


class ChatRequest(Struct, frozen=True, omit_defaults=True):
    """A parameter left at `None` is not sent.

    A recorded call's key is a digest of its request. Fields at their defaults are left out of
    that, so a new field with a default leaves the keys in existing folders valid.
    """

    messages: Sequence[Message]
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    reasoning_effort: str | None = None
    json_schema: Mapping[str, Any] | None = None
    optional: tuple[str, ...] = ()
    """Parameters that are only preferences, to be left out where a model refuses them."""
    top_logprobs: int | None = None
    """Ask for this many of the likeliest tokens at each position of the reply."""
    extra_body: Mapping[str, Any] | None = None
    """More fields for the request's body, in the server's own terms."""


class TokenLogprobs(Struct, frozen=True):
    """A generated token, and the likeliest tokens at its position, with natural logarithms."""

    token: str
    logprob: float
    top: dict[str, float] = {}


class Completion(Struct, frozen=True):
    text: str
    """The content as it came, think tags included."""
    finish: Finish = "stop"
    reasoning: str = ""
    usage: Usage = Usage()
    dropped: tuple[str, ...] = ()
    """The optional parameters that the model was asked without."""
    logprobs: tuple[TokenLogprobs, ...] = ()
    """One for each generated token, if `top_logprobs` asked and the server gave them."""
    model: str = ""
    """The model that answered, as the server names it."""
    cache_write_tokens: int = 0
    """The part of `usage.input_tokens` that was written to the provider's cache, at a premium."""
    hour_cache_tokens: int = 0
    """The part of those that is kept for an hour, at a higher one."""
    tier: str = ""
    """The kind of service that answered, such as `priority` or `flex`, if the provider says."""
    blocked: str = ""
    """The server's message, if its filter refused the request."""

    @property
    def answer(self) -> str:
        """The text with any reasoning set aside."""
        return split_reply(self).answer


class _ReadCompletion(Completion, frozen=True):
    """A reply whose answer depends on more than its text: on the prompt, the model or an option."""

    found: str = ""

    @property
    def answer(self) -> str:
        return self.found


def split_reply(reply: Completion, end: str | None = None, prompt: str = "") -> Split:
    is_rest = bool(reply.reasoning or reply.usage.reasoning_tokens)
    return split(reply.text, end, prompt, is_rest=is_rest)


def with_answer(reply: Completion, answer: str) -> Completion:
    return reply if answer == reply.answer else _ReadCompletion(**asdict(reply), found=answer)


def saved_reply(
    text: str, prompt: str = "", end: str | None = None, finish: Finish = "stop"
) -> Completion:
    """A response from a file, read as a model's reply to `prompt` would be.

    `end` is the user's own marker for the end of reasoning. A prompt that ends in an opening
    marker has begun the reasoning.
    """
    found = split(open_marker(prompt) + text, end, prompt)
    if found.opened and not found.closed:
        finish = "length"
    is_still_thinking = end and finish == "length" and not found.closed
    return with_answer(Completion(text, finish), "" if is_still_thinking else found.answer)


class ChatModel(Protocol):
    async def complete(self, request: ChatRequest) -> Completion: ...


class Assessment(Struct, frozen=True):
    """A score for each of an item's candidates, and what the model says of how it got them."""

    scores: list[float]
    detail: dict[str, Any] = {}


class RewardModel(Protocol):
    """Scores a conversation that ends in the answer.

    A model that must see an item's candidates together may also have
    `async def score_together(self, conversations) -> Sequence[float]`, which is then used instead.
    """

    async def score(self, messages: Sequence[Message]) -> float: ...


class JointRewardModel(Protocol):
    async def score_together(
        self, conversations: Conversations
    ) -> Sequence[float] | Assessment: ...


class Provider(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A server that speaks one of the wire protocols, with its own limits."""

    api: Literal["openai", "openai-responses", "anthropic"] = "openai"
    base_url: str | Sequence[str] | None = None
    """Several addresses are replicas, which hold the same models."""
    api_key_env: str | None = None
    n_concurrent: int | None = None
    rpm: float | None = None
    tpm: float | None = None
    price: str | Sequence[float] | None = None
    """For each of its models, in dollars per million tokens, written as a run's `price` is."""
    extra_body: Mapping[str, Any] | None = None
    """Fields to add to each request. A run's own `extra_body` is laid over them."""
    client: Any = None
    """The caller's own async SDK client, which then supplies the address and credentials."""


class ModelSpec(Struct, frozen=True, kw_only=True):
    """What a model plug-in is asked to open.

    The plug-in checks it at once, and returns an async context manager that yields the model.
    That is entered only if there is work, so weights and GPUs are taken there. A model's
    `in_hand` attribute, if it has one, is how many items it wants to be given at a time.
    """

    name: str
    settings: Mapping[str, Any]
    gpus: GpuShare
    base_url: str | None = None
    provider: Provider | None = None
