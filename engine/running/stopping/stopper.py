"""Joins a run to its stopping rule: hands out items as the rule allows, and counts results."""

from contextlib import ExitStack, aclosing, closing
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from engine.api.records import Result
from engine.calls.control import Interrupted, RunControl
from engine.errors import InputError, RunStopped
from engine.running.plan import Plan
from engine.running.sources import Source
from engine.running.spool import Entries
from engine.running.stopping.race import Race
from engine.running.stopping.rules import Asked, Rule, RulesOfOneRun
from engine.running.stopping.shuffle import Shuffled
from engine.running.stopping.tally import Tally
from engine.storage.folder import Store
from engine.storage.log import Log
from engine.storage.results import Results
from engine.threads import in_thread

_GRACE_AFTER_A_DECISION = 30.0
_GROUPS_BEFORE_THE_CHECK = 16
_FIRST_BATCH = 128


class Decided(Interrupted):
    """The run's rule needs no more of it."""


class Cell(NamedTuple):
    """A run's place in a race. All the cells must be in one `Group`."""

    race: Race
    title: str


class Stopper:
    _tally: Tally
    _rule: Rule

    def __init__(self, plan: Plan, control: RunControl, cell: Cell | None = None) -> None:
        self._plan, self._control, self._cell = plan, control, cell
        self._asked = Asked.of(plan.benchmark)
        self._has_joined = self._is_checked = False

    async def join(self, source: Source) -> None:
        """Call it whenever the run's items have been read."""
        assert isinstance(source, Shuffled)
        self._shuffled = source
        if self._has_joined:
            return
        self._tally = await in_thread(Tally, self._plan.benchmark, source)
        self._rule = await (self._enter(self._cell) if self._cell else in_thread(self._own_rules))
        self._rule.join(self._tally, self._end)
        self._has_joined = True
        if any(member.options.batch for member in self._plan.members):
            self._rule.first_round = _FIRST_BATCH

    def take_turns(self) -> None:
        """The run cannot stay open beside all the others of its race."""
        if self._cell:
            self._cell.race.take_turns()

    async def entries(self) -> Entries:
        tally, key_of = self._tally, self._shuffled.key_of
        async with aclosing(self._shuffled.entries(after=tally.last_started)) as entries:
            async for entry in entries:
                key = key_of(entry.head)
                if key != tally.last_started and not await self._may_start_group():
                    return
                tally.expect(key)
                yield entry
        tally.end_group()
        self._rule.advance()

    async def in_step(self, pending: Entries) -> Entries:
        """In a race, nothing is sent until the other cells' saved results are counted."""
        rule, tally = self._rule, self._tally
        async with aclosing(pending):
            if (first := await anext(pending, None)) is None:
                return
            if self._cell and not rule.first_round:
                while rule.is_going(tally) and rule.counted < tally.started - 1:
                    await rule.changed.wait()
                if not rule.is_going(tally):
                    return
            yield first
            async for entry in pending:
                yield entry

    def count(self, result: Result) -> None:
        self._tally.add(self._shuffled.key_of(result), result)
        self._rule.advance()

    async def has_ended(self) -> bool:
        """Call it when the run has no more to do for now. False means that it has another turn."""
        if self._cell and not self._takes_turns:
            await self._control.until_stopped(self._wait_for_end)
        return not (self._cell and self._rule.is_going(self._tally)) or bool(self._control.cause)

    async def wait_for_turn(self) -> None:
        while self._rule.is_going(self._tally) and not self._rule.has_room(self._tally):
            await self._rule.changed.wait()

    def leave(self) -> None:
        if self._has_joined:
            self._rule.leave(self._tally, self._control.cause)

    def decide(self, store: Store) -> Exception | None:
        """Record any decision, and return what still counts as having stopped the run."""
        tally, cause = self._tally, self._control.cause
        is_kept = store.results.selection.is_kept
        if self._rule.has_decision(tally) and not isinstance(cause, InputError):
            if is_kept:
                self._narrow(store)
            store.manifest.decision = decision = self._rule.decision(tally)
            self._control.progress.planned = self._control.progress.done
            # What went wrong with a call beyond the decision does not concern the decision.
            if decision.outcome != "unfinished" and isinstance(cause, RunStopped):
                return None
        return None if isinstance(cause, Decided) else cause

    def _narrow(self, store: Store) -> None:
        """Leave the run with only the items that the rule counted."""
        tally, shuffled = self._tally, self._shuffled
        shuffled.last = tally.last_counted
        with ExitStack() as until_kept:
            counted = until_kept.enter_context(closing(Log.temporary()))
            for entry in shuffled.selected():
                counted.append(entry.head)
            with closing(Results(counted, store.results.log)) as results:
                is_whole = tally.mean.has_every_subset and not tally.errors
                tally.headline.check(results, tally.mean.value if is_whole else None)
            store.narrow(counted)
            until_kept.pop_all()

    def _own_rules(self) -> Rule:
        if _is_same(self._asked.against, out := self._plan.out):
            raise InputError(f"`against` is this run's own folder, {out}; use another --out")
        return RulesOfOneRun(self._asked, self._tally, self._shuffled)

    async def _enter(self, cell: Cell) -> Rule:
        if self._asked.has_rule:
            raise InputError("a race is a rule of its own: leave out `precision` and the gates")
        cell.race.enter(self._tally, cell.title, self._control)
        if await in_thread(self._holds_gpus):
            cell.race.take_turns()
        return cell.race

    def _holds_gpus(self) -> bool:
        """Whether the cell holds GPUs, or may on a cluster, which other cells would wait for."""
        plan = self._plan
        loads_models = bool(plan.loaders) or plan.loads_reward
        return loads_models and bool(plan.cluster or plan.resources.gpus.ids)

    @property
    def _takes_turns(self) -> bool:
        return bool(self._cell and self._cell.race.takes_turns)

    async def _may_start_group(self) -> bool:
        rule, tally = self._rule, self._tally
        tally.end_group()
        rule.advance()
        if not self._is_checked and len(tally.draws) >= _GROUPS_BEFORE_THE_CHECK:
            await self._check_first_results()
        while rule.is_going(tally) and not rule.has_room(tally):
            if self._takes_turns:
                return False
            await rule.changed.wait()
        return rule.is_going(tally)

    async def _check_first_results(self) -> None:
        """Refuse a headline that the rule would get wrong while little has been spent."""
        self._is_checked, tally = True, self._tally
        results = sorted(tally.first_results, key=attrgetter("id", "attempt"))
        if len(results) == tally.items and tally.mean.has_every_subset and not tally.errors:
            await in_thread(tally.headline.check, results, tally.mean.value)

    async def _wait_for_end(self) -> None:
        while self._rule.is_going(self._tally):
            await self._rule.changed.wait()

    def _end(self) -> None:
        """A round is finished first, as a batch is paid for once it has been submitted."""
        if not self._rule.first_round:
            self._control.stop(Decided("decided"), _GRACE_AFTER_A_DECISION)


def _is_same(one: Path | None, other: Path | None) -> bool:
    return bool(one and other and one.resolve() == other.resolve())
