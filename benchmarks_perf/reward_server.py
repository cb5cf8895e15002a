"""`engine serve` under one-row requests from 256 clients, beside the judge called directly.

The judge takes 100 ms, and the clients together offer a set rate of rows that never repeat. The
server has one core, and the clients and the judge share the others. It needs Linux.
Usage: python -m benchmarks_perf.reward_server [SECONDS [RATE]]
"""

import asyncio
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from multiprocessing import active_children
from pathlib import Path
from statistics import median, quantiles
from urllib.parse import urlsplit

import msgspec
import uvloop

from benchmarks_perf.measure import ENGINE, report
from benchmarks_perf.server import Behaviour, serving

CLIENTS = 256
RATE = 2000
LATENCY = 0.1
TEXT = "the model answer because value should which every result first under list of " * 6
REPLY = "The response follows the request closely, and is correct. " * 4 + "\n\nVerdict: yes"
CONFIG = """
n_concurrent = 512

[rewards.helpful]
benchmark = "judge"
model = "openai/judge"
base_url = "{url}"
template = "Is the response helpful?\\n\\n{{{{ prompt }}}}\\n\\n{{{{ response }}}}"
choices = ["yes", "no"]
"""
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_numbers = count()


def one_row() -> bytes:
    return msgspec.json.encode({"rows": [{"prompt": TEXT, "response": f"{next(_numbers)} {TEXT}"}]})


async def load(url: str, seconds: float, rate: float, expected: bytes) -> tuple[list[float], float]:
    """Each request's latency, and the rate reached. A client sends its next only after a reply."""
    address, latencies = urlsplit(url), list[float]()
    head = f"POST {address.path} HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n".encode()
    connections = [
        await asyncio.open_connection(address.hostname, address.port) for _ in range(CLIENTS)
    ]
    start, turns = time.perf_counter(), int(seconds * rate / CLIENTS)

    async def client(number: int) -> None:
        reader, writer = connections[number]
        for turn in range(turns):
            await asyncio.sleep(start + (turn * CLIENTS + number) / rate - time.perf_counter())
            body, sent = one_row(), time.perf_counter()
            writer.write(head % len(body) + body)
            length = _LENGTH.search(await reader.readuntil(b"\r\n\r\n"))
            if expected not in (reply := await reader.readexactly(int(length[1]) if length else 0)):
                raise SystemExit(f"unexpected reply: {reply[:300]!r}")
            latencies.append(time.perf_counter() - sent)
        writer.close()

    await asyncio.gather(*map(client, range(CLIENTS)))
    return latencies, len(latencies) / (time.perf_counter() - start - median(latencies))


def keep_apart(server: int) -> None:
    """The kernel would else move processes that wake each other onto one core."""
    own, *others = sorted(os.sched_getaffinity(0))
    for thread in Path(f"/proc/{server}/task").iterdir():
        os.sched_setaffinity(int(thread.name), [own])
    for process in (os.getpid(), *(judge.pid or 0 for judge in active_children())):
        os.sched_setaffinity(process, others or [own])


@contextmanager
def reward_server(judge: str) -> Iterator[tuple[str, Callable[[], tuple[float, float]]]]:
    """Its address, and a way to read its resident MiB and CPU seconds."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "engine.toml").write_text(CONFIG.format(url=judge))
        command, variables = [ENGINE, "serve", "--port", "0"], {**os.environ, "NO_PROXY": "*"}
        with subprocess.Popen(
            command, cwd=folder, env=variables, stderr=subprocess.PIPE, text=True
        ) as process:

            def usage() -> tuple[float, float]:
                fields = Path(f"/proc/{process.pid}/stat").read_text().split()
                ticks, pages = int(fields[13]) + int(fields[14]), int(fields[23])
                return pages * os.sysconf("SC_PAGE_SIZE") / 2**20, ticks / os.sysconf("SC_CLK_TCK")

            try:
                said = process.stderr.readline() if process.stderr else ""
                if not (found := re.match(r"Serving (\S+),", said)):
                    raise SystemExit(said)
                keep_apart(process.pid)
                yield found[1], usage
            finally:
                process.kill()


def main(seconds: float = 60, rate: float = RATE) -> None:
    with (
        serving(Behaviour(latency=LATENCY, reply=REPLY)) as judge,
        reward_server(judge) as (url, usage),
    ):
        direct, _ = uvloop.run(load(f"{judge}/chat/completions", 3, rate, b"Verdict"))
        uvloop.run(load(url, seconds / 4, rate, b'"rewards":[1.0]'))
        memory, cpu = usage()
        served, reached = uvloop.run(load(url, seconds, rate, b'"rewards":[1.0]'))
        memory_after, cpu_after = usage()
    added = (median(served) - median(direct)) * 1000
    tail = (quantiles(served, n=100)[98] - quantiles(direct, n=100)[98]) * 1000
    report(f"Requests a second (target {RATE:,})", f"{reached:,.0f}", reached >= 0.99 * RATE)
    report("Latency added at the median (target 10 ms)", f"{added:.1f} ms", added < 10)
    report("Latency added at the 99th percentile", f"{tail:.1f} ms")
    report("The server's CPU for a request", f"{(cpu_after - cpu) / len(served) * 1e6:.0f} µs")
    report(
        f"Memory before and after {len(served):,} more rows",
        f"{memory:.0f} and {memory_after:.0f} MiB",
        memory_after - memory < 24,  # the index of results takes up to 16
    )


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
