"""Opt-in, as vLLM is large and slow to start: ENGINE_VLLM names an environment that has it.

The engine runs there, and is compared with direct transformers here. See docs/local-models.md.
"""

import json
import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from tests.adapters.hf import tiny
from tests.adapters.hf.tiny import PAIRS, SMOL
from tests.support import ROOT, read_jsonl, write_jsonl

pytestmark = [
    pytest.mark.skipif("ENGINE_VLLM" not in os.environ, reason="opt-in: set ENGINE_VLLM"),
    pytest.mark.timeout(1200),
]

ASK = """
import sys, msgspec
from tests.adapters.hf.tiny import Ask, run

if __name__ == "__main__":
    results = run(Ask(model=sys.argv[1], dataset="prompts.jsonl"))
    print(msgspec.json.encode(results).decode())
"""


def in_vllm_environment(program, *arguments):
    """Returns what the command printed, which must be JSON and nothing else."""
    command = [Path(os.environ["ENGINE_VLLM"], "bin", program), *arguments]
    variables = {"VLLM_CPU_KVCACHE_SPACE": "1", **os.environ, "PYTHONPATH": str(ROOT)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = subprocess.Popen(command, env=variables, text=True, start_new_session=True, **pipes)
    try:
        # The pipes close only once vLLM's child processes have ended too.
        printed, complaints = process.communicate(timeout=1000)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert printed, complaints
    return json.loads(printed)


@pytest.fixture(scope="module", autouse=True)
def _transformers():
    tiny.import_transformers()


def test_it_generates_and_an_over_long_prompt_fails_alone():
    prompts = ["What is the capital of France? One word.", "Write a long story about a dog."]
    schema = {"type": "object", "properties": {"good": {"type": "boolean"}}, "required": ["good"]}
    rows = [
        *({"prompt": prompt, "max_tokens": 9} for prompt in prompts),
        {"prompt": "word " * 9000},
        {
            "prompt": "Good?",
            "max_tokens": 40,
            "json_schema": {**schema, "additionalProperties": False},
        },
    ]
    write_jsonl("prompts.jsonl", rows)
    Path("ask.py").write_text(ASK)
    *plain, too_long, structured = in_vllm_environment("python", "ask.py", f"vllm/{SMOL}")
    weights, tokens = tiny.smol("CausalLM")
    assert [(each["detail"]["text"], each["detail"]["finish"]) for each in plain] == [
        tiny.direct_reply(weights, tokens, prompt, 9) for prompt in prompts
    ]
    assert (too_long["status"], "the model takes 8,192" in too_long["error"]) == ("error", True)
    assert json.loads(structured["detail"]["text"]).keys() == {"good"}


def test_it_scores_rewards_and_an_over_long_text_fails_alone():
    weights, tokens = tiny.smol("SequenceClassification")
    rows = [*PAIRS, {"id": 4, "prompt": "word " * 9000, "chosen": "a", "rejected": "b"}]
    summary = in_vllm_environment(
        *("engine", "run", "rewardbench", "--json", "-o", "run"),
        *("--model", f"vllm/{tiny.save('seeded', weights, tokens)}"),
        *("--dataset", write_jsonl("pairs.jsonl", rows)),
    )
    assert (summary["counts"]["scored"], summary["counts"]["error"]) == (3, 1)
    scored = read_jsonl("run/seeded_outputs.jsonl")[:3]
    found = [row[f"scores_{side}"] for row in scored for side in ("chosen", "rejected")]
    assert found == pytest.approx(tiny.direct_scores(weights, tokens=tokens), abs=1e-3)
