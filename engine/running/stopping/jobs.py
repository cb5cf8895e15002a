"""A run in a shuffled order, and one that a rule may stop."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import AsyncExitStack, ExitStack, aclosing, closing
from operator import attrgetter
from pathlib import Path
from typing import Any

from engine.api.benchmark import Benchmark
from engine.api.records import Item, Result, Summary
from engine.calls.control import Interrupted
from engine.datasets.rows import Data
from engine.errors import InputError, ItemError, RunStopped
from engine.running.answers import SharedAnswers
from engine.running.resources import Resources
from engine.running.run import Emit, Group, Pending, Run, RunJob, is_inside_run
from engine.running.stopping.race import Race
from engine.running.stopping.rules import Asked, Rule, RulesOfOneRun
from engine.running.stopping.shuffle import Shuffled
from engine.running.stopping.tally import Tally
from engine.storage.folder import inside
from engine.storage.inputs import InputWriter
from engine.storage.journal import Results, TemporaryJournal
from engine.storage.log import Log
from engine.tasks import gather
from engine.threads import in_thread

_GRACE_AFTER_A_DECISION = 30.0
_GROUPS_BEFORE_THE_CHECK = 16
_FIRST_BATCH = 128


class Decided(Interrupted):
    """The run's rule needs no more of it."""


class ShuffledJob(RunJob):
    _shuffled: Shuffled

    @property
    def _seed(self) -> int:
        return self._benchmark.seed

    async def _plan(self, stack: ExitStack, selection: Log | None, inputs: Log | None) -> None:
        self._data = Data()
        if kept := InputWriter(inputs) if inputs else None:
            self._data._on_skip = kept.add_skipped
        shuffled = Shuffled(self._seed, near=self._out if inputs else None)
        self._shuffled = stack.enter_context(closing(shuffled))
        await shuffled.fill(self._benchmark, self._data)
        self._progress.planned = await in_thread(shuffled.select, shuffled.last, selection, kept)

    async def _items(self, data: Data) -> AsyncGenerator[Item[Any], None]:
        async with aclosing(self._shuffled.items()) as items:
            async for _, item in items:
                yield item


class RuledJob(ShuffledJob):
    """A shuffled run that passes each result to its rule, and stops when the rule has decided."""

    _rule: Rule

    def __init__(
        self,
        benchmark: Benchmark,
        resources: Resources,
        out: Path | None,
        *,
        emit: Emit | None = None,
        group: Group | None = None,
    ) -> None:
        super().__init__(benchmark, resources, out, emit=emit, group=group)
        self._reader, self._emit = emit, self._count
        self._tally: Tally | None = None
        self._is_checked = False

    async def work(self) -> None:
        try:
            await super().work()
        except RunStopped as stopped:
            # What went wrong with a call beyond the decision does not concern the decision.
            decision = self._manifest.decision if stopped is self.control.cause else None
            is_decided = decision and decision.outcome != "unfinished"
            if not (is_decided or isinstance(stopped, Decided)):
                raise
            self._has_ended = True
        finally:
            self._leave()

    async def _plan(self, stack: ExitStack, selection: Log | None, inputs: Log | None) -> None:
        asked = Asked.of(self._benchmark)
        await super()._plan(stack, selection, inputs)
        if self._tally is None:
            tally = await in_thread(Tally, self._benchmark, self._shuffled)
            self._rule = await self._find_rule(asked, tally)
            self._rule.join(tally, self._end)
            self._tally = tally
            if any(member.options.batch for member in self._setup.members):
                self._rule.first_round = _FIRST_BATCH

    async def _find_rule(self, asked: Asked, tally: Tally) -> Rule:
        if await in_thread(_is_same, asked.against, self._out):
            raise InputError(f"`against` is this run's own folder, {self._out}; use another --out")
        return await in_thread(RulesOfOneRun, asked, tally, self._shuffled)

    async def _items(self, data: Data) -> AsyncGenerator[Item[Any], None]:
        tally = self._tally
        assert tally
        async with aclosing(self._shuffled.items(after=tally.last_started)) as items:
            async for key, item in items:
                if key != tally.last_started and not await self._may_start_group(tally):
                    return
                tally.expect(key)
                yield item
        tally.end_group()
        self._rule.advance()

    async def _may_start_group(self, tally: Tally) -> bool:
        tally.end_group()
        self._rule.advance()
        if not self._is_checked and len(tally.draws) >= _GROUPS_BEFORE_THE_CHECK:
            await self._check_first_results(tally)
        while self._rule.is_going(tally) and not self._rule.has_room(tally):
            if not await self._wait_for_room():
                return False
        return self._rule.is_going(tally)

    async def _wait_for_room(self) -> bool:
        await self._rule.changed.wait()
        return True

    async def _check_first_results(self, tally: Tally) -> None:
        """Refuse a headline that the rule would get wrong while little has been spent."""
        self._is_checked = True
        results = sorted(tally.first_results, key=attrgetter("id", "attempt"))
        if len(results) == tally.items and tally.mean.has_every_subset and not tally.errors:
            await in_thread(tally.headline.check, results, tally.mean.value)

    async def _count(self, result: Result) -> None:
        assert self._tally
        self._tally.add(self._shuffled.key_of(result), result)
        self._rule.advance()
        if self._reader:
            await self._reader(result)

    def _end(self) -> None:
        """A round is finished first, as a batch is paid for once it has been submitted."""
        if not self._rule.first_round:
            self.control.stop(Decided("decided"), _GRACE_AFTER_A_DECISION)

    def _leave(self) -> None:
        if self._tally:
            self._rule.leave(self._tally, self.control.cause)

    async def _summarise(self) -> None:
        self._leave()
        await super()._summarise()

    def _conclude(self) -> Summary | None:
        is_refused = isinstance(self.control.cause or self._row_failure, InputError)
        if isinstance(self._journal, TemporaryJournal) and self._tally and not is_refused:
            self._decide(self._tally, self._journal)
        return super()._conclude()

    def _decide(self, tally: Tally, journal: TemporaryJournal) -> None:
        """Record the decision, and narrow the run to the items that it counted."""
        if not self._rule.has_decision(tally):
            return
        with ExitStack() as until_kept:
            counted = until_kept.enter_context(closing(Log.temporary()))
            self._shuffled.select(tally.last_counted, counted)
            with closing(Results(counted, journal.results)) as results:
                is_whole = tally.mean.has_every_subset and not tally.errors
                tally.headline.check(results, tally.mean.value if is_whole else None)
            journal.narrow(counted)
            until_kept.pop_all()
        self._manifest.decision = self._rule.decision(tally)
        self._progress.planned = self._progress.done


