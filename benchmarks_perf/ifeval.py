"""IFEval beside lm-eval's copy of Google's checkers, and on large files.

ENGINE_TEST_DATA=DIR python -m benchmarks_perf.ifeval
"""

import json
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import punkt

from benchmarks_perf.measure import (
    ENGINE,
    PEER_PYTHON,
    ROOT,
    Measured,
    measure,
    reference_data,
    report,
)

Rows = list[dict[str, Any]]

_GPT4 = ("input_data_2023-11.jsonl", "input_response_data_gpt4_20231107_145030.jsonl")
_ENGLISH = ("input_data_2023-11.jsonl", "example_en_responses.jsonl")
_RUSSIAN = ("ruIFEval.jsonl", "example_ru_responses.jsonl")
_OURS = [sys.executable, "-m", "benchmarks_perf.ifeval_embedded"]
_PEER = [PEER_PYTHON, str(ROOT / "benchmarks_perf/peers/ifeval_lm_eval.py")]
_ROUNDS = 2


def main() -> None:
    os.chdir(ROOT)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        _write_punkt_data(scratch / "tokenizers/punkt_tab/english")
        with _one_core():
            _beside_lm_eval("GPT-4", _answered(*_GPT4), scratch)
            _beside_lm_eval("example", _answered(*_ENGLISH), scratch)
        _memory_and_stalls(_answered(*_GPT4), scratch)
        _cores(_answered(*_RUSSIAN), scratch)


def _beside_lm_eval(title: str, rows: Rows, scratch: Path) -> None:
    file = _write(scratch / "pairs.jsonl", rows)
    theirs = [measure([*_PEER, file], {"NLTK_DATA": str(scratch)}) for _ in range(_ROUNDS)]
    ours = [measure([*_OURS, "grade", file]) for _ in range(_ROUNDS)]
    (peer, peer_passed), (own, passed) = _best(theirs), _best(ours)
    # lm-eval draws random letters for two prompts, and a newer NLTK moves a few sentence counts.
    if abs(peer_passed - passed) > 5:
        raise SystemExit(f"the scorers disagree: {passed} prompts pass, and {peer_passed} there")
    figure = f"{peer / own:.1f}x ({own:.3f} s, {peer:.2f} s)"
    report(f"scoring 541 {title} responses, CPU, vs lm-eval (15x)", figure, peer / own >= 15)
    whole, script = _run(file, scratch).seconds, min(run.seconds for run in theirs)
    report("  the whole command", f"{script / whole:.1f}x ({whole:.2f} s, {script:.2f} s)")


def _memory_and_stalls(rows: Rows, scratch: Path) -> None:
    small = _run(_repeated(rows, 20_000, scratch), scratch)
    large = _run(file := _repeated(rows, 100_000, scratch), scratch)
    report("100,000 responses, the whole command", f"{100_000 / large.seconds:,.0f} a second")
    figure = f"{large.peak_mib:.0f} MiB, {small.peak_mib:.0f} MiB"
    report(f"  peak memory on this {file.stat().st_size >> 20} MiB file, and on a fifth", figure)
    stalls = json.loads(measure([*_OURS, "serve", file]).stdout)
    figure = f"{1000 * stalls['p99']:.0f} ms, {1000 * stalls['longest']:.0f} ms"
    report("  a service's loop is late by: 99th percentile, longest", figure)


def _cores(rows: Rows, scratch: Path) -> None:
    file = _repeated(rows, 20_000, scratch)
    with _one_core():
        alone = _run(file, scratch, "--language", "ru")
    together = _run(file, scratch, "--language", "ru")
    figure = f"{alone.seconds / together.seconds:.2f}x ({together.seconds:.1f} s)"
    report(f"20,000 Russian responses, {len(os.sched_getaffinity(0))} cores vs one", figure)


def _best(runs: list[Measured]) -> tuple[float, int]:
    printed = [json.loads(run.stdout.splitlines()[-1]) for run in runs]
    return min((each["seconds"], each["passed"]) for each in printed)


def _run(file: Path, scratch: Path, *flags: str) -> Measured:
    with tempfile.TemporaryDirectory(dir=scratch) as out:
        inputs = ["--dataset", file, "--responses", file]
        return measure([ENGINE, "run", "ifeval", *inputs, "--out", out, "--json", *flags])


@contextmanager
def _one_core() -> Iterator[None]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def _answered(prompts: str, responses: str) -> Rows:
    """Rows that hold both a prompt and its response."""
    answers = {row["prompt"]: row["response"] for row in _read(responses)}
    return [{**row, "response": answers[row["prompt"]]} for row in _read(prompts)]


def _read(name: str) -> Rows:
    return list(map(json.loads, (reference_data() / "ifeval" / name).read_bytes().splitlines()))


def _repeated(rows: Rows, count: int, scratch: Path) -> Path:
    numbered = enumerate(islice(cycle(rows), count))
    return _write(scratch / "large.jsonl", ({**row, "key": key} for key, row in numbered))


def _write(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    return path


def _write_punkt_data(folder: Path) -> None:
    """The stock English parameters, in the files that NLTK would otherwise download."""
    model = punkt.load_model("english")
    files = {
        "abbrev_types.txt": model.abbrev_types,
        "sent_starters.txt": model.sent_starters,
        "collocations.tab": map("\t".join, model.collocations),
        "ortho_context.tab": (f"{word}\t{int(seen)}" for word, seen in model.ortho_context.items()),
    }
    folder.mkdir(parents=True)
    for name, lines in files.items():
        (folder / name).write_text("\n".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
