"""The parts of the IFEval benchmark that call the library, each in a process of its own."""

import asyncio
import json
import sys
import time
from pathlib import Path

from checkers import IFEval
from checkers.ifeval import EnglishProcessor, grade
from engine import Engine

_TICK = 0.005


def time_grading(file: Path) -> dict[str, float]:
    """One pass, which like the peer's leaves out imports and the loading of data."""
    rows = [json.loads(line) for line in file.read_bytes().splitlines()]
    EnglishProcessor().detect_language("Load the profiles.")
    EnglishProcessor().word_tokenize("Load the model.")
    started = time.process_time()
    verdicts = [grade(row, row["response"]) for row in rows]
    seconds = time.process_time() - started
    return {"seconds": seconds, "passed": sum(verdict.prompt_strict for verdict in verdicts)}


async def time_stalls(file: Path) -> dict[str, float]:
    """How late a service's own task wakes while a run goes on beside it."""
    delays = []
    async with Engine() as engine:
        run = asyncio.create_task(engine.run(IFEval(dataset=file, responses=file)))
        while not run.done():
            before = time.perf_counter()
            await asyncio.sleep(_TICK)
            delays.append(time.perf_counter() - before - _TICK)
        await run
    delays.sort()
    return {"p99": delays[len(delays) * 99 // 100], "longest": delays[-1]}


if __name__ == "__main__":
    job, path = sys.argv[1], Path(sys.argv[2])
    print(json.dumps(time_grading(path) if job == "grade" else asyncio.run(time_stalls(path))))
