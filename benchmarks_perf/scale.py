"""A million items, killed and resumed, then summarised and compared. It needs 12 GB of disk."""

import json
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks_perf.measure import ENGINE, Measured, measure, report
from benchmarks_perf.pairs import write_pairs
from benchmarks_perf.server import Behaviour, serving, tally_of

IN_FLIGHT = 256


def kill_halfway(command: list[object], url: str, count: int) -> float:
    started = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) as process:
        while tally_of(url).requests < count // 2 and process.poll() is None:
            time.sleep(0.2)
        process.kill()
    return time.perf_counter() - started


def whole_life(folder: Path, count: int) -> float:
    """Returns the seconds that the sweep took, with its kill and resume."""
    common = ["--dataset", write_pairs(folder, count), "--json", "--out"]
    judged, baseline = folder / f"judged-{count}", folder / f"baseline-{count}"
    with serving(Behaviour()) as url:
        judge = ["--model", "openai/judge", "--base-url", url, "--n-concurrent", IN_FLIGHT]
        command = [ENGINE, "run", "rewardbench-gen", *judge, *common, judged]
        before = kill_halfway(command, url, count)
        resumed = measure(command)
        repeated = tally_of(url).requests - count
    if json.loads(resumed.stdout)["counts"]["scored"] != count:
        raise SystemExit(f"not every item was scored: {resumed.stdout}")
    report(f"{count:,}: until killed, halfway", f"{before:.1f} s")
    _show(f"{count:,}: resumed and summarised", resumed)
    report(
        f"{count:,}: calls paid twice (at most {IN_FLIGHT})", str(repeated), repeated <= IN_FLIGHT
    )
    measure([ENGINE, "run", "rewardbench", "--model", "baseline/length", *common, baseline])
    _show(f"{count:,}: compared with another run", measure([ENGINE, "compare", baseline, judged]))
    page = folder / "report.html"
    _show(f"{count:,}: report", measure([ENGINE, "report", judged, "--out", page]))
    return before + resumed.seconds


def _show(what: str, run: Measured) -> None:
    figure = f"{run.seconds:.1f} s, {run.peak_mib:.0f} MiB"
    report(f"{what} (under 400 MiB)", figure, run.peak_mib < 400)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        small, large = (whole_life(Path(scratch), count) for count in (100_000, 1_000_000))
    report("time for 10 times the items (linear: 10)", f"{large / small:.1f}", large / small < 12)
