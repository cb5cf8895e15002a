"""Puts a run's results back into the shuffled order, whatever order they arrive in."""

import math
from array import array
from collections import deque
from collections.abc import Iterator
from itertools import islice

from msgspec import Struct
from xxhash import xxh3_64

from engine.api.benchmark import Benchmark
from engine.api.records import Result
from engine.running.stopping.headline import Headline, Mean
from engine.running.stopping.sequential import Draw, Population
from engine.running.stopping.shuffle import Shuffled

_RESULTS_CHECKED = 256


class Draws:
    """A list of draws, at 24 bytes each."""

    def __init__(self) -> None:
        self._numbers = array("d")

    def __len__(self) -> int:
        return len(self._numbers) // 3

    def __getitem__(self, index: int) -> Draw:
        return Draw(*self._numbers[3 * index : 3 * index + 3])

    def append(self, draw: Draw) -> None:
        self._numbers.extend(draw)

    def first(self, count: int) -> Iterator[Draw]:
        return islice(map(self.__getitem__, range(len(self))), count)


class _OpenGroup(Struct):
    key: int
    awaited: int = 1
    """The results still to come, and one more until the last item has been handed out."""
    scores: list[tuple[str | None, float | None]] = []
    results: list[Result] = []
    unread: int = 0


class Tally:
    """The groups that a rule has counted, and those that are started and wait for their turn.

    Making one blocks.
    """

    def __init__(self, benchmark: Benchmark, shuffled: Shuffled) -> None:
        groups = sum(1 for _ in shuffled.subsets_by_group())
        self.headline = Headline(benchmark, shuffled.subsets(), groups)
        self.mean = Mean(self.headline)
        self.draws = Draws()
        self.items = self.errors = self.started = 0
        """`errors` counts the items that have no score, whether a server failed or a grader."""
        self.unread = 0
        """How many of the items counted earned 0 for being unreadable or truncated."""
        self.last_counted = self.last_started = -1
        self.first_results: list[Result] = []
        """The results counted, for as long as they are few."""
        self._open: dict[int, _OpenGroup] = {}
        self._queue: deque[_OpenGroup] = deque()
        self._is_last_open = False
        self._measure(shuffled, groups)

    def _measure(self, shuffled: Shuffled, groups: int) -> None:
        self.reach = 0
        """How many groups the run may count."""
        heaviest, fingerprint = 0.0, xxh3_64()
        for key, subsets in shuffled.subsets_by_group():
            weight = math.fsum([self.headline.weight_of(name, len(subsets)) for name in subsets])
            heaviest = max(heaviest, weight)
            fingerprint.update(b"%d %.6e" % (key, weight))
            self.reach += key <= shuffled.last
        self.population = Population(groups, heaviest)
        self.fingerprint = fingerprint.intdigest()
        """The same for runs that have the same groups, with the same weights."""

    @property
    def total(self) -> int:
        return self.headline.items

    def expect(self, key: int) -> None:
        """An item of this group is handed out."""
        if key != self.last_started:
            self._queue.append(self._open.setdefault(key, _OpenGroup(key)))
            self.last_started, self._is_last_open = key, True
            self.started += 1
        self._open[key].awaited += 1

    def end_group(self) -> None:
        """The last group has no more items to hand out."""
        if self._is_last_open:
            self._is_last_open = False
            self._open[self.last_started].awaited -= 1

    def add(self, key: int, result: Result) -> None:
        if result.score is None and result.status == "scored":
            raise self.headline.refusal(f"the item {result.id!r} has no score of its own")
        group = self._open[key]
        group.awaited -= 1
        group.scores.append((result.subset, result.score))
        group.unread += result.score is not None and result.status != "scored"
        if self.items < _RESULTS_CHECKED:
            group.results.append(result)

    @property
    def has_next(self) -> bool:
        return bool(self._queue) and not self._queue[0].awaited

    def count_next(self) -> Draw:
        group = self._open.pop(self._queue.popleft().key)
        # Sorted, so that not even the rounding depends on the order of arrival.
        scores = sorted(group.scores, key=lambda each: (each[0] or "", each[1] or 0.0))
        self.draws.append(draw := self.draw_of(scores))
        for subset, score in scores:
            if score is None:
                self.errors += 1
            else:
                self.mean.add(subset, len(scores), score)
        self.items += len(scores)
        self.unread += group.unread
        self.last_counted = group.key
        self.first_results += group.results
        return draw

    def draw_of(self, scores: list[tuple[str | None, float | None]]) -> Draw:
        """From each item's subset and score, which is `None` if it is not known."""
        total = earned = unknown = 0.0
        for subset, score in scores:
            total += (weight := self.headline.weight_of(subset, len(scores)))
            earned += weight * (score or 0.0)
            unknown += weight * (score is None)
        return Draw(total, earned / total, (earned + unknown) / total) if total else Draw(0, 0, 0)
