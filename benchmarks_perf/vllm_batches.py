"""A local judge through the engine, beside one direct offline batch of the same requests.

Each side is timed from the loaded model to the last reply. ENGINE_VLLM names an environment that
has vLLM and the engine; by default it is this one.
"""

import json
import os
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import msgspec

from benchmarks_perf.measure import ROOT, measure, report
from benchmarks_perf.reward_models import MODEL, real_pairs, time_once_loaded
from checkers import RewardBenchGen
from engine import ChatRequest, Completion, Engine

PAIRS = 16
MAX_TOKENS = 32
TARGET = 1.1

# The same for both sides, and nothing leaves the machine.
ENVIRONMENT = {
    "PYTHONPATH": str(ROOT),
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


class Recorder:
    def __init__(self) -> None:
        self.requests: list[ChatRequest] = []

    async def complete(self, request: ChatRequest) -> Completion:
        self.requests.append(request)
        return Completion("")


def judge(model: Any, dataset: Any) -> RewardBenchGen:
    return RewardBenchGen(model=model, dataset=dataset, max_tokens=MAX_TOKENS)


async def conversations() -> bytes:
    recorder = Recorder()
    async with Engine() as engine:
        await engine.run(judge(recorder, real_pairs(PAIRS, 1)))
    return msgspec.json.encode([request.messages for request in recorder.requests])


def judge_with_engine(folder: Path) -> None:
    make, rows = partial(judge, f"vllm/{MODEL}"), real_pairs(PAIRS, 1)
    seconds = anyio.run(time_once_loaded, make, rows, folder / "run")
    calls = map(json.loads, (folder / "run/calls.jsonl").read_bytes().splitlines())
    replies = [call["reply"]["text"] for call in calls]
    (folder / "ours.json").write_text(json.dumps({"seconds": seconds, "replies": replies}))


def main() -> None:
    python = Path(os.environ.get("ENGINE_VLLM", sys.prefix), "bin/python")
    peer = ROOT / "benchmarks_perf/peers/vllm_offline.py"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "conversations.json").write_bytes(anyio.run(conversations))
        measure([python, "-m", __spec__.name, folder], ENVIRONMENT)
        measure([python, peer, folder, MODEL, MAX_TOKENS], ENVIRONMENT)
        ours, theirs = (json.loads((folder / f"{s}.json").read_bytes()) for s in ("ours", "theirs"))
    ratio = ours["seconds"] / theirs["seconds"]
    same = (Counter(ours["replies"]) & Counter(theirs["replies"])).total()
    report(f"{PAIRS} judgements, engine", f"{ours['seconds']:.1f} s")
    report(f"{PAIRS} judgements, one offline batch", f"{theirs['seconds']:.1f} s")
    report(f"Time through the engine (target {TARGET}x at most)", f"{ratio:.2f}x", ratio <= TARGET)
    report("Replies that are the same on both sides", f"{same} of {PAIRS}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        judge_with_engine(Path(sys.argv[1]))
    else:
        main()
