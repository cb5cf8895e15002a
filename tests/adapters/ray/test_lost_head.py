"""A cluster of its own, as it does not survive."""

import json
from importlib.util import find_spec

from tests.support import need, pairs, start_engine, wait_until, write_jsonl
from tests.support.judging import judge_command
from tests.support.provider import Provider
from tests.support.ray_cluster import RayCluster, can_isolate


def test_losing_the_head_is_an_incomplete_run_like_any_other(monkeypatch):
    need(find_spec("ray") and can_isolate(), "needs Ray, and root for a network namespace")
    write_jsonl("pairs.jsonl", pairs(2000))
    with RayCluster() as cluster:
        cluster.add_node(num_cpus=1)
        for name, value in cluster.env.items():
            monkeypatch.setenv(name, value)
        with cluster.inside(), Provider() as provider:
            provider.delay = 0.5
            more = ("--n-concurrent", 4, "--ray-address", cluster.address, "--json")
            with start_engine(*judge_command(provider, *more)) as process:
                wait_until(lambda: len(provider.bodies) > 8)
                cluster.kill_head()
                printed, said = process.communicate()
    assert (process.returncode, "head does not answer" in said) == (3, True)
    assert json.loads(printed)["counts"]["scored"] == len(provider.bodies)
