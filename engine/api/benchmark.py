"""What a benchmark is: options, and a few methods that know nothing of scheduling."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import (
    AsyncIterator,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from msgspec import Struct

from engine.api import options
from engine.api.descriptions import (
    Answered,
    Description,
    RunDescription,
    answered,
    describe_plainly,
)
from engine.api.models import ChatModel, RewardModel
from engine.api.options import Count, Fraction, Option
from engine.api.python import PythonSpec
from engine.api.records import Item, Outcome, Result, Scores, Summary
from engine.api.stats import Sample, weighted
from engine.datasets.columns import Columns
from engine.datasets.rows import Data, Dataset
from engine.errors import InputError

if TYPE_CHECKING:
    from engine.api.ports import Ports

STOPPING_OPTIONS = ("precision", "against", "max_drop", "min_score")


class Responder(Struct, frozen=True):
    """A model that writes the responses which the other models grade."""

    options: Any
    """A `ChatBenchmark` with its name and its own options, so that no grader's crosses over."""
    prefix: str
    """The start of the names under which the user gives those options, such as `generate_`."""


class Needs(Struct, frozen=True, kw_only=True):
    """The ports that `evaluate` will use, so that all are checked before anything is spent."""

    chat: Sequence[str | ChatModel] = ()
    own_options: Mapping[int, Responder] = {}
    """By their numbers, those in `chat` that take options of their own, and none of the run's."""
    responder: Responder | None = None
    """Its number in `Ports.complete` is the one after those of `chat`."""
    reward: str | RewardModel | None = None
    sandbox: str | None = None
    python: PythonSpec | None = None
    compute: bool = False
    settings: Mapping[str, Any] = {}
    """For adapters: whatever can change a reply, such as a dtype or a chat template."""
    hardware: Mapping[str, Any] = {}
    """For adapters: whatever cannot, such as a number of GPUs."""


class Weighting(Struct, frozen=True, kw_only=True):
    """How the headline weighs the items' scores. By default, every item weighs the same."""

    by_group: bool = False
    """Every group weighs the same, whatever its size. An item's attempts are one group."""
    subsets: Mapping[str | None, float] | None = None
    """Or else, the weight of each subset's mean. A subset that is left out weighs nothing."""

    def parts(self, subsets: Mapping[str | None, Sample]) -> list[tuple[Sample, float]]:
        """The samples whose weighted mean is the headline."""
        if (weights := self.subsets) is not None:
            return [(each, weights[name]) for name, each in subsets.items() if weights.get(name)]
        if not (self.by_group and subsets):
            return [(each, len(each)) for each in subsets.values()]
        groups, means = defaultdict[int, Sample](Sample), Sample()
        for each in subsets.values():
            for cluster, score in zip(each.clusters, each.values, strict=True):
                groups[cluster].add(score)
        for group in groups.values():
            means.add(group.mean)
        return [(means, 1.0)]


class CommandLine(Struct, frozen=True, kw_only=True):
    """How `engine run` offers a benchmark's options."""

    without: Collection[str] = ()
    """Shared options and limits that can do nothing here, and so get no flag."""
    sections: Mapping[str, Collection[str]] = {}
    """Headings of `--help`, each with the options that are listed under it. `*` is a wildcard."""
    aliases: Mapping[str, str] = {}
    """More flags for the engine's own limits, such as `{"--num_threads": "n_concurrent"}`."""
    answers_from: str | None = None
    """In a suite that gives it no `answers`, the benchmark that writes those of its `baseline`."""
    read_config: Callable[[Path], dict[str, Any] | None] | None = None
    """Reads the options in a `--config` file of another tool, or gives `None` for one of ours."""


class FinishedRun(Struct, frozen=True):
    """What `write_files` is given. Results and items come in the order of the data set."""

    folder: Path | None
    summary: Summary
    results: Iterable[Result]
    items: Callable[[], Iterator[Item[Any]]]
    """Gives the items again. It yields nothing if the data set could be read only once."""


