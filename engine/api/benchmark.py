"""What a benchmark is: options, and three methods that know nothing of scheduling."""

from __future__ import annotations

from collections.abc import (
    AsyncIterator,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeVar

from msgspec import Struct

from engine.api import options
from engine.api.models import ChatModel, RewardModel
from engine.api.options import Count, Fraction, Option
from engine.api.positional import KeepsPositions
from engine.api.records import Item, Outcome, Result, Scores, Summary
from engine.datasets.columns import Columns
from engine.datasets.rows import Data, Dataset

if TYPE_CHECKING:
    from engine.api.ports import Ports

T = TypeVar("T")

STOPPING_OPTIONS = ("precision", "against", "max_drop", "min_score")


class Needs(Struct, frozen=True, kw_only=True):
    """The ports that `evaluate` will use, so that all are checked before anything is spent."""

    chat: Sequence[str | ChatModel | Benchmark] = ()
    """Names or objects. A `ChatBenchmark` stands for its one model, with its own options."""
    reward: str | RewardModel | None = None
    sandbox: str | None = None
    compute: bool = False
    settings: Mapping[str, Any] = {}
    """For adapters: whatever can change a reply, such as a dtype or a chat template."""
    hardware: Mapping[str, Any] = {}
    """For adapters: whatever cannot, such as a number of GPUs."""


class FinishedRun(Struct, frozen=True):
    """What `write_files` is given. Results and items come in the order of the data set."""

    folder: Path | None
    summary: Summary
    results: Iterable[Result]
    items: Callable[[], Iterator[Item[Any]]]
    """Reads the items again. It yields nothing if the data set could be read only once."""


class Benchmark(Struct, kw_only=True, frozen=True, dict=True, metaclass=KeepsPositions):
    """Subclass this, declare options as fields, and write `items`, `evaluate` and `summarize`."""

    dataset: Annotated[
        Dataset | None,
        Option("A Hub id, or a JSONL, JSON, CSV or Parquet file.", "input", written=str | None),
    ] = None
    columns: Annotated[
        Columns | None,
        Option(
            "Read your columns under our names, such as id=uid prompt=question.",
            "input",
            written=list[str] | dict[str, str] | None,
        ),
    ] = None
    limit: Annotated[Count | None, Option("Evaluate only the first N.", "operation")] = None
    seed: Annotated[int, Option("Decides every draw, such as where an answer is placed.")] = 0
    keep_inputs: Annotated[
        bool, Option("Copy the rows and the prompts into the run's folder.", "operation")
    ] = True
    shuffle: Annotated[
        bool, Option("Go in a seeded random order; with --limit, a random sample.", "operation")
    ] = False
    precision: Annotated[
        Fraction | None,
        Option("Stop once the headline is known to within this, such as 0.02.", "operation"),
    ] = None
    against: Annotated[
        Path | None, Option("An earlier run's folder, for the gate of --max-drop.", "operation")
    ] = None
    max_drop: Annotated[
        Fraction | None,
        Option("Stop once a larger drop is found (exit 1) or ruled out.", "operation"),
    ] = None
    min_score: Annotated[
        Fraction | None,
        Option("Stop once the headline is surely below this (exit 1), or not.", "operation"),
    ] = None

    def items(self, data: Data) -> AsyncIterator[Item[Any]]:
        """Yield the items, the same on every pass. Raise `InputError` for a bad row."""
        raise NotImplementedError

    async def evaluate(self, item: Item[Any], ports: Ports) -> Outcome:
        """Given the same replies, this must make the same calls and reach the same outcome."""
        raise NotImplementedError

    def summarize(self, results: Iterable[Result]) -> Scores:
        """Score a run, in a worker thread.

        `results` can be iterated repeatedly. It holds every planned item in order, those that
        were never evaluated as `not_run`.
        """
        raise NotImplementedError

    def needs(self) -> Needs:
        """Called first, in a worker thread: the place to refuse options that do not go together."""
        return Needs()

    def identity(self) -> dict[str, Any]:
        """What may not change when a run is resumed. Add a digest of any prompt."""
        return options.recorded(self, "identity")

    def write_files(self, run: FinishedRun) -> None:
        """Write or publish files of your own. It runs in a worker thread, after `summarize`."""

    # What follows is not public. It is how the built-in benchmarks stand in for their originals.

    _later_options: ClassVar[Iterable[str]] = (
        "columns",
        "keep_inputs",
        "shuffle",
        *STOPPING_OPTIONS,
    )
    """The options that this class gained after its first release, whose names may be in use."""

    _without_flags: ClassVar[Collection[str]] = ()
    """Shared options and limits that can do nothing here, and that the command does not offer."""

    _hidden_flags: ClassVar[Collection[str]] = ()
    """Those that do nothing here, but were released: accepted, and left out of `--help`."""

    _help_sections: ClassVar[Mapping[str, Collection[str]]] = {}
    """Options that `--help` lists under these headings, and not where it otherwise would."""

    _engine_flags: ClassVar[Mapping[str, str]] = {}
    """The original tool's spellings of the engine's own limits."""

    _leaves_items_unchanged: ClassVar[bool] = False
    """`evaluate` changes no item's data, so `write_files` may be given the same objects."""

    _reads_more_than_released: ClassVar[bool] = False
    """`items` reads more of a row than in release 0.1, unless `Data._as_released` is set."""

    @classmethod
    def _options_in(cls, config: Path) -> dict[str, Any] | None:
        """The options in a `--config` file, if it is of the original tool's own kind."""
        return None

    def _limited(self, items: AsyncIterator[Item[Any]], limit: int) -> AsyncIterator[Item[Any]]:
        return first(items, limit)

    def _is_reusable(self, result: Result) -> bool:
        """Whether a resumed run keeps this earlier result, or evaluates its item again."""
        return True

    @staticmethod
    def _subsets_of(result: Result) -> dict[str, float | None]:
        """The summary's subsets that a result counts in, each with what the item earned there."""
        return {result.subset: result.score} if result.subset else {}

    @staticmethod
    def _unclipped_score(result: Result) -> float | None:
        """What the item adds to the headline, which unlike its `score` may be below 0."""
        return result.score

    def _why_not_a_mean(self) -> str | None:
        """The reason that stopping rules cannot apply to this benchmark, if it knows of one."""
        return None

    def _reward_row(self, row: dict[str, Any]) -> Mapping[str, Any] | None:
        """A trainer's row as `items` reads it, or `None` if this reward is not for that row."""
        return row

    def _reward_of(self, result: Result) -> float | None:
        """What a trainer is given. A row that was not scored has no reward."""
        return result.score if result.status == "scored" else None

    def _default_folder(self) -> Path | None:
        """Where the command line keeps the run without `--out`, if not under `runs/`."""
        return None


async def first(items: AsyncIterator[T], count: int) -> AsyncIterator[T]:
    async for item in items:
        yield item
        if not (count := count - 1):
            return
