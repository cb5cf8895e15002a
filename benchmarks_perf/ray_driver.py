"""What an item costs the driver of a Ray run, and so how many workers one driver can feed.

It starts two nodes on loopback in a network namespace, which takes root and the `ray` extra.
"""

import json
import tempfile
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path

from benchmarks_perf.measure import ENGINE, measure, report
from benchmarks_perf.pairs import write_pairs
from benchmarks_perf.server import Behaviour, serving

FEW, MANY = 1_000, 16_000
IN_FLIGHT = 256


def cpu_per_item(folder: Path, arguments: Sequence[object], env: Mapping[str, str]) -> float:
    """The command's own CPU seconds, Ray's threads included. Two sizes leave out the start-up."""
    seconds = []
    for count in (FEW, MANY):
        with tempfile.TemporaryDirectory(dir=folder) as out:
            where = ["--dataset", write_pairs(folder, count), "-o", out, "--json"]
            run = measure([ENGINE, "run", *arguments, *where], env)
        if json.loads(run.stdout)["counts"]["scored"] != count:
            raise SystemExit(f"not every item was scored: {run.stdout}")
        seconds.append(run.cpu_seconds)
    return (seconds[1] - seconds[0]) / (MANY - FEW)


def compare(
    title: str, folder: Path, arguments: Sequence[object], address: str, env: Mapping[str, str]
) -> float:
    local = cpu_per_item(folder, arguments, {})
    driver = cpu_per_item(folder, [*arguments, "--ray-address", address], env)
    report(
        f"{title}: driver's CPU for an item", f"{driver * 1e3:.3f} ms, {1 / driver:,.0f} a second"
    )
    ratio = f"{driver * 1e3:.3f} / {local * 1e3:.3f} ms = {driver / local:.2f}"
    report(f"{title}: driver / a whole local run", ratio)
    return driver


def main() -> None:
    cluster = import_module("tests.support.ray_cluster").RayCluster()
    with cluster, tempfile.TemporaryDirectory() as scratch:
        for _ in range(2):
            cluster.add_node(num_cpus=1)
        with cluster.inside(), serving(Behaviour()) as url:
            judge = ["rewardbench-gen", "--model", "openai/judge", "--base-url", url]
            runs: dict[str, Sequence[object]] = {
                "API judge": [*judge, "--n-concurrent", IN_FLIGHT],
                "reward model": ["rewardbench", "--model", "baseline/length"],
            }
            costs = [
                compare(title, Path(scratch), arguments, cluster.address, cluster.env)
                for title, arguments in runs.items()
            ]
    for rate in (10, 100):
        report(f"workers fed, at {rate} items a second each", f"{1 / max(costs) / rate:,.0f}")


if __name__ == "__main__":
    main()
