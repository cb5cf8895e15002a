"""The records that pass between a benchmark, the scheduler and the run's folder."""

import time
from collections.abc import Mapping
from typing import Any, Generic, Literal, TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

T = TypeVar("T")

Status = Literal["scored", "unreadable", "truncated", "error", "not_run"]


class Usage(Struct, frozen=True, gc=False):
    """Cached and reasoning tokens are parts of the two totals. `cost` is in dollars, or unknown."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    cost: float | None = None

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            None if self.cost is None or other.cost is None else self.cost + other.cost,
        )


FREE = Usage(cost=0.0)


class Item(Struct, Generic[T], frozen=True):
    """One unit of work. When `data` has changed, a resumed run evaluates the item again."""

    id: str
    data: T
    attempt: int = 1
    subset: str | None = None
    group: str | None = None
    task: object = None
    """The part of `data` that runs must share to be compared, if `data` also holds the answer."""
    origin: str = ""
    """Where the item was read, for messages."""
    redo: bool = False
    """Evaluate it even if the folder has its result."""
    metadata: Mapping[str, Any] = {}
    """JSON values that `summarize` sees on the item's result, even if the item failed."""
    key: str = ""
    """Set by the engine if the id is only a row's number: a digest of the item's task."""

    @property
    def known_as(self) -> str:
        """A name that stays the same when rows move. Seed any draw with this, and not with `id`."""
        return self.key or self.id


class Artefacts(Struct, frozen=True):
    """Files that replace one directory of the run's folder. Their names are relative to that."""

    directory: str
    files: Mapping[str, bytes]


class Outcome(Struct, frozen=True, kw_only=True):
    """What a benchmark makes of one item."""

    score: float | None = 0.0
    """An item that is not `scored` earns 0. If that is a grader's failure, give `None`."""
    status: Status = "scored"
    reference_score: float | None = None
    detail: Any = field(default_factory=dict)
    error: str | None = None
    artefacts: Artefacts | None = None


class _Identity(Struct, frozen=True, gc=False):
    id: str
    attempt: int
    input: str
    subset: str | None
    group: str | None


class ItemHeader(_Identity, frozen=True, kw_only=True, omit_defaults=True):
    """A line of `items.jsonl`: an item that the run set out to evaluate when it last started."""

    metadata: dict[str, Any] = {}
    key: str = ""

    @property
    def task(self) -> str:
        """The first half of `input` names the question, and the second half all of the data."""
        return self.input[:16]


class Result(ItemHeader, frozen=True, gc=True):
    """A line of `results.jsonl`."""

    status: Status
    score: float | None
    reference_score: float | None
    usage: Usage
    detail: dict[str, Any]
    error: str | None
    finished_at: float | None
    """For a result that was made from saved replies alone, when the last of those came."""
    resumed: bool = False
    """In a stream, the result comes from the folder and cost nothing this time."""
    refused: bool = False
    """The error is that the server will never take this item's request as it stands."""


def not_run(item: ItemHeader) -> Result:
    head = (item.id, item.attempt, item.input, item.subset, item.group)
    return Result(
        *head, "not_run", None, None, FREE, {}, None, None, metadata=item.metadata, key=item.key
    )


def failed(item: ItemHeader, error: str) -> Result:
    return replace(not_run(item), status="error", error=error, finished_at=round(time.time(), 3))


class Estimate(Struct, frozen=True):
    """A figure with its 95% interval."""

    value: float
    low: float
    high: float


class Counts(Struct):
    scored: int = 0
    unreadable: int = 0
    truncated: int = 0
    error: int = 0
    not_run: int = 0
    planned: int = 0


class Scores(Struct, frozen=True, kw_only=True):
    """What a benchmark makes of all its results. The first metric is its headline."""

    metrics: dict[str, Estimate] = {}
    subsets: dict[str, Estimate] = {}
    reference_metrics: dict[str, Estimate] = {}
    reference_subsets: dict[str, Estimate] = {}
    audit: dict[str, Estimate] = {}
    """How a judge behaved, apart from whether it was right."""
    notes: list[str] = []
    detail: dict[str, Any] = {}


