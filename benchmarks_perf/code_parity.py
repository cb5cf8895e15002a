"""`engine run code` beside the canonical solutions and the verdicts that other harnesses recorded.

ENGINE_TEST_DATA=DIR python -m benchmarks_perf.code_parity [--overloaded]
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import anyio

from benchmarks_perf.measure import reference_data, report
from checkers import Code
from engine import Engine

Rows = list[dict[str, Any]]

CANONICAL = ("HumanEval", "HumanEvalPlus-v0.1.10", "MbppPlus-v0.2.0")
RECORDED = {"humaneval": "HumanEvalPlus-v0.1.9", "mbpp": "MbppPlus-v0.1.0"}
DIFFERENCES = {
    **dict.fromkeys(
        ("HumanEval/21", *(f"Mbpp/{n}" for n in (14, 276, 287, 312, 574, 746))),
        "a float differs in its last digits",
    ),
    **dict.fromkeys((f"Mbpp/{n}" for n in (123, 255, 392)), "it is right, but slow"),
}
"""StarCoder2's solutions that are recorded as failures, and pass here."""

_MEMORY = 1800
"""MiB. The canonical solution of Mbpp/255 needs over half of that."""
# Each stays small even if no limit were to hold.
_UNRULY = (
    "import os, time\nfor _ in range(200): os.fork() or time.sleep(2) or os._exit(0)",
    "for n in range(400): open(str(n), 'wb').write(bytes(2**20))",
    f"held = b'x' * {_MEMORY + 50} * 2**20",
    "import os, time\nif not os.fork():\n    os.setsid()\n    time.sleep(20)",
)
_PASSES = "it passes"
_SPINS = "import time\nend = time.time() + 900\nwhile time.time() < end: pass"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--overloaded", action="store_true", help="Add load and unruly samples.")
    parser.add_argument("--only", default="", help="The sets with this in their name.")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        os.environ["ENGINE_CACHE"] = stack.enter_context(tempfile.TemporaryDirectory())
        for _ in range(len(os.sched_getaffinity(0)) * arguments.overloaded):
            stack.callback(
                stack.enter_context(subprocess.Popen([sys.executable, "-c", _SPINS])).kill
            )
        for title, rows in _sets(reference_data() / "code"):
            if arguments.only in title:
                mixed = _with_unruly(rows) if arguments.overloaded else rows
                found = anyio.run(differences, mixed)
                figure = f"{len(mixed) - len(found):,} of {len(mixed):,} agree"
                known = {n: DIFFERENCES[n] for n in DIFFERENCES if found.get(n) == _PASSES}
                report(title, figure, found.keys() == known.keys())
                for name, reason in (found | known).items():
                    print(f"  {name}: {reason}")


def _sets(folder: Path) -> Iterator[tuple[str, Rows]]:
    for name in CANONICAL:
        yield f"{name}, canonical", canonical(folder, name)
    for name, tasks in RECORDED.items():
        yield f"{tasks}, StarCoder2", recorded(folder, name)
    yield "APPS, GPT-4", apps(folder)


def tasks_in(folder: Path, name: str) -> Rows:
    with gzip.open(folder / f"{name}.jsonl.gz") as file:
        return list(map(json.loads, file))


def canonical(folder: Path, name: str) -> Rows:
    tasks = tasks_in(folder, name)
    return [{**task, "response": task["canonical_solution"], "passes": True} for task in tasks]


def recorded(folder: Path, name: str) -> Rows:
    samples = json.loads((folder / f"starcoder2_{name}_results.json").read_text())["eval"]
    rows = []
    for task in tasks_in(folder, RECORDED[name]):
        (sample,) = samples[task["task_id"]]
        base, plus = (sample[f"{tests}_status"] == "pass" for tests in ("base", "plus"))
        rows.append({**task, "response": sample["solution"], "passes": base and plus, "base": base})
    return rows


def apps(folder: Path) -> Rows:
    return [{**row, "passes": row["is_solved"]} for row in tasks_in(folder, "apps_gpt4")]


async def differences(rows: Rows) -> dict[str, str]:
    """The verdict on each row that does not get the score in its `passes`."""
    found = {}
    async with Engine() as engine, engine.scorer(Code(memory_limit=_MEMORY)) as scorer:
        for row, result in zip(rows, await scorer.score(rows), strict=True):
            verdicts = result.score, result.detail.get("passes_base") if "base" in row else None
            if verdicts != (row["passes"], row.get("base")):
                found[result.id] = str(result.detail.get("reason") or result.error or _PASSES)
    return found


def _with_unruly(rows: Rows) -> Rows:
    mixed = []
    for number, row in enumerate(rows):
        mixed.append(row)
        if not number % 8:
            code = _UNRULY[number // 8 % len(_UNRULY)]
            mixed.append({"tests": "assert f()", "response": code, "passes": False})
    return mixed


if __name__ == "__main__":
    main()
