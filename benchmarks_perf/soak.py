"""Kills a sweep again and again while its servers fail in every way, and checks their own bill.

    python -m benchmarks_perf.soak [--kills 1000] [--seed 0]

Folders take turns to use whole replies, streams and batches. Each is killed and resumed until it
ends, by finishing or at its cap. The seed decides the faults and the delays; the scheduler does
the rest.
"""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx

from benchmarks_perf.measure import report
from benchmarks_perf.soak_provider import (
    FATES,
    LATE,
    LATE_TOKENS,
    MAX_TOKENS,
    OVERRUNS,
    PRICE_IN,
    PRICE_OUT,
    serving,
)
from engine.cli.main import main as engine

ROWS, IN_FLIGHT = 400, 8
TIGHT_CAP, WIDE_CAP = 0.5, 8.0  # the rows cost about $0.70, or twice that with overruns
KILLS_TO_USE_A_WIDE_CAP = 50  # as each leaves the reservations of its calls spent
KILLED = -signal.SIGKILL
KINDS = (
    "whole",
    "streams",
    "batches",
    f"streams-{OVERRUNS}",
    f"whole-{OVERRUNS}",
    f"whole-{LATE}",
    f"streams-{LATE}",
)


class Soak:
    def __init__(self, root: Path, urls: list[str], seed: int) -> None:
        self._root = root
        self._urls = urls
        self._draw = random.Random(seed)
        self._client = httpx.Client(trust_env=False, timeout=60)
        self.asked_again = self.wrong = self.unexpected = self.blocks = 0
        self.kills = Counter[str]()
        self.ends = Counter[str]()
        self.shares_of_cap: list[float] = []
        """Where a server bills past the token limit, the bill less one reply."""
        rows = (
            {"id": n, "prompt": f"Question {n}?", "chosen": "GOOD", "rejected": "BAD"}
            for n in range(ROWS)
        )
        (root / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def ledger(self, model: str = "") -> dict[str, Any]:
        reply = self._client.get(f"{self._urls[0]}/ledger", params={"model": model})
        return dict(reply.json())

    def import_everything(self) -> None:
        """By a small run in this process, so that each fork starts with the engine loaded."""
        with Path(os.devnull).open("w") as null, _redirected(null.fileno()):
            for model in ("streams-first", "batches-first"):
                engine([*self._command(model, WIDE_CAP), "--limit", "2"])

    def run_folder(self, model: str, cap: float, most_kills: int) -> None:
        # Each kill leaves reservations spent, so only rare ones let the bill come near the cap.
        status, stride = KILLED, self._draw.choice([300, 300, 3000])
        kills_before = self.kills.total()
        while status == KILLED or "account is blocked" in self._said(model):
            calls = self._lines(model, "calls")
            saved = {call.get("id", "").rpartition("/")[2] for call in calls}
            saved.update(call["key"] for call in calls)  # which is how a batch names its lines
            status = self._run_once(model, cap, stride if self.kills.total() < most_kills else 0)
            self.blocks += "account is blocked" in self._said(model)
            self.kills[model.partition("-")[0]] += status == KILLED
            self.asked_again += len(saved.intersection(self.ledger(model)["asked"]))
        self.shares_of_cap.append(
            self.ledger()["bills"].get(model, 0.0) / cap - _one_reply(model) / cap
        )
        for each in self._lines(model, "results"):
            is_flagged = each["id"].rpartition("/")[2] == str(FATES["flagged"])
            self.wrong += each["score"] not in (None, float(not is_flagged))
        may_stop = cap == TIGHT_CAP or LATE in model
        may_stop |= self.kills.total() - kills_before > KILLS_TO_USE_A_WIDE_CAP
        self.ends[self._ending(model, status, may_stop=may_stop)] += 1

    def _said(self, model: str) -> str:
        return (self._root / f"{model}.log").read_text()

    def _ending(self, model: str, status: int, *, may_stop: bool) -> str:
        said = self._said(model)
        if status == 3 and may_stop and "the budget of" in said:
            return "stopped at the cap"
        if status == 0:
            counts = json.loads((self._root / model / "summary.json").read_text())["counts"]
            found = (counts["scored"], counts["unreadable"], counts["error"])
            if found == (ROWS - len(FATES), 1, len(FATES) - 1):
                return "finished"
        self.unexpected += 1
        print(f"{model} ended with {status}:\n{said[-1500:]}", file=sys.stderr)
        return "ended otherwise"

    def _run_once(self, model: str, cap: float, stride: int) -> int:
        """Kill it once its journal has grown by up to 9 strides of bytes. With 0, let it end.

        A batch's replies come all at once, so such a run is also killed by the clock.
        """
        deadline = time.monotonic() + (
            0.3 + self._draw.expovariate(0.5) if "batches" in model else 1e9
        )
        calls = self._root / model / "calls.jsonl"
        wanted = _size(calls) + stride * self._draw.randrange(10)
        if not (child := os.fork()):
            with (self._root / f"{model}.log").open("w") as log, _redirected(log.fileno()):
                status = engine(self._command(model, cap))
            os._exit(status)
        while stride and _size(calls) < wanted and time.monotonic() < deadline:
            if (ended := os.waitpid(child, os.WNOHANG))[0]:
                return os.waitstatus_to_exitcode(ended[1])
            time.sleep(0.003)
        if stride:
            time.sleep(self._draw.uniform(0, 0.02))
            os.kill(child, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    def _command(self, model: str, cap: float) -> list[str]:
        is_batch = "batches" in model
        urls = self._urls[:1] if is_batch else self._urls
        words = [
            *("run", "rewardbench-gen", "--model", f"openai/{model}", "--base-url", *urls),
            *("--dataset", self._root / "pairs.jsonl", "--out", self._root / model),
            *("--price", f"{PRICE_IN},{PRICE_OUT}", "--max-tokens", MAX_TOKENS, "--max-cost", cap),
            *("--n-concurrent", IN_FLIGHT, "--timeout", 1.5, "--accept-refused"),
            *(["--batch"] if is_batch else ["--stream", str("streams" in model).lower()]),
        ]
        return list(map(str, words))

    def _lines(self, model: str, name: str) -> list[dict[str, Any]]:
        """The whole lines. A kill may have cut the last."""
        path = self._root / model / f"{name}.jsonl"
        return list(map(json.loads, path.read_bytes().split(b"\n")[:-1])) if path.exists() else []


def _one_reply(model: str) -> float:
    tokens = LATE_TOKENS if LATE in model else 3 * MAX_TOKENS if OVERRUNS in model else 0
    return tokens * PRICE_OUT / 1e6


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


@contextmanager
def _redirected(descriptor: int) -> Iterator[None]:
    originals = [os.dup(1), os.dup(2)]
    for number in (1, 2):
        os.dup2(descriptor, number)
    try:
        yield
    finally:
        sys.stdout.flush()
        for number, original in enumerate(originals, 1):
            os.dup2(original, number)
            os.close(original)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    os.environ.update(NO_PROXY="127.0.0.1", OPENAI_API_KEY="none")
    with tempfile.TemporaryDirectory() as root, serving(arguments.seed) as urls:
        soak = Soak(Path(root), urls, arguments.seed)
        soak.import_everything()
        while soak.kills.total() < arguments.kills:
            number = soak.ends.total()
            model = f"{KINDS[number % len(KINDS)]}-{number}"
            soak.run_folder(model, TIGHT_CAP if number % 3 else WIDE_CAP, arguments.kills)
            share = f"{model} was billed {soak.shares_of_cap[-1]:.0%} of its cap"
            print(f"{soak.kills.total()} kills; {share}", file=sys.stderr, flush=True)
        ledger = soak.ledger()
    faults, paid_twice = Counter(ledger["faults"]), ledger["paid twice"]
    most = max(soak.shares_of_cap)
    report("kills", f"{soak.kills.total():,} {dict(soak.kills)}")
    report("stops for a blocked account", str(soak.blocks))
    report("batches", f"{ledger['batches']:,}")
    report(
        "requests, and those with a fault",
        f"{faults.total():,}, {faults.total() - faults['none']:,}",
    )
    for ending, count in soak.ends.items():
        report(f"folders that {ending}", str(count))
    report("the server's highest bill / its cap (at most 1)", f"{most:.3f}", most <= 1)
    report("saved replies asked for again (none)", str(soak.asked_again), not soak.asked_again)
    report("lines of batches that were paid for twice (none)", str(paid_twice), not paid_twice)
    report("wrong scores (none)", str(soak.wrong), not soak.wrong)
    return int(most > 1 or any((soak.asked_again, paid_twice, soak.wrong, soak.unexpected)))


if __name__ == "__main__":
    sys.exit(main())
