"""`engine run math` beside a plain Math-Verify loop, and on ten times as many answers.

ENGINE_TEST_DATA=DIR python -m benchmarks_perf.maths
"""

import gzip
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks_perf.measure import ENGINE, ROOT, Measured, measure, reference_data, report

Row = dict[str, Any]

_GSM8K_MODELS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")
_PEER = [sys.executable, ROOT / "benchmarks_perf/peers/math_verify_loop.py"]


def main() -> None:
    rows = list(_rows())
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        file = _write(scratch / "once.jsonl", rows)
        theirs, ours = measure([*_PEER, file]), _run(file)
        for unit, field in (("wall time (2x)", "seconds"), ("CPU", "cpu_seconds")):
            peer, own = getattr(theirs, field), getattr(ours, field)
            is_met = peer / own >= 2 if field == "seconds" else None
            figure = f"{peer / own:.1f}x ({own:.1f} s, {peer:.1f} s)"
            report(f"{len(rows):,} maths answers vs Math-Verify, {unit}", figure, is_met)
        _compare(rows, json.loads(theirs.stdout), file.with_suffix("") / "results.jsonl")
        large = _run(_write(scratch / "tenfold.jsonl", rows * 10))
        figure = f"{large.peak_mib:.0f} MiB, {ours.peak_mib:.0f} MiB"
        report("peak memory on ten times as many, and on these", figure)


def _compare(rows: list[Row], verdicts: list[bool], results: Path) -> None:
    scores = {int(r["id"]): r["score"] for r in map(json.loads, results.read_bytes().splitlines())}
    graded = {place: bool(score) for place, score in scores.items() if score is not None}
    differing = [place for place, is_right in graded.items() if is_right != verdicts[place]]
    worse = sum(graded[place] != rows[place]["is_right"] for place in differing)
    figure = f"{len(differing)}, {worse}"
    report("  verdicts that differ, and of those against the label", figure, not worse)
    report("  answers left out, as their gold cannot be parsed", str(len(rows) - len(graded)))


def _run(file: Path) -> Measured:
    return measure([ENGINE, "run", "math", "--dataset", file, "--out", file.with_suffix("")])


def _rows() -> Iterator[Row]:
    def row(prompt: str, answer: str, response: str, is_right: bool) -> Row:
        return {"prompt": prompt, "answer": answer, "response": response, "is_right": is_right}

    for each in _read("gsm8k_solutions.jsonl.gz"):
        gold = each["ground_truth"].rpartition("A: ")[2]
        for sample in map(each.__getitem__, _GSM8K_MODELS):
            yield row(each["question"], gold, sample["solution"], sample["is_correct"])
    for each in _read("math500.jsonl.gz"):
        yield row(each["problem"], each["answer"], each["solution"], True)
    for each in json.loads((reference_data() / "answers/HardVerify-Math.json").read_bytes()):
        for name in ("fn_output", "tn_output"):
            boxed = rf"\boxed{{{each[name]}}}"
            yield row(each["question"], each["ground_truth"], boxed, name == "fn_output")


def _read(name: str) -> Iterator[Row]:
    lines = gzip.decompress((reference_data() / "answers" / name).read_bytes()).splitlines()
    return map(json.loads, lines)


def _write(path: Path, rows: list[Row]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps({"id": n, **row}) + "\n" for n, row in enumerate(rows))
    return path


if __name__ == "__main__":
    main()
