"""Several servers that hold one model."""

import asyncio
import os
import re
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest

from checkers import RewardBenchGen
from engine import Engine, InputError, RunStopped
from engine import Provider as Named
from tests.support import (
    in_process,
    need,
    pairs,
    read_jsonl,
    start_engine,
    wait_until,
    write_jsonl,
)
from tests.support.provider import RESET, Provider, failure, longer_wins, user_text

pytestmark = pytest.mark.virtual_time


@pytest.fixture
def other():
    with Provider() as server:
        yield server


async def judge(urls, rows, out=None, **options):
    async with Engine(8) as shared:
        benchmark = RewardBenchGen(model="openai/m", base_url=urls, dataset=rows, **options)
        return await shared.run(benchmark, out=out)


def questions(server):
    return {re.search(r"Question \d+", user_text(body))[0] for body in server.bodies}


async def test_the_load_goes_by_what_each_has_in_flight(provider, other):
    other.delay = 1.0
    assert (await judge([provider.url, other.url], pairs(200))).complete
    assert (provider.most_in_flight <= 5, other.most_in_flight) == (True, 4)
    assert len(provider.bodies) > 3 * len(other.bodies)


async def test_an_items_calls_stay_together(provider, other):
    async with Engine(providers={"lab": Named(base_url=[provider.url, other.url])}) as shared:
        await shared.run(RewardBenchGen(model="lab/m", dataset=pairs(40), votes=5))
    assert len(provider.bodies) + len(other.bodies) == 200
    assert min(len(provider.bodies), len(other.bodies)) >= 50
    assert not questions(provider) & questions(other)


@pytest.mark.parametrize("status", [None, 500, 503, 401, 403, 404])
async def test_one_that_fails_is_left_and_used_again_when_it_returns(provider, other, status):
    answered = []

    def respond(body):
        if len(provider.bodies) < 150:
            return failure(status) if status else RESET
        answered.append(body)
        return longer_wins(body)

    provider.delay, other.delay, other.respond = 0.1, 0.1, respond
    async with Engine(8) as shared:
        run = await shared.start(
            RewardBenchGen(model="m", base_url=[provider.url, other.url], dataset=pairs(20_000))
        )
        async with asyncio.timeout(60):
            while len(answered) < 50:  # another thread adds them
                await asyncio.sleep(0.02)
        run.stop()
    assert run.progress.errors == 0
    assert len(other.bodies) - len(answered) <= 60


async def test_the_run_stops_only_when_all_have_failed(provider, other):
    provider.respond = other.respond = lambda body: failure(401)
    with pytest.raises(RunStopped, match=r"openai/m at http.*key was refused"):
        await judge([provider.url, other.url], pairs(100))


async def test_a_row_that_all_of_them_block_fails_alone_on_a_resume(provider, other):
    provider.respond = other.respond = lambda body: (
        failure(403) if "Question 3?" in user_text(body) else longer_wins(body)
    )
    for _ in range(2):
        summary = await judge([provider.url, other.url], pairs(9), "run")
        assert (summary.counts.scored, summary.refused) == (8, 1)


async def test_calls_are_kept_and_reused_when_replicas_are_added(provider, other):
    both = [other.url + "?key=SECRET", provider.url]
    await judge(provider.url, pairs(5), "one")
    assert (await judge(both, pairs(5), "two", reuse="one")).complete
    assert (await judge(both, pairs(5), "one")).complete
    assert len(provider.bodies) + len(other.bodies) == 5
    assert "SECRET" not in Path("two/run.json").read_text()


@pytest.mark.parametrize(
    ("urls", "options", "cause"),
    [
        ("http://127.0.0.1:1/v1,http://127.0.0.1:2/v1", {}, "--base-url A B"),
        (["http://127.0.0.1:1/v1", 2], {}, "a list of them"),
        (["http://127.0.0.1:1/v1", "http://127.0.0.1:2/v1"], {"batch": True}, "takes one"),
    ],
)
async def test_mistakes(urls, options, cause):
    with pytest.raises(InputError, match=cause):
        await judge(urls, pairs(1), **options)


def test_replicas_in_a_file_of_runs(provider, other):
    write_jsonl("pairs.jsonl", pairs(20))
    Path("engine.toml").write_text(
        f'[providers.lab]\nbase_url = ["{provider.url}", "{other.url}"]\n'
        '[[run]]\nbenchmark = "rewardbench-gen"\nmodel = "lab/m"\ndataset = "pairs.jsonl"\n'
    )
    assert in_process("run").returncode == 0
    assert min(len(provider.bodies), len(other.bodies)) >= 5


@contextmanager
def llama_server(home, port):
    command = [home / "bin/llama-server", "-m", home / "model-q8.gguf", "--offline", "--metrics"]
    command += ["--host", "127.0.0.1", "--port", str(port), "-c", "2048", "-np", "2", "-t", "1"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            yield server
        finally:
            server.kill()


def tokens_made(port):
    """By the server's own count since it started, or `None` while it is not ready."""
    try:
        metrics = httpx.get(f"http://127.0.0.1:{port}/metrics", timeout=30).text
    except httpx.TransportError:
        return None
    found = re.search(r"^llamacpp:tokens_predicted_total (\d+)", metrics, re.MULTILINE)
    return found and int(found[1])


def test_a_real_replica_is_killed_and_restarted():
    home = Path(need(os.environ.get("ENGINE_TEST_LLAMA"), "set ENGINE_TEST_LLAMA to llama.cpp"))
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        ports = [each.getsockname()[1] for each in (a, b)]
    write_jsonl("prompts.jsonl", [{"id": n, "prompt": f"Count from {n}."} for n in range(2000)])
    command = ["run", "generate", "--model", "smol", "--dataset", "prompts.jsonl", "--out", "run"]
    command += ["--max-tokens", 2, "--allow-truncated", "--n-concurrent", 4, "--base-url"]
    with ExitStack() as stack:
        _, second = (stack.enter_context(llama_server(home, port)) for port in ports)
        wait_until(lambda: None not in map(tokens_made, ports), 120)
        run = start_engine(*command, *(f"http://127.0.0.1:{port}/v1" for port in ports))
        stack.callback(run.kill)
        wait_until(lambda: all(map(tokens_made, ports)), 120)
        second.kill()
        before = tokens_made(ports[0])
        wait_until(lambda: tokens_made(ports[0]) >= before + 12, 120)
        stack.enter_context(llama_server(home, ports[1]))
        wait_until(lambda: (tokens_made(ports[1]) or 0) >= 6, 120)
        run.terminate()
        said = run.communicate()[1]
    assert "is left out until it answers again" in said
    assert "is answering again" in said
    statuses = [result["status"] for result in read_jsonl("run/results.jsonl")]
    assert len(statuses) >= 9
    assert "error" not in statuses