class Benchmark(Struct, kw_only=True, frozen=True, dict=True):
    """Subclass this, declare options as fields, and write `items` and `evaluate`."""

    dataset: Annotated[
        Dataset | None,
        Option(
            "A Hub id, or a JSONL, JSON, CSV, Excel or Parquet file.", "input", written=str | None
        ),
    ] = None
    dataset_config: Annotated[
        str | None, Option("A Hub set's config.", "input", value_name="NAME")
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

    command_line: ClassVar[CommandLine] = CommandLine()
    ranks_models: ClassVar[bool] = False
    """Its scores are shares of games between other models, and its summary ranks those."""

    # Evaluating

    def needs(self) -> Needs:
        """Called first, in a worker thread: the place to refuse options that do not go together."""
        return Needs()

    def items(self, data: Data) -> AsyncIterator[Item[Any]]:
        """Yield the items, the same on every pass. Raise `InputError` for a bad row."""
        raise NotImplementedError

    async def first_items(
        self, items: AsyncIterator[Item[Any]], count: int
    ) -> AsyncIterator[Item[Any]]:
        """The items within `limit`. It counts ids, so an item comes with all its attempts."""
        last = None
        async for item in items:
            if (count := count - (item.id != last or item.attempt == 1)) < 0:
                return
            last = item.id
            yield item

    async def evaluate(self, item: Item[Any], ports: Ports) -> Outcome:
        """Given the same replies, this must make the same calls and reach the same outcome."""
        raise NotImplementedError

    def identity(self) -> dict[str, Any]:
        """What may not change when a run is resumed."""
        return options.recorded(self, "identity")

    # Concluding

    def summarize(self, results: Iterable[Result]) -> Scores:
        """Score a run, in a worker thread. By default, this gives the mean and each subset's.

        `results` can be iterated repeatedly. It holds every planned item in order, those that
        were never evaluated as `not_run`.
        """
        strata, subsets = defaultdict[str | None, Sample](Sample), defaultdict[str, Sample](Sample)
        for result in results:
            if (score := self.score_of(result)) is not None:
                strata[result.subset].add(score, cluster := result.group or result.id)
                for name, earned in self.subsets_of(result).items():
                    if earned is not None:
                        subsets[name].add(earned, cluster)
        weighting = Weighting()
        with suppress(InputError):
            weighting = self.headline_weights(strata.keys())
        parts = weighting.parts(strata)
        return Scores(
            metrics={"score": weighted(parts)} if parts else {},
            subsets={name: subsets[name].estimate() for name in sorted(subsets)},
        )

    def headline_weights(self, subsets: Collection[str | None]) -> Weighting:
        """How the headline weighs the scores. Raise `InputError` if it is no mean of them."""
        return Weighting()

    def write_files(self, run: FinishedRun) -> None:
        """Write or publish files of your own. It runs in a worker thread, after `summarize`."""

    def default_folder(self) -> Path | None:
        """Where the command line keeps the run without `--out`, if not under `runs/`."""
        return None

    # Describing a result. These need no options, so that they work on any run's folder.

    @classmethod
    def score_of(cls, result: Result) -> float | None:
        """What the item adds to the headline. Unlike its `score`, this may be any number."""
        return result.score

    @classmethod
    def subsets_of(cls, result: Result) -> Mapping[str, float | None]:
        """The summary's subsets that a result counts in, each with what the item earned there."""
        return {result.subset: cls.score_of(result)} if result.subset else {}

    @classmethod
    def describe_result(cls, result: Result, data: Any) -> Description:
        """What happened, for a reader. `data` is the item's as JSON values, or `None`."""
        return describe_plainly(result, data)

    @classmethod
    def describe_run(cls, summary: Summary) -> RunDescription:
        return RunDescription()

    @classmethod
    def samples_of(cls, result: Result, data: Any, row: Any) -> Iterable[Answered]:
        """A scored result as training data. By default, a `prompt` and a `response`, if any.

        Those are looked for in its `detail`, and then in its `data` and its `row` as JSON values.
        """
        places = (each for each in (result.detail, data, row) if isinstance(each, dict))
        known = [{name: each[name] for name in each if each[name]} for each in places]
        return answered(ChainMap(*known), cls.score_of(result))

    # As a reward

    def reward_row(self, row: dict[str, Any]) -> Mapping[str, Any] | None:
        """A trainer's row as `items` reads it, or `None` if this reward is not for that row."""
        return row

    def reward_of(self, result: Result) -> float | None:
        """What a trainer is given. A row that was not scored has no reward."""
        return self.score_of(result) if result.status == "scored" else None
