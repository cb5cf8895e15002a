"""How often the stopping rules decide wrongly, in seeded simulations through the engine.

    python -m benchmarks_perf.wrong_decisions [gate] [precision] [race] [--trials 400]

Each case is the hardest of its kind: a gate's floor is at the true score, and a race's cells tie.
Items that score 0 finish later, which would mislead a rule that counted results as they came.
"""

import argparse
import asyncio
import random
import tempfile
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable
from functools import partial
from statistics import fmean
from typing import Any

from benchmarks_perf.measure import report
from engine import (
    Benchmark,
    Data,
    Engine,
    Estimate,
    Item,
    Outcome,
    Ports,
    Result,
    Scores,
    Weighting,
)

Rows = list[dict[str, Any]]
Layout = Callable[[random.Random], Rows]


class Simulated(Benchmark, kw_only=True, frozen=True):
    """The headline is the mean of the subsets' means."""

    async def items(self, data: Data) -> AsyncIterator[Item[float]]:
        async for row in data.rows(self.dataset, dict[str, Any]):
            subset, group = row.value.get("subset"), row.value.get("group")
            yield Item(str(row.number), row.value["score"], subset=subset, group=group)

    async def evaluate(self, item: Item[float], ports: Ports) -> Outcome:
        for _ in range(0 if item.data else 3):
            await asyncio.sleep(0)
        return Outcome(score=item.data)

    def headline_weights(self, subsets: Collection[str | None]) -> Weighting:
        return Weighting(subsets=dict.fromkeys(subsets, 1.0))

    def summarize(self, results: Iterable[Result]) -> Scores:
        value = _headline((result.subset, result.score or 0.0) for result in results)
        return Scores(metrics={"score": Estimate(value, 0.0, 1.0)})


def _headline(scores: Iterable[tuple[str | None, float]]) -> float:
    subsets = defaultdict(list)
    for subset, score in scores:
        subsets[subset].append(score)
    return fmean(map(fmean, subsets.values()))


def _truth(rows: Rows) -> float:
    return _headline((row.get("subset"), row["score"]) for row in rows)


def independent(draw: random.Random) -> Rows:
    return [{"score": float(draw.random() < 0.7)} for _ in range(400)]


def clusters(draw: random.Random) -> Rows:
    """A cluster's items all score the same, and the large clusters score less."""
    rows = []
    for group in range(120):
        size = draw.choice([1, 1, 2, 3, 10])
        rows += [{"score": float(draw.random() < 0.9 - size / 20), "group": str(group)}] * size
    return rows


def sorted_by_subset(draw: random.Random) -> Rows:
    subsets = {"easy": (250, 0.95), "middling": (100, 0.6), "hard": (50, 0.2)}
    return [
        {"score": float(draw.random() < share), "subset": name}
        for name, (size, share) in subsets.items()
        for _ in range(size)
    ]


async def gate(engine: Engine, layout: Layout, seed: int) -> bool:
    """A floor at the true score must pass, and one a hair above it must fail."""
    rows, is_above = layout(random.Random(seed)), seed % 2
    benchmark = Simulated(dataset=rows, seed=seed, min_score=_truth(rows) + is_above * 1e-6)
    decision = (await engine.run(benchmark)).decision
    return not decision or decision.outcome != ("failed" if is_above else "passed")


async def precision(engine: Engine, layout: Layout, seed: int) -> bool:
    rows = layout(random.Random(seed))
    summary = await engine.run(Simulated(dataset=rows, seed=seed, precision=0.12))
    figure = summary.metrics["score"]
    return not figure.low <= _truth(rows) <= figure.high


async def race(engine: Engine, layout: Layout, seed: int) -> bool:
    """The ten cells have the same scores, dealt differently among like groups."""
    draw = random.Random(seed)
    rows = layout(draw)
    cells = {str(n): Simulated(dataset=_dealt(rows, draw), seed=seed) for n in range(10)}
    with tempfile.TemporaryDirectory() as folder:
        summaries = await engine.race(cells, folder)
    return any(not each.decision or each.decision.outcome != "tied" for each in summaries.values())


def _dealt(rows: Rows, draw: random.Random) -> Rows:
    groups, alike, scores = defaultdict(list), defaultdict(list), {}
    for number, row in enumerate(rows):
        groups[row.get("group", number)].append(row)
    for name, members in groups.items():
        alike[len(members), members[0].get("subset")].append(name)
    for names in alike.values():
        for name, other in zip(names, draw.sample(names, len(names)), strict=True):
            scores[name] = groups[other][0]["score"]
    return [{**row, "score": scores[row.get("group", number)]} for number, row in enumerate(rows)]


async def count_wrong(trial: Callable[[int], Awaitable[bool]], trials: int) -> int:
    return sum([await trial(seed) for seed in range(trials)])


async def main(names: list[str], trials: int) -> None:
    async with Engine() as engine:
        for rule, count in ((gate, trials), (precision, trials), (race, trials // 4)):
            if names and rule.__name__ not in names:
                continue
            for layout in (independent, clusters, sorted_by_subset):
                wrong = await count_wrong(partial(rule, engine, layout), count)
                what = f"{rule.__name__}, {layout.__name__.replace('_', ' ')} (at most 5%)"
                report(what, f"{wrong} of {count}: {wrong / count:.1%}", wrong <= 0.05 * count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=400, help="A quarter as many for races.")
    parser.add_argument("rules", nargs="*", help="Any of gate, precision, race (default: all).")
    arguments = parser.parse_args()
    asyncio.run(main(arguments.rules, arguments.trials))
