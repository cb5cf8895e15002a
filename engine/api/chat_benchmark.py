"""The options that every benchmark with chat models shares."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from engine.api.benchmark import Benchmark, Needs
from engine.api.extra_body import read_extra_body
from engine.api.models import DEFAULT_CAP, ChatModel, ChatRequest, Message
from engine.api.options import Count, Natural, NotNegative, Option, Positive, label, masked
from engine.errors import InputError

WAIT_FOR_SERVER = 300.0
"""For commands and batches, which are often left to themselves. The library waits less."""
WAITING = Option(
    f"Seconds to wait for a server that has gone down (default: {WAIT_FOR_SERVER:g}).", "operation"
)

_SAMPLING = ("max_tokens", "temperature", "top_p", "reasoning_effort")


class ChatBenchmark(Benchmark, kw_only=True, frozen=True):
    """A benchmark that calls chat models, and so has limits, retries, prices and batches."""

    model: Annotated[
        str | ChatModel | Sequence[str | ChatModel],
        Option("PROVIDER/NAME. For a judge, several vote together.", written=str | list[str]),
    ] = ()
    base_url: Annotated[
        str | Sequence[str] | None,
        Option(
            "Any compatible server's address. Several are replicas of one model.",
            "input",
            written=str | list[str] | None,
        ),
    ] = None
    max_tokens: Annotated[
        Count | None,
        Option(f"A reply's token limit, reasoning included (default: {DEFAULT_CAP}).", "scoring"),
    ] = None
    temperature: Annotated[NotNegative | None, Option("Sampling temperature.")] = None
    top_p: Annotated[Positive | None, Option("Nucleus sampling's share.")] = None
    reasoning_effort: Annotated[str | None, Option("Such as low, medium or high.")] = None
    extra_body: Annotated[
        str | Mapping[str, Any] | None,
        Option(
            "More fields for each request, as JSON.",
            written=str | dict[str, Any] | None,
            may_hold_secrets=True,
        ),
    ] = None
    reasoning_end: Annotated[
        str | None, Option("The text that ends reasoning, if it is not a known one.", "scoring")
    ] = None
    allow_truncated: Annotated[
        bool, Option("Go on even if most early replies are cut off or empty.", "operation")
    ] = False

    rpm: Annotated[Positive | None, Option("Requests a minute, per endpoint.", "operation")] = None
    tpm: Annotated[Positive | None, Option("Tokens a minute, per endpoint.", "operation")] = None
    timeout: Annotated[Positive, Option("Seconds that a server may be silent.", "operation")] = (
        600.0
    )
    stream: Annotated[
        bool | None,
        Option("Ask for replies as streams (default: if they may be long).", "operation"),
    ] = None
    max_retries: Annotated[Natural, Option("Retries of one failing call.", "operation")] = 10
    wait_for_server: Annotated[
        NotNegative | None,
        WAITING,
    ] = None
    accept_refused: Annotated[
        bool, Option("Finish although the server will never take some rows.", "operation")
    ] = False

    price: Annotated[
        str | tuple[float, ...] | None,
        Option("IN,OUT in dollars per million tokens, or IN,OUT,CACHED,CACHE_WRITE.", "operation"),
    ] = None
    max_cost: Annotated[
        Positive | None, Option("Dollars to spend at most, resumes included.", "operation")
    ] = None
    batch: Annotated[bool, Option("Use the provider's batch API.", "operation")] = False
    reuse: Annotated[
        Path | None, Option("Take identical calls from this earlier run.", "operation")
    ] = None

    force_local: Annotated[bool, Option("Load the whole name as a Hub id, in vLLM.")] = False
    chat_template: Annotated[str | None, Option("A local model's named chat template.")] = None
    trust_remote_code: Annotated[
        bool, Option("Let a local model run its own code.", "operation")
    ] = False
    num_gpus: Annotated[Count, Option("GPUs for a local model.", "operation")] = 1
    vllm_gpu_util: Annotated[Positive, Option("vLLM's share of GPU memory.", "operation")] = 0.9

    @cached_property
    def members(self) -> tuple[str | ChatModel, ...]:
        """The models, in the order that `Ports.complete` numbers them."""
        if isinstance(self.model, Sequence) and not isinstance(self.model, str):
            return tuple(self.model)
        return (self.model,)

    @cached_property
    def member_names(self) -> tuple[str, ...]:
        return tuple(map(label, self.members))

    def needs(self) -> Needs:
        hardware = ("num_gpus", "vllm_gpu_util", "trust_remote_code")
        return Needs(
            chat=self.members,
            settings={"chat_template": self.chat_template, "seed": self.seed},
            hardware={name: getattr(self, name) for name in hardware},
        )

    def identity(self) -> dict[str, Any]:
        identity = {**super().identity(), "model": list(self.member_names)}
        if self.extra_body is not None:
            # However its JSON was spaced.
            identity["extra_body"] = masked(read_extra_body(self.extra_body) or None)
        return identity

    @cached_property
    def reasoning_marker(self) -> str | None:
        """`reasoning_end`, with a typed backslash and `n` read as a newline."""
        if self.reasoning_end is not None and not self.reasoning_end.strip():
            raise InputError("`reasoning_end` is the text that ends reasoning, and cannot be blank")
        return self.reasoning_end and self.reasoning_end.replace("\\n", "\n")

    @cached_property
    def _sampling(self) -> Mapping[str, Any]:
        return {name: value for name in _SAMPLING if (value := getattr(self, name)) is not None}

    def request(self, messages: Sequence[Message], **preferred: Any) -> ChatRequest:
        """A request with the user's sampling options, and the benchmark's where there are none."""
        optional = tuple(name for name in preferred if name not in self._sampling)
        return ChatRequest(messages, **{**preferred, **self._sampling}, optional=optional)
