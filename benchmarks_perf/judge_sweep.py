"""A judge sweep beside its peers, and under load. Name parts to run only those."""

import json
import os
import statistics
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import trustme

from benchmarks_perf.measure import ENGINE, PEER_PYTHON, ROOT, Measured, measure, report
from benchmarks_perf.pairs import write_pairs
from benchmarks_perf.server import Behaviour, Tally, serving, tally_of

PAIRS = 20_000
IN_FLIGHT = 256
TURNS = 11
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}


def sweep(folder: Path, count: int, in_flight: int, behaviour: Behaviour) -> tuple[Measured, Tally]:
    """The real command, with its journal and progress. Every item must be scored."""
    dataset = write_pairs(folder, count)
    with serving(behaviour) as url, tempfile.TemporaryDirectory(dir=folder) as out:
        command = [ENGINE, "run", "rewardbench-gen", "--model", "openai/judge", "--base-url", url]
        run = measure(
            [*command, "--dataset", dataset, "--n-concurrent", in_flight, "-o", out, "--json"]
        )
        if json.loads(run.stdout)["counts"]["scored"] != count:
            raise SystemExit(f"not every item was scored: {run.stdout}")
        return run, tally_of(url)


def peer(folder: Path, script: str, count: int, behaviour: Behaviour) -> Measured:
    dataset, path = write_pairs(folder, count), ROOT / "benchmarks_perf/peers" / script
    with serving(behaviour) as url, tempfile.TemporaryDirectory(dir=folder) as out:
        run = measure([PEER_PYTHON, path, url, dataset, f"{out}/results", IN_FLIGHT], OFFLINE)
        if tally_of(url).requests < count:
            raise SystemExit(f"{script} did not send every request")
        return run


def floor(folder: Path) -> None:
    beside_the_bare_loop(folder, Behaviour(), "", 1.25)


def tls(folder: Path) -> None:
    """As hosted providers are reached."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    # Both sides load the same certificates. aiohttp would ignore the bundles.
    trusted = {"SSL_CERT_FILE": f"{folder}/ca.pem", "REQUESTS_CA_BUNDLE": "", "CURL_CA_BUNDLE": ""}
    with patch.dict(os.environ, trusted):
        beside_the_bare_loop(folder, Behaviour(authority=authority), " over TLS", 1.1)


def large(folder: Path) -> None:
    """Data that the engine does not hold in memory, and so writes to a temporary file."""
    ours = sweep(folder, 5 * PAIRS, IN_FLIGHT, Behaviour())[0].seconds
    bare = peer(folder, "bare_loop.py", 5 * PAIRS, Behaviour()).seconds
    figure = f"{ours:.1f} / {bare:.1f} s = {ours / bare:.2f}"
    report(f"engine / bare loop, {5 * PAIRS:,} pairs", figure)


def beside_the_bare_loop(folder: Path, behaviour: Behaviour, how: str, limit: float) -> None:
    turns = [
        (
            sweep(folder, PAIRS, IN_FLIGHT, behaviour)[0],
            peer(folder, "bare_loop.py", PAIRS, behaviour),
        )
        for _ in range(TURNS)
    ]
    medians = []
    for name, runs in zip(("engine", "bare aiohttp loop"), zip(*turns, strict=True), strict=True):
        medians.append(statistics.median(run.seconds for run in runs))
        cpu = statistics.median(run.cpu_seconds for run in runs)
        report(f"{name}{how}, median of {TURNS}", f"{medians[-1]:.2f} s, {cpu:.2f} s of CPU")
    ratio = medians[0] / medians[1]
    report(f"engine / bare loop{how} (at most {limit}, aim 0.8)", f"{ratio:.2f}", ratio <= limit)
    each = [ours.seconds / bare.seconds for ours, bare in turns]
    report("the same in single turns", f"{min(each):.2f} to {max(each):.2f}")


def peers(folder: Path) -> None:
    scripts = {"sdk_script.py": PAIRS, "lm_eval_sweep.py": PAIRS, "inspect_sweep.py": 2_000}
    for script, count in scripts.items():
        ours = sweep(folder, count, IN_FLIGHT, Behaviour())[0].seconds
        theirs = peer(folder, script, count, Behaviour()).seconds
        figure = f"{theirs:.1f} / {ours:.2f} s = {theirs / ours:.1f}"
        report(f"{script} / engine, {count:,} pairs (at least 10)", figure, theirs / ours >= 10)


def scaling(folder: Path) -> None:
    rates = []
    for in_flight in (64, 256, 2048):
        count = in_flight * 10
        rates.append(count / sweep(folder, count, in_flight, Behaviour(latency=0.5))[0].seconds)
    figure = ", ".join(f"{rate:,.0f}" for rate in rates)
    report("items/s at 64, 256, 2,048 in flight, 500 ms (rising)", figure, rates == sorted(rates))


def memory(folder: Path) -> None:
    small, large = (sweep(folder, n, IN_FLIGHT, Behaviour())[0].peak_mib for n in (10_000, 100_000))
    report("peak at 100,000 items (at most 150 MiB)", f"{large:.0f} MiB", large <= 150)
    report(
        "above the peak at 10,000 (at most 40 MiB)", f"{large - small:.0f} MiB", large - small <= 40
    )


def quota(folder: Path) -> None:
    count, allowed = 6_000, 200
    _, tally = sweep(folder, count, 512, Behaviour(latency=0.2, quota=allowed))
    used = count / (allowed * (tally.last - tally.first + 1))  # the bucket starts full
    refused = tally.refused / tally.requests
    report("share of a hidden quota used (at least 90%)", f"{used:.1%}", used >= 0.9)
    report("share of requests refused (at most 10%)", f"{refused:.1%}", refused <= 0.1)


def faults(folder: Path) -> None:
    healthy, failing = (
        sweep(folder, PAIRS, IN_FLIGHT, Behaviour(failing=share))[0].seconds for share in (0, 0.2)
    )
    figure = f"{failing:.1f} / {healthy:.1f} s = {failing / healthy:.2f}"
    report("one request in five failing / none, all scored", figure)


def streams(folder: Path) -> None:
    """1,000 streams at once, each of 500 tokens at 50 a second."""
    count, behaviour = 1000, Behaviour(streamed_tokens=500)
    ours = sweep(folder, count, count, behaviour)[0].cpu_seconds
    report("CPU for 1,000 streams", f"{ours:.1f} s")
    for script, target in (("bare_streams.py", " (at least 1)"), ("sdk_streams.py", "")):
        theirs = peer(folder, script, count, behaviour).cpu_seconds
        figure = f"{theirs:.1f} / {ours:.1f} s = {theirs / ours:.2f}"
        report(f"CPU of {script} / engine{target}", figure, theirs >= ours if target else None)


def startup(folder: Path) -> None:
    ours, sdk = (
        min(measure(command).seconds for _ in range(7))
        for command in ([ENGINE, "--help"], [sys.executable, "-c", "import openai"])
    )
    figure = f"{ours:.2f} / {sdk:.2f} s = {ours / sdk:.2f}"
    report("engine --help / import openai (under 0.5)", figure, ours / sdk < 0.5)


if __name__ == "__main__":
    parts = {
        part.__name__: part
        for part in (floor, tls, large, peers, scaling, memory, quota, faults, streams, startup)
    }
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or parts:
            parts[name](Path(scratch))
