"""Opt-in, as it takes minutes: install TRL, and set ENGINE_TRL. It needs a real chat server."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support import ROOT, need, read_jsonl, start_engine

pytestmark = [
    pytest.mark.skipif("ENGINE_TRL" not in os.environ, reason="opt-in: set ENGINE_TRL"),
    pytest.mark.timeout(1800),
]
EXAMPLE = ROOT / "examples/training"


def test_trl_trains_on_a_mix_in_process_and_a_served_judge():
    judge = need(os.environ.get("ENGINE_TEST_SERVER"), "set ENGINE_TEST_SERVER")
    # So small a judge writes a readable rating only if a schema makes it.
    rating = "{type = 'integer', minimum = 1, maximum = 10}"
    schema = f"schema = {{type = 'object', required = ['r'], properties = {{r = {rating}}}}}"
    written = (EXAMPLE / "engine.toml").read_text().replace("scale = [1, 10]", schema)
    Path("engine.toml").write_text(f"{written}field = 'r'\nmax_tokens = 24\nbase_url = '{judge}'\n")
    with start_engine("serve", "--port", 0) as server:
        try:
            address = re.search(r"http://[\d.:]+", server.stderr.readline())[0]
            command = [sys.executable, EXAMPLE / "grpo.py", address]
            trained = subprocess.run(command, capture_output=True, text=True)
        finally:
            server.terminate()
    print(trained.stdout)
    assert trained.returncode == 0, trained.stderr
    for name in ("mix", "mix/short", "helpful"):
        assert len(re.findall(rf"'rewards/{name}/mean': '?\d", trained.stdout)) == 3
    assert re.search(r"'grad_norm': '?(?!0[,']|0\.0[,'])\d", trained.stdout)
    assert re.search(r"'rewards/mix/right/mean': '?\d", trained.stdout)
    for folder in (
        "runs/grpo-mix/rules",
        "runs/grpo-mix/right",
        tomllib.loads(written)["rewards"]["helpful"]["out"],
    ):
        assert sum(each["score"] is not None for each in read_jsonl(f"{folder}/results.jsonl")) > 6
        assert Path(folder, "summary.json").exists()
