import sys
from importlib.util import find_spec

import pytest

from tests.support import need, wait_until
from tests.support.provider import Provider
from tests.support.ray_cluster import RayCluster, can_isolate


@pytest.fixture(scope="module")
def two_nodes():
    need(find_spec("ray"), 'install Ray: pip install ".[ray]"')
    need(can_isolate(), "Ray is started only in a network namespace, which needs root and `ip`")
    with RayCluster() as cluster:
        cluster.add_node(num_cpus=1, resources={"docker": 2})
        cluster.add_node(num_cpus=1, resources={"docker": 2})
        yield cluster


@pytest.fixture
def cluster(two_nodes, monkeypatch):
    """The test runs in Ray's network, and must leave no worker behind."""
    for name, value in two_nodes.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with two_nodes.inside():
        yield two_nodes
        wait_until(lambda: not two_nodes.actors())
        if ray := sys.modules.get("ray"):
            ray.shutdown()  # or it would end this process a minute after the cluster has gone


@pytest.fixture
def provider(cluster):
    with Provider() as server:
        yield server
