"""Scoring lists of rows with a benchmark that stays open."""

import asyncio
import json
import random
from contextlib import closing
from pathlib import Path

import anyio
import pytest
from msgspec.structs import replace

from checkers import Judge, RewardBench, RewardBenchGen
from engine import Engine, InputError, RunStopped
from engine.analysis.kept import Inputs
from engine.storage.folder import SavedRun
from tests.engine.running.test_resources import until
from tests.support import pairs, read_jsonl
from tests.support.probes import Weights
from tests.support.provider import failure, user_text


@pytest.fixture
def rater(provider):
    """A judge that gives each row the rating that the row names."""

    async def respond(body):
        rating = user_text(body).split()[0]
        await asyncio.sleep(random.random() / 100)
        return {"refuse": failure(400), "key": failure(401)}.get(rating, f"Rating: {rating}")

    provider.respond = respond
    return Judge(model="openai/m", base_url=provider.url, template="{{ n }}", scale=(0, 100))


def rows(*ratings):
    return [{"n": rating} for rating in ratings]


async def test_many_tasks_get_their_results_in_order_under_the_limit(provider, rater):
    lists = [list(range(start, start + start % 7)) for start in range(40)]
    async with Engine(5) as engine, engine.scorer(rater) as scorer:
        found = await asyncio.gather(*(scorer.score(rows(*each)) for each in lists))
    assert [[round(100 * result.score) for result in each] for each in found] == lists
    assert provider.most_in_flight <= 5


async def test_a_failed_row_keeps_its_place_and_equal_ids_are_allowed(rater):
    async with Engine() as engine, engine.scorer(rater) as scorer:
        results = await scorer.score([{"id": "a", "n": n} for n in (1, "refuse", "none", 1)])
    assert [result.status for result in results] == ["scored", "error", "unreadable", "scored"]


async def test_a_row_that_the_benchmark_skips_is_an_error_in_its_place(provider):
    turns = [{"role": role, "content": "?"} for role in ["user", "assistant"] * 3][:-1]
    provider.respond = lambda body: f"Rating: [[{2 if 'No.' in str(body) else 9}]]"
    benchmark = RewardBenchGen(model="openai/m", base_url=provider.url, score_w_ratings=True)
    async with Engine() as engine, engine.scorer(benchmark) as scorer:
        skipped, scored = await scorer.score([{**pairs(1)[0], "prompt": turns}, *pairs(1)])
    assert (skipped.status, scored.score) == ("error", 1.0)
    assert skipped.error.startswith("skipped: ")


@pytest.mark.virtual_time
async def test_it_can_be_used_again_after_a_bad_row_a_stop_or_a_cancellation(provider, rater):
    async with Engine() as engine, engine.scorer(rater) as scorer:
        with pytest.raises(InputError, match="row 2"):
            await scorer.score([{"n": 1}, {"other": 1}])
        assert not provider.bodies
        with pytest.raises(RunStopped, match="key"):
            await scorer.score(rows("key"))
        with anyio.move_on_after(0.001):
            await scorer.score(rows(*range(100)))
        assert [result.score for result in await scorer.score(rows(50))] == [0.5]


async def test_closing_ends_the_calls_under_way(provider, rater):
    provider.delay = 600
    async with Engine() as engine:
        async with engine.scorer(rater) as scorer:
            call = asyncio.create_task(scorer.score(rows(1)))
            await until(lambda: provider.in_flight)
        for ended in (call, scorer.score(rows(1))):
            with pytest.raises(RunStopped, match="closed"):
                await ended


async def test_it_shares_its_model_with_runs(monkeypatch):
    weights = Weights(monkeypatch)
    async with Engine() as engine, engine.scorer(RewardBench(model="weights/a")) as scorer:
        for _ in range(3):
            await scorer.score(pairs(2))
        await engine.run(RewardBench(model="weights/a", dataset=pairs(2)))
    assert weights.loads == {"a": 1}


async def test_a_model_that_never_waits_does_not_hold_up_the_loop():
    async with Engine() as engine, engine.scorer(RewardBench(model="baseline/length")) as scorer:
        other_work = asyncio.create_task(asyncio.sleep(0))
        for _ in range(3):
            await scorer.score(pairs(1))
        assert other_work.done()


async def test_mistakes_are_named(rater):
    async with Engine() as engine:
        with pytest.raises(InputError, match="leave out `dataset`"):
            async with engine.scorer(RewardBench(model="baseline/length", dataset=pairs(1))):
                pass
        async with engine.scorer(rater) as scorer:
            with pytest.raises(InputError, match="a list of rows, not dict"):
                await scorer.score({"n": 1})


async def test_a_folder_keeps_the_results_and_the_budget(provider, rater):
    capped = replace(rater, price="100,100", max_tokens=10, max_cost=0.2)
    async with Engine(1) as engine:
        async with engine.scorer(capped, "run") as scorer:
            first = await scorer.score(rows(*range(100)))
        paid = [result for result in first if result.status == "scored"]
        assert 0 < len(paid) == len(provider.bodies) < 100
        async with engine.scorer(capped, "run") as scorer:
            again = await scorer.score(rows(*range(len(paid))))
            assert [result.score for result in again] == [result.score for result in paid]
            with pytest.raises(RunStopped, match="budget"):
                for rating in range(100):
                    await scorer.score(rows(rating))
    costs = [call["reply"]["usage"]["cost"] for call in read_jsonl("run/calls.jsonl")]
    assert len(costs) == len(provider.bodies) and 0.1 < sum(costs) <= 0.2
    assert json.loads(Path("run/summary.json").read_text())["stopped"]["kind"] == "budget"


async def test_one_row_does_not_wait_for_another_callers_queue(provider, rater):
    async with Engine(2) as engine, engine.scorer(rater) as scorer:
        many = asyncio.create_task(scorer.score(rows(*[1] * 100)))
        await until(lambda: provider.bodies)
        await scorer.score(rows(2))
        assert len(provider.bodies) < 50
        await many


async def test_a_folder_knows_a_row_wherever_it_is_in_the_list(provider):
    provider.respond = lambda body: "Rating: 1"
    servers = {"base_url": provider.url, "generate_base_url": provider.url}
    judge = Judge(model="m", generate="w", template="{{ response }}", scale=(0, 1), **servers)
    async with Engine() as engine, engine.scorer(judge, "run") as scorer:
        for prompts in ("AB", "BA"):
            await scorer.score([{"prompt": prompt} for prompt in prompts])
        with SavedRun(Path("run")) as as_if_killed, closing(Inputs(as_if_killed)) as inputs:
            assert len(list(inputs.reader)) == 2
    assert len(provider.bodies) == 4
