"""Every job through every interface, beside a bare loop that makes as many calls.

    python -m benchmarks_perf.every_job [JOB...] [--through INTERFACE...] [--calls 20000]

`--replies long` takes real replies of about 3 KB from ENGINE_TEST_DATA, and `--replies streamed`
sends each as 100 events. `--after` also times what is done with the finished folder.
"""

import argparse
import json
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

from benchmarks_perf.jobs import JOBS, Job, Row
from benchmarks_perf.measure import (
    ENGINE,
    PEER_PYTHON,
    ROOT,
    Measured,
    measure,
    reference_data,
    report,
)
from benchmarks_perf.pairs import pairs, write_pairs
from benchmarks_perf.server import Behaviour, serving

IN_FLIGHT = 256
_TARGETS = {"command": 1.3}
_FROM_PYTHON = 1.5
_STREAMS = "bare_streams.py"
_SHORT = "The first answer follows the request more closely, and is correct. " * 4


class Trial:
    """One job's files and server."""

    def __init__(self, folder: Path, job: Job, calls: int, url: str, floor: str) -> None:
        self._job, self._calls, self._url, self._floor = job, calls, url, floor
        self._folder, self.out = folder, folder / "run"
        self._rows = calls // job.calls_per_row
        self._options = {"model": "openai/judge", "base_url": url, **job.options, **self._data()}
        if floor == _STREAMS:  # quick replies would else be asked for whole
            self._options["stream"] = True

    def floor(self) -> Measured:
        script, dataset = (
            ROOT / "benchmarks_perf/peers" / self._floor,
            write_pairs(self._folder, self._calls),
        )
        return measure([PEER_PYTHON, script, self._url, dataset, self._folder / "bare", IN_FLIGHT])

    def through(self, interface: str) -> Measured:
        shutil.rmtree(self.out, ignore_errors=True)
        if interface == "command":
            run = self.command()
            scored = json.loads(run.stdout)[0]["summary"]["counts"]["scored"]
        else:
            with (
                self._served()
                if interface == "server"
                else nullcontext(self._job.benchmark) as name
            ):
                given = (interface, name, json.dumps(self._options), IN_FLIGHT, self.out)
                scored = int(
                    (
                        run := measure([sys.executable, "-m", "benchmarks_perf.callers", *given])
                    ).stdout
                )
        if scored < 0.99 * self._rows:  # a rule may spare the last few
            raise SystemExit(f"only {scored} of {self._rows} rows were scored")
        return run

    def command(self) -> Measured:
        config = self._config("[run]", {**self._options, "out": str(self.out)})
        return measure([ENGINE, "run", config, "--json"])

    def afterwards(self) -> dict[str, Callable[[], Measured]]:
        function = self._options.get("function")
        commands = {
            "rescore": ["rescore", self.out, *(["--code", function] if function else [])],
            "export": ["export", self.out, "--rows", "--out", self._folder / "exported.jsonl"],
            "report": ["report", self.out, "--out", self._folder / "report.html"],
        }
        timed = {name: partial(measure, [ENGINE, *words]) for name, words in commands.items()}
        return {"repeated": self.command, **timed}

    def _data(self) -> Row:
        if self._job.benchmark != "arena":
            return {"dataset": self._write("rows", map(self._job.row, pairs(self._rows)))}
        return {
            "answers": [
                self._write(side, ({**_prompt(p), "response": p[side]} for p in pairs(self._rows)))
                for side in ("chosen", "rejected")
            ]
        }

    def _write(self, name: str, rows: Iterable[Row]) -> str:
        with (path := self._folder / f"{name}.jsonl").open("w") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
        return str(path)

    def _config(self, table: str, options: Row) -> Path:
        keys = {"benchmark": self._job.benchmark, **options}
        lines = "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
        (path := self._folder / "engine.toml").write_text(
            f"n_concurrent = {IN_FLIGHT}\n[{table}]\n{lines}"
        )
        return path

    @contextmanager
    def _served(self) -> Iterator[str]:
        config = self._config(
            "rewards.job", {k: v for k, v in self._options.items() if k != "dataset"}
        )
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [ENGINE, "serve", "--config", str(config), "--port", str(port)]
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as server:
            try:
                while not _is_open(port):
                    if server.poll() is not None:
                        raise SystemExit(f"{command} exited {server.returncode}")
                    time.sleep(0.05)
                yield f"http://127.0.0.1:{port}/rewards/job"
            finally:
                server.kill()


def _prompt(pair: Row) -> Row:
    return {"id": pair["id"], "prompt": pair["prompt"]}


def _is_open(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def _behaviour(job: Job, replies: str) -> Behaviour:
    if replies == "streamed":
        return Behaviour(latency=0.002, reply=f"\n\n{job.ending}", streamed_tokens=100)
    if replies == "short":
        return Behaviour(reply=f"{_SHORT}\n\n{job.ending}")
    lines = (reference_data() / "ifeval/input_response_data_gpt4_20231107_145030.jsonl").read_text()
    texts = sorted((json.loads(line)["response"] for line in lines.splitlines()), key=len)[-64:]
    return Behaviour(reply=[f"{text}\n\n{job.ending}" for text in texts])


def _beside(what: str, turns: list[tuple[Measured, Measured]], target: float | None) -> None:
    ratio = statistics.median(ours.seconds / bare.seconds for ours, bare in turns)
    cpu = statistics.median(ours.cpu_seconds / bare.cpu_seconds for ours, bare in turns)
    seconds = statistics.median(ours.seconds for ours, _ in turns)
    report(
        what, f"{seconds:.2f} s, {ratio:.2f} (CPU {cpu:.2f})", ratio <= target if target else None
    )


def _time(name: str, trial: Trial, arguments: argparse.Namespace) -> None:
    turns = range(arguments.turns)
    for interface in JOBS[name].interfaces:
        if interface in (arguments.through or [interface]):
            times = [(trial.through(interface), trial.floor()) for _ in turns]
            _beside(f"{name}, {interface}", times, _TARGETS.get(interface, _FROM_PYTHON))
        if interface == "command" and arguments.after:
            for step, timed in trial.afterwards().items():
                _beside(f"{name}, {step}", [(timed(), trial.floor()) for _ in turns], None)
            size = sum(file.stat().st_size for file in trial.out.rglob("*") if file.is_file())
            report(f"{name}, its folder", f"{size / 2**20:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--through", nargs="+", metavar="INTERFACE")
    parser.add_argument("--calls", type=int, default=20_000)
    parser.add_argument("--replies", choices=["short", "long", "streamed"], default="short")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--after", action="store_true")
    arguments = parser.parse_args()
    floor = _STREAMS if arguments.replies == "streamed" else "bare_loop.py"
    for name in arguments.jobs or JOBS:
        behaviour = _behaviour(JOBS[name], arguments.replies)
        with tempfile.TemporaryDirectory() as folder, serving(behaviour) as url:
            _time(name, Trial(Path(folder), JOBS[name], arguments.calls, url, floor), arguments)


if __name__ == "__main__":
    main()
