"""`engine run code`, with its sandbox, beside human-eval and evalplus, which have none.

ENGINE_TEST_DATA=DIR python -m benchmarks_perf.code [--samples 100000]
"""

import argparse
import gzip
import json
import os
import tempfile
import time
from pathlib import Path

from benchmarks_perf.code_parity import Rows, canonical
from benchmarks_perf.measure import ENGINE, PEER_PYTHON, measure, reference_data, report
from checkers import Code
from engine import RewardFunction

_BATCH = 256
_HUMAN_EVAL = (
    "import sys; from human_eval.evaluation import evaluate_functional_correctness as evaluate; "
    "print(evaluate(sys.argv[1], [1], int(sys.argv[2]), 3.0, sys.argv[3]))"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=100_000, help="For the reward's memory.")
    samples = parser.parse_args().samples
    folder, cores = reference_data() / "code", len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as name:
        os.environ["ENGINE_CACHE"] = f"{name}/cache"
        rate = _beside_human_eval(folder, Path(name), cores)
        _as_a_reward(canonical(folder, "HumanEval"), rate, samples)
        _beside_evalplus(folder, Path(name), cores)


def _beside_human_eval(folder: Path, scratch: Path, cores: int) -> float:
    tasks = folder / "HumanEval.jsonl.gz"
    samples = _write(scratch / "samples.jsonl", _varied(canonical(folder, "HumanEval"), 0, 1640))
    ours = _ours(tasks, samples)
    theirs = measure([PEER_PYTHON, "-c", _HUMAN_EVAL, samples, cores, tasks]).seconds
    _compare("1,640 HumanEval samples, vs human-eval", ours, theirs, 3)
    return 1640 / ours


def _beside_evalplus(folder: Path, scratch: Path, cores: int) -> None:
    tasks, plain = folder / "HumanEvalPlus-v0.1.10.jsonl.gz", scratch / "tasks.jsonl"
    plain.write_bytes(gzip.decompress(tasks.read_bytes()))
    variables = {"HUMANEVAL_OVERRIDE_PATH": str(plain), "XDG_CACHE_HOME": str(scratch)}
    (scratch / "evalplus").mkdir()
    rows = _varied(canonical(folder, "HumanEvalPlus-v0.1.10"), 0, 164)
    for number, title in enumerate(("HumanEval+, first run", "HumanEval+, each with its cache")):
        samples = _write(scratch / f"plus{number}.jsonl", rows)
        flags = ["--dataset", "humaneval", "--samples", samples, "--parallel", cores]
        theirs = measure([PEER_PYTHON, "-m", "evalplus.evaluate", *flags], variables).seconds
        _compare(f"{title}, vs evalplus", _ours(tasks, samples), theirs, 2)


def _as_a_reward(tasks: Rows, rate: float, samples: int) -> None:
    seconds, sizes = [], []
    with RewardFunction(Code()) as reward:
        for start in range(0, samples, _BATCH):
            rows = _varied(tasks, start, _BATCH)
            columns = {name: [row[name] for row in rows] for name in rows[0] if name != "response"}
            columns["prompts"], columns["completions"] = (
                columns.pop("prompt"),
                [r["response"] for r in rows],
            )
            started = time.perf_counter()
            if reward(**columns) != [1] * _BATCH:
                raise SystemExit("a canonical solution has failed")
            seconds.append(time.perf_counter() - started)
            sizes.append(int(Path("/proc/self/statm").read_text().split()[1]) / 256)
    warm = _BATCH / sorted(seconds[1:])[len(seconds) // 2]
    figure = f"{warm / rate:.2f}x ({warm:.0f} a second)"
    report("a warm reward on 256 samples, vs that command (0.9x)", figure, warm >= 0.9 * rate)
    figure = ", ".join(f"{sizes[(len(sizes) - 1) * n // 4]:.0f}" for n in (1, 2, 3, 4))
    report(f"  its memory after each quarter of {samples:,} samples", f"{figure} MiB")


def _varied(tasks: Rows, start: int, count: int) -> Rows:
    """No two samples are the same, so that none is answered from memory."""
    rows = ((n, tasks[n % len(tasks)]) for n in range(start, start + count))
    return [{**row, "response": f"{row['response']}\n# {n}\n"} for n, row in rows]


def _write(path: Path, rows: Rows) -> Path:
    samples = ({"task_id": row["task_id"], "completion": row["response"]} for row in rows)
    path.write_text("".join(json.dumps(sample) + "\n" for sample in samples))
    return path


def _ours(tasks: Path, samples: Path) -> float:
    flags = ["--dataset", tasks, "--responses", samples, "--out", samples.with_suffix(""), "--json"]
    ran = measure([ENGINE, "run", "code", *flags])
    if json.loads(ran.stdout)["metrics"]["pass@1"]["value"] != 1:
        raise SystemExit("a canonical solution has failed")
    return ran.seconds


def _compare(title: str, ours: float, theirs: float, target: int) -> None:
    figure = f"{theirs / ours:.1f}x ({ours:.1f} s, {theirs:.1f} s)"
    report(f"{title} ({target}x)", figure, theirs / ours >= target)


if __name__ == "__main__":
    main()
