"""What a run would send and cost, found by evaluating its items against models that say nothing."""

from collections import Counter
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import ExitStack, aclosing
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct

from engine.api.benchmark import Benchmark
from engine.api.models import ChatRequest, Completion, Message, RewardModel
from engine.api.records import Item, ItemHeader, Result, Usage
from engine.calls.billing import most_input_tokens
from engine.calls.members import Member
from engine.calls.senders import Record, Sender
from engine.datasets.rows import Data
from engine.running import intake
from engine.running.answers import SharedAnswers
from engine.running.evaluation import LocalEvaluator
from engine.running.ports import PortBuilder
from engine.running.resources import Resources
from engine.running.resuming import manifest_for
from engine.running.setup import Setup
from engine.scheduling.task_pool import TaskPool
from engine.storage.folder import SavedRun
from engine.storage.journal import Call, Journal
from engine.storage.manifest import Manifest
from engine.threads import in_thread

N = TypeVar("N", int, float)

_BYTES_PER_TOKEN = 4
_FEWEST_BYTES_PER_TOKEN = 2
_MOST_CALLS_READ = 10_000
USUAL_REPLY, USUAL_THOUGHTFUL_REPLY = 200, 1000
"""The tokens assumed where no earlier reply shows more; the second, with a reasoning effort."""


class Forecast(Struct):
    """The low cost is for prompts alone; the high one, for dense text and replies at the cap."""

    items: int = 0
    requests: int = 0
    input_tokens: int = 0
    max_output_tokens: int | None = 0
    cost_low: float | None = 0.0
    cost_high: float | None = 0.0
    cost_likely: float | None = 0.0
    likely_output_tokens: int = 0
    requests_guessed: int = 0
    """How many of the requests are to models with no earlier reply to go by."""

    def __add__(self, other: "Forecast") -> "Forecast":
        return Forecast(
            self.items + other.items,
            self.requests + other.requests,
            self.input_tokens + other.input_tokens,
            _plus(self.max_output_tokens, other.max_output_tokens),
            _plus(self.cost_low, other.cost_low),
            _plus(self.cost_high, other.cost_high),
            _plus(self.cost_likely, other.cost_likely),
            self.likely_output_tokens + other.likely_output_tokens,
            self.requests_guessed + other.requests_guessed,
        )


def _plus(a: N | None, b: N | None) -> N | None:
    return None if a is None or b is None else a + b


class _Counter:
    def __init__(self, member: Member, mean_reply: int | None) -> None:
        self._member = member
        self._mean_reply = mean_reply
        self.total = Forecast()

    async def send(self, key: str, request: ChatRequest, record: Record) -> Completion:
        size, cap, price = most_input_tokens(request), request.max_tokens, self._member.price
        one = Forecast(0, 1, size // _BYTES_PER_TOKEN, cap)
        one.likely_output_tokens = self._mean_reply or _usual_reply(request)
        one.requests_guessed = int(not self._mean_reply)
        if not self._member.local:
            one.cost_low = price.of(Usage(one.input_tokens)) if price else None
            likely = Usage(one.input_tokens, one.likely_output_tokens)
            one.cost_likely = price.of(likely) if price else None
            most = Usage(size // _FEWEST_BYTES_PER_TOKEN, max(cap or 0, likely.output_tokens))
            one.cost_high = price.of(most) if price and cap else None
        self.total += one
        record(reply := Completion(""))  # so that another run of the sweep does not count it too
        return reply


def _usual_reply(request: ChatRequest) -> int:
    thinks = request.reasoning_effort not in (None, "none", "minimal")
    usual = USUAL_THOUGHTFUL_REPLY if thinks else USUAL_REPLY
    return min(usual, request.max_tokens or usual)


def _mean_replies(*folders: Path | None) -> dict[str, int]:
    """Each model's mean number of tokens in a reply, over the calls that these runs have made."""
    tokens, replies = Counter[str](), Counter[str]()
    for folder in folders:
        if folder and (folder / "run.json").exists():
            with SavedRun(folder) as saved:
                for call in islice(saved.scan_calls(), _MOST_CALLS_READ):
                    if call.reply and call.reply.usage.output_tokens:
                        tokens[call.model] += call.reply.usage.output_tokens
                        replies[call.model] += 1
    return {model: round(tokens[model] / count) for model, count in replies.items()}


class _Earlier(Journal):
    """What the folder already has, which need not be paid for again."""

    def __init__(self, saved: SavedRun, manifest: Manifest) -> None:
        self._outdated = saved.outdated(manifest)
        self._results, self._calls = saved.results(), saved.calls()

    def earlier_result(self, item: ItemHeader) -> Result | None:
        result = self._results.get(item)
        return None if result is None or result in self._outdated else result

    def earlier_call(self, key: str) -> Call | None:
        return self._calls.get(key)


class _Zero:
    async def score(self, messages: Sequence[Message]) -> float:
        return 0.0


class _CountingPortBuilder(PortBuilder):
    def __init__(
        self, setup: Setup, mean_replies: Mapping[str, int], answers: SharedAnswers
    ) -> None:
        super().__init__(setup.needs, setup.members, setup.resources, None)
        self._answers = answers
        self.counters = [
            _Counter(member, mean_replies.get(member.name)) for member in setup.members
        ]

    async def _chat(self, number: int, member: Member) -> Sender:
        return self.counters[number]

    async def _reward(self) -> RewardModel:
        return _Zero()


async def forecast(
    benchmark: Benchmark, resources: Resources, out: Path, answers: SharedAnswers
) -> Forecast:
    setup = await in_thread(Setup, benchmark, resources)
    mean_replies = await in_thread(_mean_replies, out, setup.options.reuse)
    builder, total = _CountingPortBuilder(setup, mean_replies, answers), Forecast()
    with ExitStack() as stack:
        manifest = await in_thread(manifest_for, setup, out)
        journal = await in_thread(_open_earlier, manifest, out, stack)
        await answers.join(setup.members, manifest, out)
        reusable = await in_thread(setup.open_reusable, stack)
        reader = intake.reading_as(setup.benchmark, manifest)
        async with (
            builder.open(journal, reusable) as opened,
            aclosing(_pending(reader, journal, total)) as pending,
        ):
            # Empty replies may well trip a benchmark up, which says nothing of a real run.
            evaluator = LocalEvaluator(setup.benchmark, opened, quiet=True)

            async def count_calls(entry: tuple[Item[Any], ItemHeader]) -> None:
                if opened.chat:
                    await evaluator.evaluate(*entry)

            await TaskPool(opened.concurrency).map(pending, count_calls)
    return sum((counter.total for counter in builder.counters), total)


async def _pending(
    benchmark: Benchmark, journal: Journal, total: Forecast
) -> AsyncGenerator[tuple[Item[Any], ItemHeader], None]:
    seen, data = intake.SeenIds(), Data()
    read = intake.read_items
    if intake.is_shuffled(benchmark):
        from engine.running.stopping.jobs import read_sample as read
    async with aclosing(read(benchmark, data)) as items:
        async for item in items:
            head = intake.header_of(item)
            seen.add(item)
            earlier = intake.usable_result(item, head, journal)
            if not (earlier and benchmark._is_reusable(earlier)):
                total.items += 1
                yield item, head
    seen.refuse_if_empty(data)


def _open_earlier(manifest: Manifest, out: Path, stack: ExitStack) -> Journal:
    if not (out / "run.json").exists():
        return Journal()
    saved = stack.enter_context(SavedRun(out))
    manifest.resume_from(saved.manifest, out)
    return _Earlier(saved, manifest)
