"""The same rows give the same requests and the same results, by whichever way they come."""

import json
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from checkers import IFEval, Judge, RewardBenchGen
from engine import Engine, RewardFunction
from tests.support import in_process, read_jsonl, write_jsonl
from tests.support.every_way import ROWS, flags, options, outcomes, respond, sent

pytestmark = pytest.mark.anyio

KINDS = {"judge": Judge, "rewardbench-gen": RewardBenchGen, "ifeval": IFEval}


@pytest.fixture(params=KINDS)
def name(request, provider):
    provider.respond = respond
    write_jsonl("rows.jsonl", ROWS[request.param])
    return request.param


@pytest.fixture
def expected(name, provider):
    async def run():
        async with Engine() as engine:
            await engine.run(KINDS[name](dataset="rows.jsonl", **options(name, provider)), "file")

    with ThreadPoolExecutor() as thread:  # as an async test's loop is already set up in this one
        thread.submit(anyio.run, run).result()
    results = outcomes(read_jsonl("file/results.jsonl"))
    assert len({score for _, score, _ in results}) > 1
    return sent(provider), results


@pytest.mark.parametrize("rows", [list, iter])
@pytest.mark.parametrize("out", [None, "run"])
async def test_a_stream(name, provider, expected, rows, out):
    benchmark = KINDS[name](dataset=rows(ROWS[name]), **options(name, provider))
    async with Engine() as engine, engine.stream(benchmark, out) as results:
        found = outcomes([result async for result in results])
    assert (sent(provider), found) == expected


async def test_a_shuffled_run(name, provider, expected):
    async with Engine() as engine:
        await engine.run(
            KINDS[name](dataset=ROWS[name], shuffle=True, **options(name, provider)), "run"
        )
    assert (sent(provider), outcomes(read_jsonl("run/results.jsonl"))) == expected


@pytest.mark.parametrize("out", [None, "run"])
@pytest.mark.parametrize("at_a_time", [1, 100])
async def test_a_scorer(name, provider, expected, at_a_time, out):
    rows, found = ROWS[name], []
    async with (
        Engine() as engine,
        engine.scorer(KINDS[name](**options(name, provider)), out) as scorer,
    ):
        for start in range(0, len(rows), at_a_time):
            found += await scorer.score(rows[start : start + at_a_time])
    requests, results = expected
    assert sent(provider) == requests
    assert [(r.status, r.score) for r in found] == [(status, score) for status, score, _ in results]


@pytest.mark.parametrize("name", ["judge", "ifeval"], indirect=True)
async def test_a_reward(name, provider, expected):
    columns = {column: [row[column] for row in ROWS[name]] for column in ROWS[name][0]}
    with RewardFunction(KINDS[name](**options(name, provider))) as reward:
        rewards = await reward.acall(columns.pop("prompt"), columns.pop("response"), **columns)
    requests, results = expected
    assert sent(provider) == requests
    assert rewards == [score for _, score, _ in results]


def test_the_command_its_dry_run_and_its_rescoring(name, provider, expected):
    command = [
        "run",
        name,
        "--dataset",
        "rows.jsonl",
        *flags(name, provider),
        "--out",
        "run",
        "--json",
    ]
    requests, results = expected
    assert json.loads(in_process(*command, "--dry-run").stdout)["requests"] == len(requests)
    assert in_process(*command).returncode == 0
    assert (sent(provider), outcomes(read_jsonl("run/results.jsonl"))) == expected
    write_jsonl("run/results.jsonl", [])
    assert in_process("rescore", "run").returncode == 0
    assert (sent(provider), outcomes(read_jsonl("run/results.jsonl"))) == ([], results)
