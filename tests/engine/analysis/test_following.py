from contextlib import closing
from pathlib import Path

import pytest

from checkers import RewardBenchGen
from engine import Engine
from engine.analysis.following import Follower, Outdated
from tests.support import pairs
from tests.support.judging import judge


def first_name(follower, edition):
    (listed,) = follower.answer("listed", {"edition": [str(edition)], "place": ["0"]})
    return listed.address.name


async def test_a_scorers_items_can_be_listed_while_more_are_added(provider):
    benchmark = RewardBenchGen(model="openai/m", base_url=provider.url)
    async with Engine() as shared, shared.scorer(benchmark, out="run") as scorer:
        await scorer.score(pairs(1))
        with closing(Follower([Path("run")])) as follower:
            edition = follower.answer("snapshot", {})["edition"]
            await scorer.score(pairs(2, 1))
            assert first_name(follower, edition).startswith("0/")
            assert len(follower.answer("snapshot", {})["snapshot"].columns[0]) == 3


async def test_places_mean_nothing_once_a_run_has_other_items(provider):
    await judge(provider, pairs(2), out="run")
    with closing(Follower([Path("run")])) as follower:
        edition = follower.answer("snapshot", {})["edition"]
        await judge(provider, pairs(3)[::-1], out="run")
        with pytest.raises(Outdated):
            first_name(follower, edition)
