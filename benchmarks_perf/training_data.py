"""The time and memory of `engine export --pairs`, for two sizes of run."""

import json
import tempfile
from pathlib import Path

from benchmarks_perf.measure import ENGINE, Measured, measure, report

SIZES, SAMPLES = (20_000, 200_000), 8
REASONS = "Let us go through the options one by one. " * 25


def export(folder: Path, size: int) -> Measured:
    """A prompt's samples lie far apart, as when several files of them are joined."""
    data, run, prompts = folder / f"{size}.jsonl", folder / str(size), size // SAMPLES
    with data.open("w") as file:
        for number in range(size):
            sample, prompt = divmod(number, prompts)
            question = {"prompt": f"Question {prompt}", "options": ["x", "y"], "answer": "A"}
            response = f"Try {sample}. {REASONS}\nAnswer: {'AB'[sample % 2]}"
            print(json.dumps(question | {"response": response}), file=file)
    measure([ENGINE, "run", "multiple-choice", "--dataset", data, "--out", run])
    measured = measure([ENGINE, "export", run, "--pairs", "--out", pairs := folder / "dpo.jsonl"])
    assert pairs.read_bytes().count(b"\n") == prompts
    report(f"{size:,} samples", f"{measured.seconds:.1f} s, {measured.peak_mib:.0f} MiB")
    return measured


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        small, large = (export(Path(name), size) for size in SIZES)
    report("Memory for ten times the samples", f"{large.peak_mib / small.peak_mib:.2f} times")
