"""A benchmark whose rows say what they score, for tests of the stopping rules."""

import random
from collections import defaultdict

import anyio

from engine import Benchmark, Engine, Estimate, Item, ItemError, Outcome, Sample, Scores, Weighting


class Recorded(Benchmark, kw_only=True, frozen=True):
    """`asked` lists the ids evaluated, `failing` ones are errors, and `pause` delays each."""

    def __post_init__(self):
        vars(self).update(asked=[], failing=set(), pause=None)

    def having(self, **attributes):
        vars(self).update(attributes)
        return self

    async def items(self, data):
        async for row in data.rows(self.dataset, dict):
            fields = row.value
            names = {name: fields.get(name) for name in ("subset", "group")}
            yield Item(row.name(fields.get("id")), fields, task="", origin=row.origin, **names)

    async def evaluate(self, item, ports):
        self.asked.append(item.id)
        if self.pause:
            await self.pause(item)
        if item.id in self.failing:
            raise ItemError("the server is away")
        return Outcome(score=item.data["score"], detail={"score": item.data["score"]})

    def summarize(self, results):
        sample = Sample()
        for result in results:
            sample.add(result.score, result.group)
        return Scores(metrics={"score": sample.estimate()})


class MeanOf(Recorded, kw_only=True, frozen=True):
    """The headline is the mean of the subsets' means, or of the groups'."""

    parts: str

    def headline_weights(self, subsets):
        if self.parts == "group":
            return Weighting(by_group=True)
        return Weighting(subsets=dict.fromkeys(subsets, 1.0))

    def summarize(self, results):
        parts = defaultdict(Sample)
        for result in results:
            parts[getattr(result, self.parts)].add(result.score)
        value = sum(sample.mean for sample in parts.values()) / len(parts)
        return Scores(metrics={"macro": Estimate(value, 0.0, 1.0)})


def rows(count, share, seed=0, **fields):
    """Exactly that share of them score 1."""
    scores = [float(n < round(count * share)) for n in range(count)]
    random.Random(seed).shuffle(scores)
    return [{"id": f"q{n}", "score": score, **fields} for n, score in enumerate(scores)]


async def wrong_ones_are_slow(item):
    for _ in range(1 if item.data["score"] else 40):
        await anyio.lowlevel.checkpoint()


async def run(benchmark, out=None, n_concurrent=8):
    async with Engine(n_concurrent) as engine:
        return await engine.run(benchmark, out)


async def race(cells, out="race", n_concurrent=8):
    async with Engine(n_concurrent) as engine:
        return await engine.race(cells, out)
