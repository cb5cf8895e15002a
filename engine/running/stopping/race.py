"""A race: several runs advance on the same groups, and each ends once another is surely better."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from engine.api.benchmark import Benchmark
from engine.api.records import Decision
from engine.calls.billing import BudgetReached
from engine.calls.control import Interrupted, RunControl
from engine.digests import digest
from engine.errors import InputError
from engine.running.stopping import rules
from engine.running.stopping.rules import Rule, after
from engine.running.stopping.sequential import ALPHA, Draw, MeanAbove
from engine.running.stopping.tally import Tally

_MOST_CELLS = 256
_WINDOWS_TOGETHER = 48
_FIRST_TURN = 32


class _Cell(NamedTuple):
    title: str
    control: RunControl


class _Drop(NamedTuple):
    by: Tally
    evidence: float


class _Standing:
    """The evidence that one cell is not the best.

    There is a test against each rival. Taking the strongest would cost a correction for their
    number. Following, at each draw, the bet against whichever rival led before it costs none.
    """

    def __init__(self, tally: Tally) -> None:
        self.earned = 0.0
        self._tally = tally
        self._rivals: defaultdict[Tally, MeanAbove] = defaultdict(
            partial(MeanAbove, 0.5, tally.population)
        )
        self._wealth = self._evidence = 0.0

    def add(self, own: Draw, draws: Mapping[Tally, Draw], leader: Tally) -> None:
        self.earned += own.weight * own.low
        before = self._rivals[leader].wealth
        for rival, draw in draws.items():
            if rival is not self._tally:
                self._rivals[rival].add(draw.less(own))
        self._wealth += self._rivals[leader].wealth - before
        self._evidence = max(self._evidence, self._wealth)

    def beaten_by(self, rivals: Iterable[Tally], needed: float) -> Tally | None:
        """The first that is surely better, if the cell is also surely not the best."""
        needed = needed if self._evidence >= needed else math.inf
        return next((rival for rival in rivals if self._rivals[rival].evidence >= needed), None)


class Race(Rule):
    """The chance that it ever drops a cell which no other beats is at most 5%.

    The cells share that equally. As in Holm's method, a dropped cell's share passes to the rest.
    """

    def __init__(self, cells: Sequence[Benchmark]) -> None:
        if not 2 <= (size := len(cells)) <= _MOST_CELLS:
            raise InputError(f"a race is of 2 to {_MOST_CELLS} runs, not {size}")
        super().__init__()
        self.seed = cells[0].seed
        """It decides the order of all the cells."""
        self.takes_turns = False
        """The cells cannot all be open at once, so each closes between rounds."""
        self._size = size
        self._cells: dict[Tally, _Cell] = {}
        self._standings: dict[Tally, _Standing] = {}
        self._drops: dict[Tally, _Drop] = {}
        self._finishers: list[Tally] = []

    def enter(self, tally: Tally, title: str, control: RunControl) -> None:
        first = next(iter(self._cells), tally)
        if (tally.fingerprint, tally.reach) != (first.fingerprint, first.reach):
            raise InputError(
                f"the runs of a race need the same items, and those of {title} differ from those "
                f"of {self._cells[first].title}"
            )
        self._cells[tally] = _Cell(title, control)
        self._standings[tally] = _Standing(tally)

    def take_turns(self) -> None:
        self.takes_turns = True
        self.first_round = self.first_round or _FIRST_TURN

    def leave(self, tally: Tally, cause: Exception | None) -> None:
        """A budget or an interruption stops every cell at the same item. A fault stops one."""
        if self._going.pop(tally, None) is None:
            return
        if isinstance(cause, BudgetReached | Interrupted):
            for other in self._going:
                self._cells[other].control.stop(type(cause)(str(cause)))
            self._going.clear()
        elif len(self._going) == 1:
            self._end(*self._going)
        self.advance()
        self.changed.notify()

    @property
    def _window(self) -> int:
        return max(2, _WINDOWS_TOGETHER // (len(self._going) or 1), self.counted // 8)

    def _look(self, draws: dict[Tally, Draw]) -> None:
        first, second, *_ = self._ranked()  # before the draw, or the bets would be unfair
        for tally, draw in draws.items():
            leader = second if tally is first else first
            self._standings[tally].add(draw, draws, leader)
        while drops := self._find_drops():
            self._drops |= drops
            for tally in drops:
                self._end(tally)
        if len(self._going) == 1 or self.counted == next(iter(self._going)).reach:
            self._finishers = list(self._going)
            for tally in self._finishers:
                self._end(tally)

    def _ranked(self) -> list[Tally]:
        return sorted(self._going, key=lambda tally: self._standings[tally].earned, reverse=True)

    def _find_drops(self) -> dict[Tally, _Drop]:
        """Only a cell that is ahead drops another, so one is always left."""
        needed = math.log((self._size - len(self._drops)) / ALPHA)
        ranked = self._ranked()
        beaten = (
            (tally, self._standings[tally].beaten_by(ranked[:place], needed))
            for place, tally in enumerate(ranked)
        )
        return {tally: _Drop(by, needed) for tally, by in beaten if by}

    def has_decision(self, tally: Tally) -> bool:
        return bool(tally.items)

    def decision(self, tally: Tally) -> Decision:
        figure = rules.estimate(tally) if tally.items < tally.total else None
        titles = sorted(cell.title for cell in self._cells.values())
        names = {"cell": self._cells[tally].title, "race": digest((titles, self.seed))[:16]}
        return rules.decided(tally, rule="race", estimate=figure, **names, **self._outcome(tally))

    def _outcome(self, tally: Tally) -> dict[str, Any]:
        if drop := self._drops.get(tally):
            by = self._cells[drop.by].title
            gap = rules.difference(tally, drop.by.draws, drop.evidence, known=(0.0, 0.5))
            reason = f"Dropped {after(tally)}: {by} is surely better ({rules.signed(gap)})"
            return {"outcome": "dropped", "reason": reason, "by": by, "difference": gap}
        others = len(self._finishers) - 1
        if tally not in self._finishers or others + 1 + len(self._drops) < self._size:
            return {"outcome": "unfinished", "reason": f"The race was cut short {after(tally)}"}
        if not others:
            return {"outcome": "won", "reason": f"Won the race {after(tally)}"}
        if tally.items == tally.total and not any(each.errors for each in self._finishers):
            return {"outcome": "tied", "reason": f"Tied with {others} other(s) {after(tally)}"}
        reason = f"Not told apart from {others} other(s) {after(tally)}"
        return {"outcome": "undecided", "reason": reason}