class Decision(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a stopping rule found. The run's items are then only those that the rule counted."""

    rule: Literal["precision", "gate", "race"]
    outcome: Literal[
        "reached", "passed", "failed", "won", "tied", "dropped", "undecided", "unfinished"
    ]
    """`undecided`: the items ran out first. `unfinished`: a race was cut short, and can go on."""
    items: int
    total: int
    """The items in the whole data set, of which the decision speaks."""
    reason: str
    """One sentence for a reader. It is also among the summary's notes."""
    metric: str
    estimate: Estimate | None = None
    """The headline, with an interval that allows for the stop. `None` if every item counted."""
    difference: Estimate | None = None
    """The headline less that of the earlier run, or of the cell that this one was dropped by."""
    baseline: str | None = None
    """A digest of the earlier run's figures, as another run may come to have its folder."""
    by: str | None = None
    """The cell of the race that was surely better."""
    cell: str | None = None
    """This run's own name in its race."""
    race: str | None = None
    """The same for all the cells of one race."""


class Stop(Struct, frozen=True):
    """Why a run ended before all its items were evaluated."""

    kind: Literal["interrupted", "budget", "server", "replies", "mistake", "other"]
    """`replies`: most were cut off or empty. `mistake`: in an option, a row or a benchmark."""
    reason: str


class Summary(Scores, frozen=True, kw_only=True):
    """The content of `summary.json`."""

    benchmark: str
    counts: Counts
    usage: Usage
    skipped: dict[str, int] = {}
    """Rows that never became items, by reason."""
    errors: dict[str, int] = {}
    """The commonest messages among the items whose status is `error`."""
    unscored: int = 0
    """How many items have no score, because a grader or a server failed or they never ran."""
    rows_left: bool = False
    """The rows could be read only once, and the run stopped before their end."""
    decision: Decision | None = None
    """Set if the run had a stopping rule, and was not interrupted before the rule's end."""
    stopped: Stop | None = None
    reused: int = 0
    """How many of the results come from an earlier start of the run, or from its replies."""
    reused_since: float | None = None
    """The Unix time of the oldest of those."""
    refused: int = 0
    """How many of the errors are items whose request the server will never take."""
    refusals_accepted: bool = False
    """The run has `accept_refused`, so those errors do not keep it from being complete."""

    @property
    def complete(self) -> bool:
        is_cut_short = self.rows_left or (self.decision and self.decision.outcome == "unfinished")
        errors = self.counts.error - (self.refused if self.refusals_accepted else 0)
        return not (errors or self.counts.not_run or is_cut_short)

    @property
    def read_nothing(self) -> bool:
        """There were replies, and none could be read. The figures then say nothing of a model."""
        counts = self.counts
        return not counts.scored and bool(
            counts.unreadable or self.unscored == counts.truncated > 0
        )


class Progress:
    """A run's counters. Those of items include the results that a resumed run found."""

    def __init__(self) -> None:
        self.planned: int | None = None
        """The number of items, unless the rows can be read only once."""
        self.done = 0
        self.errors = 0
        self.tokens = 0
        self.cost: float | None = 0.0
        """The dollars that the finished items cost, or `None` if a price is unknown."""
        self.in_flight = 0
        self.retries = 0
        self.throttled = 0
        """How many requests the provider has refused for their rate."""
        self._waits: dict[str, float] = {}  # the models that are away, and when each is given up
        self._resumed = self._calls = 0
        self._dollars = 0.0  # of the calls, whether or not their items have finished
        self._ahead: Progress | None = None  # of a pass that only has the answers written
        self._started: float | None = None
        self._ended: float | None = None

    def __repr__(self) -> str:
        counters = (f"{name}={value}" for name, value in vars(self).items() if name[0] != "_")
        return f"Progress({', '.join(counters)})"

    @property
    def _rate(self) -> float:
        """Items a second, not counting those that the folder already had."""
        if self._started is None:
            return 0.0
        elapsed = (self._ended or time.monotonic()) - self._started
        return (self.done - self._resumed) / max(elapsed, 1e-3)

    def _start(self) -> None:
        self._started = self._started or time.monotonic()

    def _end(self) -> None:
        self._ended = time.monotonic()

    def _add_call(self, cost: float | None) -> None:
        self._calls += 1
        self._dollars += cost or 0.0

    def _add(self, result: Result, *, is_resumed: bool = False) -> None:
        usage = result.usage
        self.done += 1
        self._resumed += is_resumed
        self.errors += result.status == "error"
        self.tokens += usage.input_tokens + usage.output_tokens
        self.cost = None if self.cost is None or usage.cost is None else self.cost + usage.cost
