"""A benchmark that only scores its items."""

import pytest

from engine import Benchmark, Engine, Item, Outcome, Weighting

ROWS = [(1, "easy", "a"), (1, "easy", "a"), (1, "easy", "a"), (0, "hard", "b")]


class Given(Benchmark, kw_only=True, frozen=True):
    async def items(self, data):
        for number, (score, subset, group) in enumerate(ROWS):
            yield Item(str(number), score, subset=subset, group=group)

    async def evaluate(self, item, ports):
        return Outcome(score=item.data)


@pytest.mark.parametrize(
    ("weighting", "headline"),
    [
        (Weighting(), 0.75),
        (Weighting(by_group=True), 0.5),
        (Weighting(subsets={"easy": 1, "hard": 9}), 0.1),
    ],
)
@pytest.mark.parametrize("rule", [{}, {"precision": 0.01}])
async def test_the_headline_has_the_declared_weights(weighting, headline, rule):
    class Weighted(Given):
        def headline_weights(self, subsets):
            return weighting

    async with Engine() as engine:
        summary = await engine.run(Weighted(**rule))
    assert summary.metrics["score"].value == pytest.approx(headline)
    assert {name: each.value for name, each in summary.subsets.items()} == {"easy": 1, "hard": 0}


async def test_a_result_that_cannot_be_saved_fails_alone():
    class Huge(Given):
        async def evaluate(self, item, ports):
            return Outcome(score=item.data, detail={"answer": 1 if item.data else 10**5000})

    async with Engine() as engine:
        summary = await engine.run(Huge(), "run")
    assert (summary.counts.scored, summary.counts.error) == (3, 1)
