"""A result that later replies show to be wrong counts nowhere."""

import shutil
from pathlib import Path

import anyio
import pytest
from aiohttp import web
from msgspec.structs import replace

from checkers import RewardBenchGen
from engine import Engine, RunStopped
from tests.support import pairs, read_jsonl
from tests.support.provider import Provider, completion, longer_wins, user_text

WINDOW = 1024


def cutting(body):
    usage = {"prompt_tokens": min(len(user_text(body)) // 4, WINDOW), "completion_tokens": 5}
    return completion(longer_wins(body), usage=usage)


def rows_of(*sizes):
    """Two prompts must be of unlike sizes to show that one count is a window."""
    return [{**row, "prompt": "海" * n} for row, n in zip(pairs(len(sizes)), sizes, strict=True)]


def judge(provider, **options):
    return RewardBenchGen(model="openai/m", base_url=provider.url, **options)


async def test_a_kill_leaves_no_result_of_a_cut_prompt(provider):
    def respond(body):
        if len(provider.bodies) == 4:
            shutil.copytree("run", "killed")
        return cutting(body)

    provider.respond, benchmark = respond, judge(provider, dataset=rows_of(9000, 20_000, 5, 6))
    for folder in ("run", "killed"):
        assert (await Engine(1).run(benchmark, folder)).counts.error == 2


@pytest.mark.parametrize("out", [None, Path("run")])
async def test_a_scorer_does_not_remember_the_result_of_a_cut_prompt(provider, out):
    provider.respond, (first, second) = cutting, rows_of(9000, 20_000)
    async with Engine() as shared, shared.scorer(judge(provider), out=out) as scorer:
        statuses = [(await scorer.score([row]))[0].status for row in (first, second, first)]
    assert statuses == ["scored", "error", "error"]


async def test_a_gate_decides_nothing_from_prompts_that_prove_to_be_cut(provider):
    async def respond(body):
        if len(user_text(body)) > 15_000:  # the evidence comes once the gate has seen enough
            await anyio.sleep(0.5)
        return cutting(body)

    provider.respond = respond
    gate = judge(provider, dataset=rows_of(*range(9000, 9029), 20_000), min_score=0.3)
    with pytest.raises(RunStopped, match="cut the prompt") as stopped:
        await Engine(30).run(gate, "run")
    assert (stopped.value.summary.decision, stopped.value.summary.counts.scored) == (None, 0)


async def test_an_item_that_is_still_under_way_is_retracted_too(provider):
    async def respond(body):
        await anyio.sleep(0.3 if body["model"] == "slow" else 0)
        return cutting(body) if body["model"] == "m" else longer_wins(body)

    provider.respond = respond
    models = ["openai/m", "openai/slow", "openai/third"]
    ensemble = replace(judge(provider, dataset=rows_of(9000, 20_000)), model=models)
    async with Engine() as shared, shared.stream(ensemble) as results:
        assert [result.status async for result in results] == ["error", "error"]


async def test_a_scorer_with_a_folder_stops_when_its_server_has_other_weights(monkeypatch):
    async def models(request):
        return web.json_response({"data": [{"id": "m", "root": root}]})

    monkeypatch.setattr("engine.running.scorer._ASK_FOR_WEIGHTS_EVERY", 0.01)
    server, root = Provider(), "/old"
    server.app.router.add_get("/v1/models", models)
    with server:
        async with Engine() as shared, shared.scorer(judge(server), out="run") as scorer:
            root = "/new"
            with anyio.fail_after(10), pytest.raises(RunStopped, match="two models"):
                while await scorer.score(pairs(1)):
                    await anyio.sleep(0.01)
    assert read_jsonl("run/results.jsonl")[-1]["status"] == "error"
