"""What keeping inputs costs a sweep, and how fast a large run is viewed, reported and exported.

Run it as `python -m benchmarks_perf.results [ITEMS]`. A million items need 15 GB of disk.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote
from urllib.request import ProxyHandler, build_opener

from benchmarks_perf.measure import ENGINE, Measured, measure, report
from benchmarks_perf.pairs import write_pairs
from benchmarks_perf.server import Behaviour, serving
from engine.storage.kept import INPUTS, REQUESTS

SWEEP, TURNS = 20_000, 3
RUBRIC = "Which is better?\n\n{{ prompt }}\n\nA: {{ chosen }}\n\nB: {{ rejected }}"


def sweep(url: str, data: Path, out: Path, *benchmark: str) -> Measured:
    judge = ["--model", "openai/judge", "--base-url", url, "--n-concurrent", 256]
    return measure([ENGINE, "run", *benchmark, *judge, "--dataset", data, "--out", out])


def cost_of_keeping(url: str, folder: Path) -> None:
    """With a rubric, because RewardBench's own files also change with `--keep-inputs`."""
    rubric = ["judge", "--template", RUBRIC, "--choices", "A", "B"]
    data = write_pairs(folder, SWEEP)
    seconds: dict[str, list[float]] = {"true": [], "false": []}
    for turn in range(TURNS):
        for keep, times in seconds.items():
            run = sweep(url, data, folder / f"{keep}-{turn}", *rubric, "--keep-inputs", keep)
            times.append(run.cpu_seconds)
    ratio = min(seconds["true"]) / min(seconds["false"])
    added = 1e6 * (min(seconds["true"]) - min(seconds["false"])) / SWEEP
    kept = sum(
        path.stat().st_size for path in map((folder / "true-0").joinpath, (INPUTS, REQUESTS))
    )
    report(
        f"{SWEEP:,} pairs: CPU with inputs kept, over without",
        f"{ratio:.2f}, or {added:.0f} µs an item",
    )
    report(
        f"{SWEEP:,} pairs: size of the kept files, over the data's",
        f"{kept / data.stat().st_size:.2f}",
    )


def search(ask: Callable[[str], Any], text: str, until: str) -> str:
    started = time.perf_counter()
    while not (found := ask(f"search?text={quote(text)}"))[until] and not found["is_done"]:
        pass
    return f"{time.perf_counter() - started:.1f} s"


def view(run: Path) -> None:
    started = time.perf_counter()
    command = [ENGINE, "view", str(run)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        assert server.stdout
        url = server.stdout.readline().decode().strip()

        def ask(question: str) -> Any:
            with build_opener(ProxyHandler({})).open(url + question) as reply:
                return json.load(reply)

        try:
            snapshot = ask("snapshot")["snapshot"]
            ask("listed?" + "&".join(f"place={place}" for place in range(25)))
            report("view: the scores and the first items", f"{time.perf_counter() - started:.1f} s")
            while snapshot["is_reading"]:
                snapshot = ask("snapshot")["snapshot"]
            report("view: every item's outcome", f"{time.perf_counter() - started:.1f} s")
            name = ask(f"listed?place={len(snapshot['columns'][0]) - 1}")[0]["address"][0]
            started = time.perf_counter()
            if not ask(f"item?name={quote(name)}")["runs"][0]["exchanges"][0]["prompt"]:
                raise SystemExit("the last item has no prompt")
            report("view: opening the last item", f"{time.perf_counter() - started:.1f} s")
            for what, text in {"an id": name, "a common word": "the"}.items():
                report(f"view: first hits for {what}", search(ask, text, "places"))
            report("view: a whole search for an absent word", search(ask, "xyzzy", "is_done"))
        finally:
            server.terminate()
        report("view: memory", f"{os.wait4(server.pid, 0)[2].ru_maxrss / 1024:.0f} MiB")


def read_back(run: Path) -> None:
    view(run)
    commands = {
        "report": ["report", run, "--out", run / "report.html"],
        "export --rows, as Parquet": ["export", run, "--rows", "--out", run / "rows.parquet"],
    }
    for name, words in commands.items():
        done = measure([ENGINE, *words])
        figure = f"{done.seconds:.1f} s, {done.peak_mib:.0f} MiB"
        report(f"{name} (under 400 MiB)", figure, done.peak_mib < 400)


if __name__ == "__main__":
    items = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000
    with tempfile.TemporaryDirectory() as scratch, serving(Behaviour()) as address:
        cost_of_keeping(address, Path(scratch))
        sweep(address, write_pairs(Path(scratch), items), Path(scratch, "large"), "rewardbench-gen")
        print(f"{items:,} items")
        read_back(Path(scratch, "large"))
