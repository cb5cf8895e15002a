"""A saved result counts only for the code and the weights that made it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from engine import Benchmark, Item, Outcome, RewardFunction
from engine.running import provenance
from engine.running.provenance import code_digest, files_digest
from tests.support import ROOT, engine, read_jsonl
from tests.support.provider import failure

BENCHMARK = """
import engine
from helper import is_right

class Sums(engine.ChatBenchmark, kw_only=True, frozen=True):
    async def items(self, data):
        for n in range(6):
            yield engine.Item(str(n), n)

    async def evaluate(self, item, ports):
        text = f"Say {item.data}." if item.data else "FIRST"
        reply = await ports.complete(self.request([engine.Message("user", text)]))
        return engine.Outcome(score=float(is_right(reply.answer)) * 1.0)
"""


@pytest.fixture
def run(provider):
    def run():
        provider.bodies.clear()
        words = ("run", "sums.py:Sums", "--model", "m", "--base-url", provider.url)
        summary = json.loads(engine(*words, "--out", "run", "--json").stdout)
        return summary["metrics"]["score"]["value"], len(provider.bodies), summary["reused"]

    provider.respond = lambda body: "yes"
    Path("sums.py").write_text(BENCHMARK)
    Path("helper.py").write_text("def is_right(answer): return answer == 'never'")
    assert run() == (0, 6, 0)
    return run


def edit(file, old, new):
    Path(file).write_text(Path(file).read_text().replace(old, new))


def test_mended_code_scores_the_saved_replies_again(run):
    before = Path("run/results.jsonl").read_bytes()
    assert run() == (0, 0, 6) and Path("run/results.jsonl").read_bytes() == before
    edit("helper.py", "never", "yes")
    assert run() == (1, 0, 6)
    edit("sums.py", "* 1.0", "* 0.25")
    assert run() == (0.25, 0, 6)
    assert before in [file.read_bytes() for file in Path("run/outdated").glob("*/results.jsonl")]


def test_results_come_back_with_the_code_that_made_them(run):
    before = Path("run/results.jsonl").read_bytes()
    edit("helper.py", "never", "yes")
    assert run() == (1, 0, 6)
    edit("helper.py", "yes", "never")
    assert run() == (0, 0, 6) and Path("run/results.jsonl").read_bytes() == before


@pytest.mark.parametrize(
    "helper",
    [
        "from words import is_right",
        "from words import WORDS\ndef is_right(answer): return answer in WORDS",
        "def is_right(answer):\n    import words\n    return answer in words.WORDS",
    ],
)
def test_every_file_that_is_imported_counts(run, helper):
    words = "import functools\nWORDS = ['no']\nis_right = functools.cache(WORDS.__contains__)"
    Path("words.py").write_text(words)
    Path("helper.py").write_text(helper)
    assert run() == (0, 0, 6)
    edit("words.py", "'no'", "'yes'")
    assert run() == (1, 0, 6)


def test_a_call_that_stops_the_run_leaves_every_saved_reply_scored(run, provider):
    edit("sums.py", "range(6)", "range(500)")
    assert run()[1] == 494
    edit("sums.py", "FIRST", "Another")
    provider.respond = lambda body: failure(401)
    words = ("run", "sums.py:Sums", "--model", "m", "--base-url", provider.url, "--out", "run")
    assert engine(*words, "--n-concurrent", 1).returncode == 3
    assert json.loads(Path("run/summary.json").read_bytes())["counts"]["scored"] == 499


def test_a_built_in_benchmark_is_known_by_the_shared_packages_too():
    files = provenance._checkers_files(ROOT / "checkers", "ifeval")
    packages = {file.relative_to(ROOT / "checkers").parts[0] for file in files}
    assert packages >= {"ifeval", "responses", "conversations"} and "arena" not in packages


def test_only_what_is_asked_differently_is_paid_for(run):
    edit("sums.py", "FIRST", "Another")
    assert run() == (0, 1, 5)


def test_rescoring_runs_only_the_code_that_the_command_names(run):
    edit("helper.py", "'never'", "'yes'\nopen('ran', 'w').close()")
    for words in (["rescore", "run"], ["show", "run", "--id", "1"], ["report", "run"]):
        finished = engine(*words)
        assert ("--code" in finished.stderr) == (words[0] == "rescore")
    assert not Path("ran").exists()
    assert "6 result(s) changed" in engine("rescore", "run", "--code", "sums.py:Sums").stderr
    assert run() == (1, 0, 6)


def test_its_own_description_is_shown_if_the_command_names_it(run):
    method = """
    @classmethod
    def describe_result(cls, result, data):
        return engine.Description(verdict=f"said of {data}")
"""
    Path("sums.py").write_text(BENCHMARK + method)
    assert "said of 1" not in engine("show", "run", "--id", "1").stdout
    assert "said of 1" in engine("show", "run", "--id", "1", "--code", "sums.py:Sums").stdout
    edit("sums.py", "{data}", "{data + 1}")
    failed = engine("report", "run", "--code", "sums.py:Sums")
    assert failed.returncode == 2 and "Sums.describe_result failed" in failed.stderr


def test_a_rescoring_that_would_lose_results_changes_nothing(run):
    edit("sums.py", "FIRST", "Another")
    before = {file: file.read_bytes() for file in Path("run").iterdir()}
    finished = engine("rescore", "run", "--code", "sums.py:Sums")
    assert finished.returncode == 3 and "nothing was changed" in finished.stderr
    assert before == {file: file.read_bytes() for file in Path("run").iterdir()}


def constant(value):
    class Constant(Benchmark, kw_only=True, frozen=True):
        async def items(self, data):
            async for row in data.rows(self.dataset, dict):
                yield Item(str(row.number), row.value)

        async def evaluate(self, item, ports):
            return Outcome(score=value)

    return Constant


def test_a_rewards_folder_forgets_what_other_code_gave():
    with RewardFunction(constant(1.0)(), out="run") as reward:
        assert reward(["Q"], ["a"]) == [1.0]
    with RewardFunction(constant(0.25)(), out="run") as reward:
        assert reward(["Q"] * 2, ["a", "b"]) == [0.25, 0.25]
    assert len(read_jsonl("run/items.jsonl")) == 2


@pytest.mark.parametrize(
    "changed", ["SCALE = 3", "def f(x): return x + SCALE", "TABLE['a'] = 2", "C.n = 2", "L += [2]"]
)
def test_code_with_no_file_is_known_by_what_is_in_memory(changed):
    """As in a notebook. The digest is the same in every process, or nothing could be resumed."""

    def digest(last=""):
        cells = "SCALE = 2; TABLE = {'a': 1}\ndef f(x): return x * SCALE in {'p', 'q', TABLE}"
        cells += "\nclass K: pass\nC, L = K(), [1]\nC.n = 1"
        cells += f"\n{last}\ndef g(x): return f(x), C, L\nprint(code_digest(g))"
        script = f"from engine.running.provenance import code_digest\n{cells}"
        return subprocess.check_output([sys.executable, "-c", script], text=True)

    assert digest() == digest() != digest(changed)


def test_equal_classes_have_one_digest():
    assert code_digest(constant(1.0)) == code_digest(constant(1.0)) != code_digest(constant(0.5))


def test_weights_are_known_by_their_files():
    Path("model").mkdir()
    Path("model/weights").write_bytes(b"old")
    before = files_digest(["model", "owner/on-the-hub"])
    Path("model/weights").write_bytes(b"new")
    os.utime("model/weights", (0, 0))
    assert files_digest(["model"]) != before and not files_digest(["owner/on-the-hub"])
