"""The services that `Benchmark.evaluate` may call."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from engine.api.models import Assessment, ChatRequest, Completion, Conversations
from engine.api.python import Python
from engine.api.sandbox import Sandbox

T = TypeVar("T")


class Ports(ABC):
    """One item's models, sandbox and CPU pool. Only those that `needs` named can be used."""

    __slots__ = ()

    @abstractmethod
    async def complete(self, request: ChatRequest, member: int = 0) -> Completion:
        """Ask one of the chat models. Asking the same again is a new, independent call."""

    @property
    @abstractmethod
    def cheapest_first(self) -> Sequence[int]:
        """The numbers of the models in `Needs.chat`, in the order of their prices."""

    async def score(self, conversations: Conversations) -> list[float]:
        """The reward model's score for each of this item's candidates."""
        return (await self.assess(conversations)).scores

    @abstractmethod
    async def assess(self, conversations: Conversations) -> Assessment:
        """As `score`, with whatever else the model reports."""

    @abstractmethod
    async def compute(
        self, function: Callable[..., T], *arguments: Any, timeout: float | None = None
    ) -> T:
        """Run a pure, CPU-bound function without holding up the event loop.

        With a `timeout`, it runs in a worker process, and has that many seconds from its start
        and 4 GiB of memory. Past either, the process is killed and this raises `OverLimit`.
        """

    @property
    @abstractmethod
    def sandbox(self) -> Sandbox:
        """Starts throwaway containers."""

    @property
    @abstractmethod
    def python(self) -> Python:
        """Runs short Python programs in warm sandboxes."""
