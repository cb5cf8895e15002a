"""Several rewards as one."""

import asyncio
import math
import pickle
from pathlib import Path

import pytest

from checkers import Judge, Math
from engine import InputError, RewardFunction
from tests.support import read_jsonl


def short(response, limit):
    return len(response) <= limit


def test_the_parts_that_apply_are_summed_and_each_is_logged(caplog):
    async def tidy(response):
        return None if response == "7" else -1 / len(response.strip("!"))

    logged, parts = {}, {"right": Math(), "short": short, "tidy": tidy}
    columns = {"answer": ["12", "12", None, None, "12"], "limit": [2, 2, 9, None, 9]}
    with RewardFunction(parts, weights={"short": 0.1}, out="run") as reward:
        texts = ["12", "= 13", "ab", "7", "!"]
        found = reward(["Q"] * 5, texts, **columns, log_metric=logged.__setitem__)
        assert found == pytest.approx([1 + 0.1 - 0.5, -0.25, 0.1 - 0.5, None, None])
        assert logged == pytest.approx(
            {
                "rewards/mix/unscored": 0.4,
                "rewards/mix/right/mean": 1 / 3,
                "rewards/mix/short/mean": 0.75,
                "rewards/mix/tidy/mean": -1.25 / 3,
            }
        )
        reward(["Q"], ["7"], answer=[7], limit=[None], log_metric=logged.__setitem__)
        assert math.isnan(logged["rewards/mix/short/mean"])
    [warning] = caplog.messages
    assert "tidy: `tidy` raised" in warning
    assert len(read_jsonl("run/short/results.jsonl")) == 4


def test_the_parts_run_at_once():
    async def meets(response):
        await both.wait()
        return 1

    both = asyncio.Barrier(2)
    with RewardFunction({"a": meets, "b": meets}, deadline=30) as reward:
        assert reward(["Q"], ["A"]) == [2]


def test_a_row_that_one_part_refuses_costs_nothing_in_another(provider):
    judge = Judge(model="openai/m", base_url=provider.url, template="{{ response }}", scale=(0, 9))
    reward = RewardFunction({"judge": judge, "short": short})
    with reward, pytest.raises(InputError, match=r"row 1: missing the field `limit`.*part `short`"):
        reward(["Q"], ["A"], limt=[3])
    assert not provider.bodies


def test_a_plain_function_is_a_reward_that_can_be_pickled():
    with pickle.loads(pickle.dumps(RewardFunction(short))) as reward:
        assert reward(["Q"] * 3, ["abc"] * 3, limit=[3, 2, None]) == [1, 0, None]
        assert reward.__name__ == "short"


@pytest.mark.parametrize(
    ("source", "weights", "message"),
    [
        ({"short": short}, {"shrot": 1}, "did you mean `short`"),
        ({"short": short}, {"short": math.nan}, "finite number"),
        ({"../short": short}, None, "named with letters"),
        ({}, None, "a mix has parts"),
        ({"right": Math}, None, "a benchmark with its options"),
        (short, {"short": 1}, "is for a mix"),
    ],
)
def test_a_mistake_is_refused_at_once(source, weights, message):
    with pytest.raises(InputError, match=message):
        RewardFunction(source, weights=weights, out="run")
    assert not Path("run").exists()
