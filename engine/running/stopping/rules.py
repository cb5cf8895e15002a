"""The rules that stop one run, and the one idea that the scheduler needs for any rule.

That idea is a window: a run may start only so many groups beyond those that its rule has counted.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from engine.api.benchmark import Benchmark
from engine.api.records import Decision, Estimate, ItemHeader
from engine.errors import InputError
from engine.running.stopping import sequential
from engine.running.stopping.sequential import ROUNDING, TWO_SIDED, Draw, LowerBound, MeanAbove
from engine.running.stopping.shuffle import Shuffled
from engine.running.stopping.tally import Draws, Tally
from engine.storage.folder import SavedRun
from engine.storage.results import item_key
from engine.tasks import Notifier

Verdict = Literal["passed", "failed", "undecided"]

_SMALLEST_WINDOW = 32


class Asked(NamedTuple):
    """The options of the rules."""

    precision: float | None
    against: Path | None
    max_drop: float | None
    min_score: float | None

    @classmethod
    def of(cls, benchmark: Benchmark) -> "Asked":
        asked = cls(*(getattr(benchmark, name) for name in cls._fields))
        if asked.against is None and asked.max_drop is not None:
            raise InputError("`max_drop` needs `against`, the folder of the run to compare with")
        if asked.against is not None and asked.max_drop is None:
            raise InputError("`against` needs `max_drop`, the drop to allow: 0.02 is two points")
        if asked.precision in (0, 1):
            raise InputError("`precision` must be above 0 and below 1: one point is 0.01")
        if asked.max_drop == 1:
            raise InputError("`max_drop` is a fraction below 1: one point is 0.01")
        return asked

    @property
    def has_rule(self) -> bool:
        return any(value is not None for value in self)


class Rule:
    """Counts the groups of its runs in step, and ends each run once its part is decided."""

    def __init__(self) -> None:
        self.counted = 0
        self.first_round = 0
        """If set, the runs go in rounds: this many groups, and then twice as many each time."""
        self.changed = Notifier()
        self._going: dict[Tally, Callable[[], None]] = {}

    def join(self, tally: Tally, on_end: Callable[[], None]) -> None:
        self._going[tally] = on_end

    def leave(self, tally: Tally, cause: Exception | None) -> None:
        """The run will bring no more results."""
        self._going.pop(tally, None)

    def is_going(self, tally: Tally) -> bool:
        return tally in self._going

    def has_room(self, tally: Tally) -> bool:
        """Whether the run may start another group now."""
        if self.first_round:
            allowed = self.first_round << (self.counted // self.first_round).bit_length()
        else:
            allowed = self.counted + self._window
        return tally.started < min(allowed, tally.reach)

    def advance(self) -> None:
        """Count each group that every run has finished, if all before it are counted."""
        while self._going and all(tally.has_next for tally in self._going):
            self.counted += 1
            self._look({tally: tally.count_next() for tally in self._going})
            self.changed.notify()

    def has_decision(self, tally: Tally) -> bool:
        """Whether there is anything to say of a run that is no longer going."""
        raise NotImplementedError

    def decision(self, tally: Tally) -> Decision:
        """What the rule found for this run. This blocks."""
        raise NotImplementedError

    @property
    def _window(self) -> int:
        """Wide enough that one slow reply holds up little, and it wastes at most a quarter."""
        return max(_SMALLEST_WINDOW, self.counted // 4)

    def _look(self, draws: dict[Tally, Draw]) -> None:
        raise NotImplementedError

    def _end(self, tally: Tally) -> None:
        self._going.pop(tally)()
        self.changed.notify()


class Precision:
    def __init__(self, width: float, tally: Tally) -> None:
        self.width = width
        self._tally = tally
        self._low, self._mirrored = (LowerBound(width, tally.population) for _ in range(2))

    def add(self, draw: Draw) -> None:
        self._low.add(draw)
        self._mirrored.add(draw.mirrored())

    @property
    def estimate(self) -> Estimate:
        return around(self._tally.mean.value, self._low.value, 1 - self._mirrored.value)

    @property
    def is_reached(self) -> bool:
        figure = self.estimate
        is_narrow = max(figure.value - figure.low, figure.high - figure.value) <= self.width
        return is_narrow and self._tally.mean.has_every_subset


class Gate:
    """Whether the headline, or its difference from a baseline's, is at least `floor`."""

    def __init__(self, floor: float, tally: Tally, baseline: "Baseline | None" = None) -> None:
        self.verdict: Verdict = "undecided"
        self.floor = floor
        self.baseline = baseline
        self._tally = tally
        self._bound = (floor + 1) / 2 if baseline else floor
        # A mean that is exactly at the bound passes.
        self._above = MeanAbove(self._bound - 2 * ROUNDING, tally.population)
        self._below = MeanAbove(1 - self._bound, tally.population)

    def add(self, draw: Draw) -> None:
        if self.verdict != "undecided":
            return
        if self.baseline:
            draw = draw.less(self.baseline.draws[len(self._tally.draws) - 1])
        self._above.add(draw)
        self._below.add(draw.mirrored())
        if self._below.evidence >= TWO_SIDED:
            self.verdict = "failed"
        elif self._above.evidence >= TWO_SIDED:
            self.verdict = "passed"

    def estimate(self) -> Estimate:
        """Of the headline, or of the difference. It agrees with the verdict."""
        known = {"passed": (self._bound, 1.0), "failed": (0.0, self._bound)}
        within = known.get(self.verdict, (0.0, 1.0))
        if self.baseline:
            return difference(self._tally, self.baseline.draws, known=within)
        return estimate(self._tally, within)

    def finding(self) -> str:
        if not self.baseline:
            floor = points(self.floor)
            return {
                "passed": f"is at least {floor}",
                "failed": f"is below {floor}",
                "undecided": f"may be above or below {floor}",
            }[self.verdict]
        verb = {"passed": "is not", "failed": "is", "undecided": "may be"}[self.verdict]
        return f"{verb} more than {points(-self.floor)} points below that of {self.baseline.path}"


