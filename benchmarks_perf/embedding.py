"""The engine as a guest on a service's event loop, which is asyncio's own."""

import asyncio
import gc
import resource
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks_perf.measure import report
from benchmarks_perf.pairs import pairs, write_pairs
from benchmarks_perf.server import Behaviour, serving
from checkers import RewardBenchGen
from engine import Engine

_TICK = 0.005


async def watch_the_loop(delays: list[float]) -> None:
    while True:
        started = time.perf_counter()
        await asyncio.sleep(_TICK)
        delays.append(1000 * (time.perf_counter() - started - _TICK))


async def loop_delay(url: str, dataset: Path, count: int) -> None:
    """From reading the input to writing the summary, at 1,000 requests a second."""
    delays: list[float] = []
    benchmark = RewardBenchGen(model="openai/judge", base_url=url, dataset=dataset, rpm=60_000)
    watcher, started = asyncio.create_task(watch_the_loop(delays)), time.perf_counter()
    async with Engine(256) as engine:
        summary = await engine.run(benchmark, dataset.with_name("run"))
    watcher.cancel()
    if summary.counts.scored != count:
        raise SystemExit(f"not every item was scored: {summary.counts}")
    p99 = statistics.quantiles(delays, n=100)[98]
    report("items a second, over the whole run", f"{count / (time.perf_counter() - started):,.0f}")
    report("the loop's delay, 99th percentile (under 20 ms)", f"{p99:.1f} ms", p99 < 20)
    report("the loop's longest delay", f"{max(delays):.1f} ms")


def resident_mib() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


async def many_runs(url: str) -> None:
    rows, sizes = list(pairs(20)), []
    async with Engine() as engine:
        for number in range(1, 1101):
            await engine.run(RewardBenchGen(model="openai/judge", base_url=url, dataset=rows))
            if number in (100, 1100):
                sizes.append(resident_mib())
    figure = f"{sizes[1]:.1f} / {sizes[0]:.1f} MiB = {sizes[1] / sizes[0]:.2f}"
    report("memory after 1,000 more runs / after 100 (flat)", figure, sizes[1] / sizes[0] < 1.05)


if __name__ == "__main__":
    with serving(Behaviour()) as address, tempfile.TemporaryDirectory() as scratch:
        asyncio.run(many_runs(address))
        asyncio.run(loop_delay(address, write_pairs(Path(scratch), 15_000), 15_000))
