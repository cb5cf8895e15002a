"""What a run would send and cost, found by evaluating its items against models that say nothing."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from engine.api.benchmark import Benchmark
from engine.api.contract import check_benchmark
from engine.api.models import ChatRequest, Completion, Message
from engine.api.records import Usage
from engine.calls.billing import most_input_tokens
from engine.calls.control import RunControl
from engine.calls.members import Member
from engine.calls.senders import Record
from engine.running.backends import open_offline
from engine.running.context import Context
from engine.running.executor import evaluate_all, unfinished
from engine.running.plan import Plan, make_plan
from engine.running.resources import Resources
from engine.running.run import Group, open_reusable
from engine.running.sources import source_for
from engine.running.spool import Entries
from engine.storage.folder import SavedRun, Store, is_run
from engine.storage.log import Log
from engine.storage.results import ITEMS, RESULTS
from engine.threads import in_thread

N = TypeVar("N", int, float)

_BYTES_PER_TOKEN = 4
_FEWEST_BYTES_PER_TOKEN = 2
_MOST_CALLS_READ = 10_000
USUAL_REPLY, USUAL_THOUGHTFUL_REPLY = 200, 1000
"""The tokens assumed where no earlier reply shows more; the second, with a reasoning effort."""
_STAND_IN = Completion("?")
"""Not blank, as that would end a conversation whose later turns must be counted too."""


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
        return record(_STAND_IN)  # so that another run of the sweep does not count it too


def _usual_reply(request: ChatRequest) -> int:
    thinks = request.reasoning_effort not in (None, "none", "minimal")
    usual = USUAL_THOUGHTFUL_REPLY if thinks else USUAL_REPLY
    return min(usual, request.max_tokens or usual)


def _mean_replies(*folders: Path | None) -> dict[str, int]:
    """Each model's mean number of tokens in a reply, over the calls that these runs have made."""
    tokens, replies = Counter[str](), Counter[str]()
    for folder in folders:
        if folder and is_run(folder):
            with SavedRun(folder) as saved:
                for call in islice(saved.calls.scan(), _MOST_CALLS_READ):
                    if call.reply and call.reply.usage.output_tokens:
                        tokens[call.model] += call.reply.usage.output_tokens
                        replies[call.model] += 1
    return {model: round(tokens[model] / count) for model, count in replies.items()}


class _Zero:
    async def score(self, messages: Sequence[Message]) -> float:
        return 0.0


async def forecast(benchmark: Benchmark, resources: Resources, out: Path, group: Group) -> Forecast:
    check_benchmark(benchmark)
    plan = await in_thread(
        lambda: make_plan(
            benchmark,
            resources,
            out,
            draws_by_id=group.draws_by_id,
            is_dry=True,
            is_in_suite=bool(group.checkpoints),
        )
    )
    mean_replies = await in_thread(_mean_replies, out, plan.options.reuse)
    counters = [_Counter(member, mean_replies.get(member.name)) for member in plan.members]
    control, total = RunControl(), Forecast()
    await group.answers.join(plan.members, plan.manifest, out)
    with ExitStack() as stack:
        source = stack.enter_context(closing(source_for(plan)))
        await source.check(selection := stack.enter_context(closing(Log.temporary())), None)
        if plan.has_rule:
            from engine.running.stopping.stopper import Stopper

            await Stopper(plan, control).join(source)  # which checks the rule's options
        store = stack.enter_context(await in_thread(_as_if_resumed, plan, out, selection))
        reusable = await open_reusable(plan, stack)
        context = Context(plan, control, store, reusable=reusable, answers=group.answers)

        async def counted() -> Entries:
            async for entry in unfinished(context, source.entries(store), lambda _: None):
                total.items += 1
                if counters:
                    yield entry

        # Such replies may well trip a benchmark up, which says nothing of a real run.
        backend = partial(open_offline, senders=counters, reward=_Zero(), quiet=True)
        await evaluate_all(context, backend, counted(), lambda _: None)
    if control.cause:
        raise control.cause
    return sum((counter.total for counter in counters), total)


def _as_if_resumed(plan: Plan, out: Path, selection: Log) -> Store:
    """What the folder already has, which need not be paid for again."""
    if not is_run(out):
        return Store(plan.manifest, {ITEMS: selection})
    saved = SavedRun(out, logs := {ITEMS: selection})
    if saved.manifest.made_by != plan.manifest.made_by:
        logs[RESULTS] = Log()
    saved.manifest = plan.manifest
    return saved
