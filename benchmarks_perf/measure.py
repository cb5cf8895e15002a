"""Timing whole processes, and printing what was found."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
ENGINE = str(Path(sys.executable).with_name("engine"))
PEERS = Path(os.environ.get("ENGINE_PEERS", ROOT / ".cache/peers"))
PEER_PYTHON = str(PEERS / "bin/python")


@dataclass(frozen=True)
class Measured:
    seconds: float
    cpu_seconds: float
    peak_mib: float
    stdout: str


def measure(command: Sequence[object], env: Mapping[str, str] | None = None) -> Measured:
    """Run a command from start to exit. If it fails, so does the benchmark."""
    variables = {**os.environ, "NO_PROXY": "127.0.0.1", **(env or {})}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=err, env=variables)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0)
        err.seek(0)
        if process.returncode:
            raise SystemExit(f"{command} exited {process.returncode}:\n{err.read()[-3000:]}")
        return Measured(
            seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, out.read()
        )


def report(what: str, figure: str, met: bool | None = None) -> None:
    """One line of results. `met` says whether the figure reaches its target, if it has one."""
    verdict = {None: "", True: "met", False: "MISSED"}[met]
    print(f"{what:<58}{figure:>34}  {verdict}", flush=True)


def reference_data() -> Path:
    if not (folder := os.environ.get("ENGINE_TEST_DATA")):
        raise SystemExit("set ENGINE_TEST_DATA to the folder of reference data")
    return Path(folder)
