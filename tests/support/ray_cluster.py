"""A real Ray cluster on loopback, in a network namespace from which nothing else can be reached."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]

_CLONE_NEWNET = 0x40000000
_ISOLATED = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def can_isolate():
    probe = [*_ISOLATED, "true"]
    return (
        bool(shutil.which("unshare")) and not subprocess.run(probe, capture_output=True).returncode
    )


class RayCluster:
    """The first node added is the head. Drivers and servers must be started `inside` it."""

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))  # short: it holds sockets
        (self.folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        self.env = {
            "HOME": str(self.folder),
            "RAY_TMPDIR": str(self.folder),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        # Nodes inherit no key, so a worker that has one was given it by the driver.
        kept = {name: os.environ[name] for name in ("PATH", "DOCKER_HOST") if name in os.environ}
        quick = {"RAY_health_check_period_ms": "500", "RAY_health_check_initial_delay_ms": "0"}
        self._keeper = subprocess.Popen(
            [*_ISOLATED, sys.executable, "-m", "tests.support.ray_nodes"],
            env={**kept, **quick, **self.env, "PYTHONPATH": str(ROOT)},
            cwd=self.folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        return self

    def __exit__(self, *_):
        self._keeper.communicate(timeout=60)
        shutil.rmtree(self.folder, ignore_errors=True)

    def add_node(self, env=None, **resources):
        """Return the node's id. `resources` are those of `ray.cluster_utils.Cluster.add_node`."""
        node = self._ask("add", env=env or {}, **resources)
        self.address = node["address"]
        self.env["RAY_AUTH_MODE"] = node["auth"]
        return node["id"]

    def kill_node(self, node):
        self._ask("kill", node=node)

    def kill_head(self):
        self._ask("kill_head")

    def actors(self):
        """Those that are alive or waiting to start, each with its `pid`, `node` and `state`."""
        return self._ask("actors")

    @contextmanager
    def inside(self):
        """Move this thread, with the sockets and processes that it makes, to Ray's network."""
        with (
            Path("/proc/thread-self/ns/net").open() as ours,
            Path(f"/proc/{self._keeper.pid}/ns/net").open() as rays,
        ):
            _enter(rays)
            try:
                yield
            finally:
                _enter(ours)

    def _ask(self, command, **arguments):
        print(json.dumps([command, arguments]), file=self._keeper.stdin, flush=True)
        return json.loads(self._keeper.stdout.readline())


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot enter the network namespace")