class RacingJob(RuledJob):
    """One cell of a race. All of them must be in one `Group`."""

    def __init__(
        self,
        benchmark: Benchmark,
        resources: Resources,
        out: Path | None,
        *,
        group: Group,
        race: Race,
        title: str,
    ) -> None:
        super().__init__(benchmark, resources, out, group=group)
        self._race = race
        self._title = title

    @property
    def _seed(self) -> int:
        return self._race.seed

    async def _find_rule(self, asked: Asked, tally: Tally) -> Rule:
        if asked.has_rule:
            raise InputError("a race is a rule of its own: leave out `precision` and the gates")
        self._race.enter(tally, self._title, self.control)
        if await in_thread(self._holds_gpus):
            self._race.take_turns()
        return self._race

    def _holds_gpus(self) -> bool:
        """Whether the cell holds GPUs, or may on a cluster, which other cells would wait for."""
        setup = self._setup
        return setup.loads_models and bool(setup.cluster or self.resources.gpus.ids)

    async def _check_without_opening(self) -> None:
        """Check the cell's input while it waits for file descriptors."""
        if self._tally is None:
            await super()._check_without_opening()
        self._race.take_turns()

    async def _open_and_execute(self) -> None:
        is_nested = is_inside_run.get()
        await super()._open_and_execute()
        self._group = None  # from now on, a cell that is stopped opens to write its summary
        while self.summary is None:
            await self._unless_stopped(self._wait_for_turn)
            is_inside_run.set(is_nested)
            await super()._open_and_execute()

    async def _wait_for_turn(self) -> None:
        tally = self._tally
        assert tally
        while self._race.is_going(tally) and not self._race.has_room(tally):
            await self._race.changed.wait()

    async def _wait_for_room(self) -> bool:
        return not self._race.takes_turns and await super()._wait_for_room()

    async def _pending(self) -> Pending:
        """Nothing is sent until the other cells' saved results are counted, which may end this."""
        tally = self._tally
        assert tally
        async with aclosing(super()._pending()) as pending:
            if (first := await anext(pending, None)) is None:
                return
            race = self._race
            while (
                not race.first_round and race.is_going(tally) and race.counted < tally.started - 1
            ):
                await race.changed.wait()
            if race.first_round or race.is_going(tally):
                yield first
                async for entry in pending:
                    yield entry

    async def _summarise(self) -> None:
        tally = self._tally
        assert tally
        if not (self._race.takes_turns or self._row_failure):
            await self._unless_stopped(self._wait_for_end)
        if self.control.cause or self._row_failure or not self._race.is_going(tally):
            await super()._summarise()

    async def _wait_for_end(self) -> None:
        assert self._tally
        while self._race.is_going(self._tally):
            await self._race.changed.wait()


async def run_race(
    cells: Mapping[str, Benchmark], resources: Resources, out: Path
) -> dict[str, Summary]:
    if not (isinstance(cells, Mapping) and all(isinstance(c, Benchmark) for c in cells.values())):
        raise InputError("a race is a mapping from each run's name to its benchmark")
    try:
        folders = {name: inside(out, name) for name in cells}
    except (ItemError, TypeError) as error:
        raise InputError(f"a run's name must be fit for its folder: {error}") from None
    race, group = Race(list(cells.values())), Group(SharedAnswers(list(folders.values())))
    async with AsyncExitStack() as stack:
        stack.callback(group.answers.close)
        jobs = [
            await stack.enter_async_context(
                RacingJob(cell, resources, folders[name], group=group, race=race, title=name)
            )
            for name, cell in cells.items()
        ]
        group.all_checked.set()
        return dict(zip(cells, await gather(Run(job).wait() for job in jobs), strict=True))


async def read_sample(benchmark: Benchmark, data: Data) -> AsyncGenerator[Item[Any], None]:
    """The most items that a shuffled run could evaluate. Its rule's options are checked too."""
    asked = Asked.of(benchmark)
    with closing(Shuffled(benchmark.seed)) as shuffled:
        await shuffled.fill(benchmark, data)
        if asked.has_rule:
            tally = await in_thread(Tally, benchmark, shuffled)
            await in_thread(RulesOfOneRun, asked, tally, shuffled)
        async with aclosing(shuffled.items()) as items:
            async for _, item in items:
                yield item


def _is_same(one: Path | None, other: Path | None) -> bool:
    return bool(one and other and one.resolve() == other.resolve())