class Baseline:
    """An earlier run's scores in this run's order, as far as it has the items. This blocks."""

    def __init__(self, path: Path, tally: Tally, shuffled: Shuffled) -> None:
        self.path = path
        self.draws = Draws()
        self.errors = self.unread = 0
        with SavedRun(path) as saved:
            self._selection, self._results = saved.results.selected, saved.results
            self.figures = saved.digest_of_figures()
            headers = shuffled.shuffled_headers()
            matched = 0
            try:
                for _, group in groupby(headers, shuffled.key_of):
                    scores = [(head.subset, self._score(head)) for head in group]
                    self.draws.append(tally.draw_of(scores))
                    matched += len(scores)
                    self.errors += sum(score is None for _, score in scores)
            except KeyError as missing:
                if matched < len(self._selection):  # or else it is the start of this very order
                    raise InputError(
                        f"{path} lacks the item {missing}: a gate needs a run of the whole data "
                        "set, or a shuffled sample of it with the same `seed`"
                    ) from None
        if matched and self.unread == matched:
            raise InputError(
                f"every item of {path} was unreadable or truncated, so no gate against it could "
                f"fail; `engine show {path}` lists the replies"
            )

    def _score(self, head: ItemHeader) -> float | None:
        if (theirs := self._selection.get(item_key(head))) is None:
            raise KeyError(head.id)
        if theirs.task != head.task:
            raise InputError(f"{self.path} is not on the same data: the item {head.id!r} differs")
        if (result := self._results.get(theirs)) is None:
            raise InputError(f"{self.path} is not finished: repeat its command first")
        self.unread += result.status in ("unreadable", "truncated")
        is_unknown = result.status == "error" or result.detail.get("missing") is True
        return None if is_unknown else result.score


