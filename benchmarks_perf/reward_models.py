"""Classifier scoring, beside a transformers pipeline over fixed batches in file order.

Both sides score the same real pairs with the same weights, each in a process of its own, and are
timed from the loaded model to the last score. It needs the `models` extra.
"""

import json
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import anyio

from benchmarks_perf.measure import ROOT, measure, reference_data, report
from checkers import RewardBench
from engine import Benchmark, Engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE = 8  # the `rewardbench` command's. run_rm's 64 wastes more on padding.
BATCHES = 7
TARGET = 1.5

Rows = list[dict[str, Any]]


def real_pairs(runs: int, length: int) -> Rows:
    """Evenly spaced runs of neighbouring rows, so each is a batch that the whole files have."""
    files = sorted((reference_data() / "rewardbench").glob("v1_*.jsonl"))
    rows = [json.loads(line) for file in files for line in file.read_bytes().splitlines()]
    starts = [len(rows) * (2 * run + 1) // (2 * runs) // length * length for run in range(runs)]
    return [row for start in starts for row in rows[start : start + length]]


def save_classifier(folder: Path) -> None:
    """SmolLM2 under a seeded head: the scores mean nothing, and the work is a real model's."""
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=1).save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)


async def time_once_loaded(make: Callable[[Any], Benchmark], rows: Rows, out: Path) -> float:
    """Seconds for a run that keeps a journal, from the loaded model to the last result."""
    asked_at = []

    async def dataset() -> AsyncIterator[dict[str, Any]]:
        for row in rows:
            asked_at.append(time.perf_counter())  # the model loads between the first two
            yield row

    async with Engine() as engine, engine.stream(make(dataset()), out) as results:
        landed_at = [time.perf_counter() async for result in results if result.status != "error"]
    if len(landed_at) != len(rows):
        raise SystemExit(f"{len(rows) - len(landed_at)} item(s) failed")
    return landed_at[-1] - asked_at[1]


def details(out: Path) -> dict[str, Any]:
    results = map(json.loads, (out / "results.jsonl").read_bytes().splitlines())
    return {result["id"]: result["detail"] for result in results}


def score_with_engine(folder: Path) -> None:
    rows = json.loads((folder / "pairs.json").read_bytes())
    seconds = anyio.run(
        time_once_loaded,
        lambda dataset: RewardBench(model=str(folder / "model"), dataset=dataset),
        rows,
        folder / "run",
    )
    found = details(folder / "run")
    scores = [found[f"{row['subset']}/{row['id']}"]["scores"] for row in rows]
    print(json.dumps({"seconds": seconds, "scores": scores}))


def main() -> None:
    rows = real_pairs(BATCHES, BATCH_SIZE)
    peer = ROOT / "benchmarks_perf/peers/transformers_pipeline.py"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_classifier(folder / "model")
        (folder / "pairs.json").write_text(json.dumps(rows))
        on_cpu = {"CUDA_VISIBLE_DEVICES": ""}
        our_run = measure([sys.executable, "-m", __spec__.name, folder], on_cpu)
        their_run = measure([sys.executable, peer, folder, BATCH_SIZE], on_cpu)
    ours, theirs = json.loads(our_run.stdout), json.loads(their_run.stdout)
    gap = max(
        abs(a - b)
        for pair in zip(ours["scores"], theirs["scores"], strict=True)
        for a, b in zip(*pair, strict=True)
    )
    ratio = theirs["seconds"] / ours["seconds"]
    report(f"{len(rows)} pairs, engine", f"{ours['seconds']:.1f} s")
    report(f"{len(rows)} pairs, pipeline in batches of {BATCH_SIZE}", f"{theirs['seconds']:.1f} s")
    report(f"Scoring speed (target {TARGET}x)", f"{ratio:.2f}x", ratio >= TARGET)
    report(
        "Speed of the whole process, loading included",
        f"{their_run.seconds / our_run.seconds:.2f}x",
    )
    report("Largest difference between the two sides' scores", f"{gap:.1e}", gap < 1e-3)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        score_with_engine(Path(sys.argv[1]))
    else:
        main()
