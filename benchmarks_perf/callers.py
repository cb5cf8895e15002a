"""One job through one of the interfaces of Python, as a program that can be timed whole."""

import asyncio
import json
import sys
from pathlib import Path
from typing import Any

from engine import Benchmark, Engine, RewardFunction, plugins
from engine.api.options import build

_ROWS_PER_CALL = 2048
"""A trainer's step. Nothing is in flight between two steps."""


def _steps(dataset: str) -> list[list[dict[str, Any]]]:
    rows = list(map(json.loads, Path(dataset).read_bytes().splitlines()))
    return [rows[start : start + _ROWS_PER_CALL] for start in range(0, len(rows), _ROWS_PER_CALL)]


async def run(benchmark: Benchmark, in_flight: int, out: str) -> int:
    async with Engine(in_flight) as engine:
        return (await engine.run(benchmark, out)).counts.scored


async def stream(benchmark: Benchmark, in_flight: int, out: str) -> int:
    async with Engine(in_flight) as engine, engine.stream(benchmark) as results:
        return sum([result.status == "scored" async for result in results])


async def scorer(benchmark: Benchmark, in_flight: int, dataset: str) -> int:
    scored = 0
    async with Engine(in_flight) as engine, engine.scorer(benchmark) as opened:
        for rows in _steps(dataset):
            scored += sum(result.status == "scored" for result in await opened.score(rows))
    return scored


def reward(function: RewardFunction, dataset: str) -> int:
    scored = 0
    with function:
        for rows in _steps(dataset):
            columns = {name: [row[name] for row in rows] for name in rows[0]}
            rewards = function(columns.pop("prompt"), columns.pop("response"), **columns)
            scored += sum(each is not None for each in rewards)
    return scored


def main(interface: str, name: str, written: str, in_flight: str, out: str) -> int:
    """For a server, `name` is its reward's address. Returns how many items were scored."""
    options = json.loads(written)
    if interface == "server":
        return reward(RewardFunction(name), options["dataset"])
    dataset = options.pop("dataset") if interface in ("scorer", "reward") else None
    benchmark = build(plugins.load("benchmarks", name), options)
    if interface == "reward":
        return reward(RewardFunction(benchmark, n_concurrent=int(in_flight)), str(dataset))
    caller = {"run": run, "stream": stream, "scorer": scorer}[interface]
    return asyncio.run(caller(benchmark, int(in_flight), dataset or out))


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
