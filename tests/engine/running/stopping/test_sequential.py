"""Seeded simulations of the stopping rules. benchmarks_perf/wrong_decisions.py runs more trials."""

import random
from functools import partial

import pytest

from benchmarks_perf import wrong_decisions as cases
from engine import Engine
from engine.running.stopping.sequential import TWO_SIDED, Draw, LowerBound, MeanAbove, Population

GROUPS, TRIALS = 150, 400


def population(kind):
    """Each group's weight and score."""
    draw = random.Random(kind)
    sizes = [draw.choice([1, 1, 2, 12]) if kind == "uneven" else 1 for _ in range(GROUPS)]
    chance = {"even": lambda size: 0.5, "rare": lambda size: 0.96, "uneven": lambda size: 1 / size}
    return [(size / sum(sizes), float(draw.random() < chance[kind](size))) for size in sizes]


@pytest.mark.parametrize("kind", ["even", "rare", "uneven"])
def test_a_look_at_every_draw_keeps_each_end_within_its_share(kind):
    groups, shuffler = population(kind), random.Random(0)
    whole = Population(GROUPS, max(weight for weight, _ in groups))
    truth = sum(weight * score for weight, score in groups)
    alarms = misses = found = 0
    for _ in range(TRIALS):
        shuffler.shuffle(groups)
        test, easy = MeanAbove(truth, whole), MeanAbove(truth - 0.2, whole)
        bound = LowerBound(0.1, whole)
        for count, (weight, score) in enumerate(groups):
            for each in (test, bound, easy) if count < 100 else (test, bound):
                each.add(Draw(weight, score, score))
        alarms += test.evidence >= TWO_SIDED
        misses += bound.value > truth + 1e-9
        found += easy.evidence >= TWO_SIDED
    assert max(alarms, misses) <= 0.025 * TRIALS
    assert found > TRIALS / 2


@pytest.mark.parametrize("layout", [cases.clusters, cases.sorted_by_subset])
@pytest.mark.parametrize("rule", [cases.gate, cases.precision])
async def test_through_the_engine(rule, layout):
    async with Engine() as engine:
        assert await cases.count_wrong(partial(rule, engine, layout), 10) <= 1


async def test_ten_equal_cells_tie():
    async with Engine() as engine:
        assert await cases.count_wrong(partial(cases.race, engine, cases.clusters), 1) == 0