class RulesOfOneRun(Rule):
    """It ends once a gate has failed, or all that was asked for is known. Making one blocks."""

    def __init__(self, asked: Asked, tally: Tally, shuffled: Shuffled) -> None:
        super().__init__()
        self._has_ended = False
        self._why_undecided = self._caveat = ""
        self._precision = Precision(asked.precision, tally) if asked.precision else None
        self._gates = [] if asked.min_score is None else [Gate(asked.min_score, tally)]
        if asked.against and asked.max_drop is not None:
            baseline = Baseline(asked.against, tally, shuffled)
            if len(baseline.draws) < tally.reach:
                self._why_undecided = f"{baseline.path} has no more items, so run it to the end"
            elif baseline.errors:
                self._why_undecided = (
                    f"{baseline.errors:,} item(s) have no score in {baseline.path}"
                )
            if baseline.unread:
                self._caveat = (
                    f"{baseline.unread:,} item(s) of {baseline.path} were unreadable or truncated"
                )
            tally.reach = len(baseline.draws)
            self._gates.append(Gate(-asked.max_drop, tally, baseline))

    def _look(self, draws: dict[Tally, Draw]) -> None:
        ((tally, draw),) = draws.items()
        for rule in filter(None, (self._precision, *self._gates)):
            rule.add(draw)
        is_precise = not self._precision or self._precision.is_reached
        is_known = self._verdict == "failed" or (self._verdict == "passed" and is_precise)
        if is_known or self.counted == tally.reach:
            self._has_ended = True
            self._end(tally)

    @property
    def _verdict(self) -> Verdict:
        verdicts = {gate.verdict for gate in self._gates}
        if "failed" in verdicts:
            return "failed"
        return "undecided" if "undecided" in verdicts else "passed"

    def has_decision(self, tally: Tally) -> bool:
        return self._has_ended

    def decision(self, tally: Tally) -> Decision:
        found = self._of_gates(tally) if self._gates else self._of_precision(tally)
        return found if tally.items < tally.total else replace(found, estimate=None)

    def _is_precise(self, tally: Tally) -> bool:
        assert self._precision
        return self._precision.is_reached or (tally.items == tally.total and not tally.errors)

    def _of_precision(self, tally: Tally) -> Decision:
        assert self._precision
        name, width = tally.headline.name, points(self._precision.width)
        is_reached = self._is_precise(tally)
        known = f"{'is' if is_reached else 'is not yet'} known to within {width} points"
        return decided(
            tally,
            rule="precision",
            outcome="reached" if is_reached else "undecided",
            reason=f"Stopped {after(tally)}: {name} on all of them {known}",
            estimate=self._precision.estimate,
        )

    def _of_gates(self, tally: Tally) -> Decision:
        figures = {bool(gate.baseline): gate.estimate() for gate in self._gates}
        # Short of its width, a precision's interval can be so wide as to contradict the verdict.
        reached = self._precision if self._precision and self._precision.is_reached else None
        own = reached.estimate if reached else figures.get(False) or estimate(tally)
        findings = [gate.finding() for gate in self._gates if gate.verdict == self._verdict]
        verdict = "is undecided" if self._verdict == "undecided" else self._verdict
        reason = (
            f"The gate {verdict} {after(tally)}: {tally.headline.name} {' and '.join(findings)}"
        )
        if change := figures.get(True):
            reason += f" ({signed(change)})"
        if self._verdict == "undecided" and self._why_undecided:
            reason += f"; {self._why_undecided}"
        if self._verdict == "passed" and self._caveat:
            reason += f"; {self._caveat}"
        if self._verdict == "passed" and self._precision and not self._is_precise(tally):
            reason += f"; it is not yet known to within {points(self._precision.width)} points"
        return decided(
            tally,
            rule="gate",
            outcome=self._verdict,
            reason=reason,
            estimate=own,
            difference=change,
            baseline=next((gate.baseline.figures for gate in self._gates if gate.baseline), None),
        )


def decided(tally: Tally, *, reason: str, **fields: Any) -> Decision:
    if tally.errors:
        reason += f"; {tally.errors:,} item(s) have no score, and were taken to have any"
    if 2 * tally.unread > tally.items:  # a rule can stop before such replies would stop the run
        reason += f"; {tally.unread:,} item(s) were unreadable or truncated, and scored 0"
    return Decision(
        items=tally.items,
        total=tally.total,
        metric=tally.headline.name,
        reason=f"{reason}.",
        **fields,
    )


def estimate(tally: Tally, known: tuple[float, float] = (0.0, 1.0)) -> Estimate:
    count = len(tally.draws)
    ends = sequential.interval(lambda: tally.draws.first(count), tally.population, known=known)
    return around(tally.mean.value, *ends)


def difference(
    tally: Tally,
    other: Draws,
    evidence: float = TWO_SIDED,
    known: tuple[float, float] = (0.0, 1.0),
) -> Estimate:
    """The run's headline less another's. `known` is in the range of `Draw.less`."""
    count = len(tally.draws)

    def paired() -> Iterator[Draw]:
        return map(Draw.less, tally.draws.first(count), other.first(count))

    if count == tally.population.groups:
        low, high = (_mean((d.weight, d[end]) for d in paired()) for end in (1, 2))
    else:
        low, high = sequential.interval(paired, tally.population, evidence, known)
    middle = _mean((draw.weight, (draw.low + draw.high) / 2) for draw in paired())
    return around(*(round(2 * value - 1, 9) for value in (middle, low, high)))


def _mean(weighted: Iterable[tuple[float, float]]) -> float:
    total = earned = 0.0
    for weight, value in weighted:
        total += weight
        earned += weight * value
    return earned / total if total else 0.5


def around(value: float, low: float, high: float) -> Estimate:
    return Estimate(value, min(value, low), max(value, high))


def after(tally: Tally) -> str:
    if tally.items == tally.total:
        return f"after all {tally.total:,} items"
    return f"after {tally.items:,} of {tally.total:,} items"


def points(fraction: float) -> str:
    return f"{round(100 * fraction, 6) + 0:g}"


def signed(figure: Estimate) -> str:
    ends = f", between {100 * figure.low:+.1f} and {100 * figure.high:+.1f}"
    return f"a difference of {100 * figure.value:+.1f}{ends if figure.low < figure.high else ''}"
