"""The real command against servers that limit it without saying so.

python -m benchmarks_perf.pace [bucket] [minute] [background] [queue]
"""

# mypy: allow-untyped-calls

import asyncio
import json
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks_perf.measure import ENGINE, measure, report
from benchmarks_perf.pairs import write_pairs
from tests.support.provider import Provider, failure


def sweep(count: int, respond: Callable[[Any], Any], *flags: object) -> tuple[float, int]:
    """The seconds from the first request to the last, and their number. No item may fail."""
    with Provider(respond) as server, tempfile.TemporaryDirectory() as folder:
        command = [ENGINE, "run", "rewardbench-gen", "--model", "judge", "--base-url", server.url]
        where = ["--dataset", write_pairs(Path(folder), count), "--out", f"{folder}/run"]
        run = measure([*command, *where, *flags, "--json"])
        if json.loads(run.stdout)["counts"]["scored"] != count:
            raise SystemExit(f"not every item was scored: {run.stdout}")
        return server.times[-1] - server.times[0], len(server.times)


def answer_if(admits: Callable[[], bool], status: int = 429) -> Callable[[Any], Any]:
    return lambda body: asyncio.sleep(0.2, "[[A]]") if admits() else failure(status)


def report_quota(name: str, used: float, refused: float) -> None:
    report(f"{name}: share used (at least 90%)", f"{used:.1%}", used >= 0.9)
    report(f"{name}: requests refused (at most 10%)", f"{refused:.1%}", refused <= 0.1)


def bucket() -> None:
    count, rate = 6000, 200
    level, last = float(rate), time.monotonic()

    def admits() -> bool:
        nonlocal level, last
        now = time.monotonic()
        level, last = min(rate, level + (now - last) * rate), now
        level -= (is_admitted := level >= 1)
        return is_admitted

    seconds, requests = sweep(count, answer_if(admits), "--n-concurrent", 512)
    # The bucket starts full.
    report_quota("200 a second", count / (rate * (seconds + 1)), 1 - count / requests)


def minute() -> None:
    """Three whole windows, and the start of a fourth."""
    quota, asked, starts = 1200, Counter[int](), list[float]()

    def admits() -> bool:
        starts.append(time.monotonic())
        asked[window := int((starts[-1] - starts[0]) / 60)] += 1
        return asked[window] <= quota

    _, requests = sweep(count := 3 * quota + 20, answer_if(admits))
    used = sum(min(asked[window], quota) for window in range(3)) / (3 * quota)
    report_quota("1,200 a minute", used, 1 - count / requests)


def background() -> None:
    draw = random.Random(0)
    throttled, failed = (
        sweep(2000, answer_if(lambda: draw.random() < 0.5, status), "--max-retries", 30)[0]
        for status in (429, 500)
    )
    figure = f"{throttled:.1f} / {failed:.1f} s = {throttled / failed:.2f}"
    report("half of all requests get 429 / get 500", figure)


def queue() -> None:
    count, workers, each = 1000, asyncio.Semaphore(8), 0.25

    async def work() -> str:
        async with workers:
            return await asyncio.sleep(each, "[[A]]")

    # Shielded, as such a server goes on with a request whose client has left.
    _, requests = sweep(
        count, lambda body: asyncio.shield(work()), "--n-concurrent", 500, "--timeout", 10
    )
    report("8 workers, 500 in flight: requests for 1,000 items", f"{requests:,}", requests == count)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (bucket, minute, background, queue)}
    for name in sys.argv[1:] or parts:
        parts[name]()
