"""Each test has a cluster of its own, as it does not survive."""

import asyncio
import json
from importlib.util import find_spec

import pytest

from tests.support import need, pairs, read_jsonl, start_engine, wait_until, write_jsonl
from tests.support.judging import judge_command
from tests.support.provider import longer_wins
from tests.support.ray_cluster import RayCluster, can_isolate


@pytest.fixture
def cluster(monkeypatch):
    """The head has no CPU, so every call in flight is known to be the other node's."""
    need(find_spec("ray") and can_isolate(), "needs Ray, and root for a network namespace")
    with RayCluster() as cluster:
        cluster.add_node(num_cpus=0)
        cluster.other = cluster.add_node(num_cpus=1)
        for name, value in cluster.env.items():
            monkeypatch.setenv(name, value)
        with cluster.inside():
            yield cluster


def test_a_lost_node_costs_only_its_calls_in_flight(cluster, provider):
    held = []

    async def hang_half_way(body):
        # Only one judge of three hangs, so its items have recorded calls to replay.
        if body["model"] == "c" and len(provider.bodies) > 900 and len(held) < 64:
            held.append(body)
            await asyncio.Future()
        return longer_wins(body)

    provider.respond = hang_half_way
    write_jsonl("pairs.jsonl", pairs(600))
    more = ("--n-concurrent", 64, "--ray-address", cluster.address, "--json")
    command = judge_command(provider, *more, model="openai/a openai/b openai/c")
    with start_engine(*command) as process:
        wait_until(lambda: len(held) == 64)
        cluster.add_node(num_cpus=1)
        cluster.kill_node(cluster.other)
        printed, said = process.communicate()

    assert (process.returncode, "Lost a Ray worker" in said) == (0, True)
    assert json.loads(printed)["counts"]["scored"] == len(read_jsonl("run/results.jsonl")) == 600
    assert len(read_jsonl("run/calls.jsonl")) == 3 * 600
    assert len(provider.bodies) == 3 * 600 + 64


def test_losing_the_head_is_an_incomplete_run_like_any_other(cluster, provider):
    write_jsonl("pairs.jsonl", pairs(2000))
    provider.delay = 0.5
    more = ("--n-concurrent", 4, "--ray-address", cluster.address, "--json")
    with start_engine(*judge_command(provider, *more)) as process:
        wait_until(lambda: len(provider.bodies) > 8)
        cluster.kill_head()
        printed, said = process.communicate()
    assert (process.returncode, "head does not answer" in said) == (3, True)
    assert json.loads(printed)["counts"]["scored"] == len(provider.bodies)
