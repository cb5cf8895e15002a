"""Short FeatureBench tasks, four at a time: beside `fb eval`, and beside the tests alone."""

import json
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks_perf.featurebench_peer import ours, task_image, theirs
from benchmarks_perf.featurebench_tasks import CORRECT, TARGET, edit, task, write_files
from benchmarks_perf.measure import measure, report

_TASKS = 16
_AT_ONCE = 4
_ROUNDS = 3
_FILES = [TARGET, "tests/test_money.py", "tests/legacy/test_money.py"]
_PYTEST = "pytest -rA -p no:cacheprovider --color=no"
_WITHOUT_SKIPS = f"{_PYTEST} -k 'not currencies'"


def tests_alone(image: str, command: str) -> float:
    """The floor: a bare container for each task, with nothing to restore, patch or read."""
    activate = "source /opt/miniconda3/etc/profile.d/conda.sh && conda activate testbed"
    script = " && ".join([activate, *(f"{command} --timeout=10 {file}" for file in _FILES)])
    run = ["docker", "run", "--rm", image, "bash", "-c", script]
    started = time.perf_counter()
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        list(
            pool.map(lambda _: subprocess.run(run, capture_output=True, check=True), range(_TASKS))
        )
    return time.perf_counter() - started


def graded(image: str, command: str, *, by_peer: bool = False) -> float:
    """From start to exit, with every task resolved."""
    columns = {"PASS_TO_PASS": _FILES[1:], "repo_settings": json.dumps({"test_cmd": command})}
    rows = [task(image, str(number), 1, **columns) for number in range(_TASKS)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        files = write_files(folder, [(row, edit(CORRECT)) for row in rows])
        seconds = measure(
            [*(theirs if by_peer else ours)(*files), "--n-concurrent", _AT_ONCE]
        ).seconds
        rates = [json.loads((folder / "report.json").read_text())["attempt_1"]["resolved_rate"]]
        if not by_peer:
            summary = json.loads((folder / "summary.json").read_text())
            rates.append(summary["metrics"]["resolved"]["value"])
    if min(rates) != 1:
        raise SystemExit(f"correct patches were not resolved: {rates}")
    return seconds


def main() -> None:
    image = task_image()
    rounds = [
        (tests_alone(image, _WITHOUT_SKIPS), graded(image, _WITHOUT_SKIPS)) for _ in range(_ROUNDS)
    ]
    floor, engine = (median(seconds) for seconds in zip(*rounds, strict=True))
    report(f"{_TASKS} tasks, {_AT_ONCE} at a time: the tests alone", f"{floor:.1f} s")
    report("engine", f"{engine:.1f} s, {engine / floor:.2f} x the floor", engine <= 1.5 * floor)
    skipping = graded(image, _PYTEST)
    figure = f"{skipping:.1f} s, {skipping / floor:.2f} x the floor"
    report("engine, with a skipped test to check in every task", figure)
    peer = graded(image, _WITHOUT_SKIPS, by_peer=True)
    report("fb eval", f"{peer:.1f} s, {peer / floor:.2f} x the floor")
    report("engine against fb eval", f"{peer / engine:.1f} x as fast", peer >= 3 * engine)


if __name__ == "__main__":
    main()
