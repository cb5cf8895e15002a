"""What a run would send and cost, found by evaluating its items against models that say nothing."""

from contextlib import ExitStack, aclosing
from pathlib import Path
from typing import TypeVar

import anyio
from msgspec import Struct

from engine import intake, options, plugins
from engine.benchmark import Benchmark
from engine.calls.budget import most_input_tokens
from engine.calls.members import Member
from engine.calls.senders import Record
from engine.data import Data
from engine.evaluator import Evaluator
from engine.models import ChatRequest, Completion
from engine.ports import OpenChat, Outlets
from engine.records import Result, Selected, Usage
from engine.shared import Shared
from engine.storage.journal import Call, Journal
from engine.storage.manifest import Manifest
from engine.storage.saved import SavedRun
from engine.wiring import Wiring

N = TypeVar("N", int, float)

_BYTES_PER_TOKEN = 4
_FEWEST_BYTES_PER_TOKEN = 2


class Forecast(Struct):
    """The low cost is for prompts alone; the high one, for dense text and replies at the cap."""

    items: int = 0
    requests: int = 0
    input_tokens: int = 0
    max_output_tokens: int | None = 0
    cost_low: float | None = 0.0
    cost_high: float | None = 0.0

    def __add__(self, other: "Forecast") -> "Forecast":
        return Forecast(
            self.items + other.items,
            self.requests + other.requests,
            self.input_tokens + other.input_tokens,
            _plus(self.max_output_tokens, other.max_output_tokens),
            _plus(self.cost_low, other.cost_low),
            _plus(self.cost_high, other.cost_high),
        )


def _plus(a: N | None, b: N | None) -> N | None:
    return None if a is None or b is None else a + b


class _Counter:
    def __init__(self, member: Member) -> None:
        self._member = member
        self.total = Forecast()

    async def send(self, key: str, request: ChatRequest, record: Record) -> Completion:
        size, cap, price = most_input_tokens(request), request.max_tokens, self._member.price
        one = Forecast(0, 1, size // _BYTES_PER_TOKEN, cap)
        if not self._member.local:
            one.cost_low = price.of(Usage(one.input_tokens)) if price else None
            most = Usage(size // _FEWEST_BYTES_PER_TOKEN, cap or 0)
            one.cost_high = price.of(most) if price and cap else None
        self.total += one
        return Completion("")


class _Earlier(Journal):
    """What the folder already has, which need not be paid for again."""

    def __init__(self, saved: SavedRun) -> None:
        self._results, self._calls = saved.results(), saved.calls()

    def earlier_result(self, item: Selected) -> Result | None:
        return self._results.get(item)

    def earlier_call(self, key: str) -> Call | None:
        return self._calls.get(key)


async def forecast(benchmark: Benchmark, shared: Shared, out: Path) -> Forecast:
    with ExitStack() as resources:
        wiring = await anyio.to_thread.run_sync(Wiring, benchmark, shared, resources)
        journal = await anyio.to_thread.run_sync(_open_earlier, benchmark, out, resources)
        counters = [_Counter(member) for member in wiring.members]
        chat = [
            OpenChat(m.name, m.endpoint, c) for m, c in zip(wiring.members, counters, strict=True)
        ]
        evaluator = Evaluator(
            benchmark, Outlets(journal=journal, reusable=wiring.reusable, chat=chat)
        )
        total, roll, data = Forecast(), intake.Roll(), Data()
        async with aclosing(intake.read_items(benchmark, data)) as items:
            async for item in items:
                head = intake.selected(item)
                roll.add(item)
                if not intake.standing(item, head, journal):
                    total.items += 1
                    if chat:
                        await evaluator.evaluate(item, head)
        roll.refuse_if_empty(data)
        return sum((counter.total for counter in counters), total)


def _open_earlier(benchmark: Benchmark, out: Path, resources: ExitStack) -> Journal:
    if not (out / "run.json").exists():
        return Journal()
    saved = resources.enter_context(SavedRun(out))
    name = plugins.name_of("benchmarks", type(benchmark))
    now = Manifest(
        benchmark=name, options=options.recorded(benchmark), identity=benchmark.identity()
    )
    now.carry_on_from(saved.manifest, out)
    return _Earlier(saved)
