"""Runs recorded in format 2. Every later release must open them, so never record them again."""

import json
import shutil
from pathlib import Path

import pytest

from checkers import Judge
from engine import RewardFunction, load_rows
from engine.cli.main import main
from tests.engine.storage.test_upgrade import JUDGE, RUBRIC, figures
from tests.support import ROOT, need, read_jsonl

WRITER = "--generate openai/writer --generate-base-url {url} --generate-price 1,2"
# Each folder, and the command that made it.
COMMANDS = {
    "rewardbench": "rewardbench --model baseline/length --dataset pairs.jsonl",
    "rewardbench-gen": f"rewardbench-gen {JUDGE} --dataset pairs.jsonl --votes 3 --max-cost 1",
    "rewardbench2-gen": f"rewardbench2-gen {JUDGE} --dataset best_of.jsonl",
    "numbered": f"rewardbench-gen {JUDGE} --dataset numbered.jsonl --keep-inputs false",
    "gate": f"rewardbench-gen {JUDGE} --dataset sums.jsonl --min-score 0.3 --n-concurrent 1",
    "judge": f"judge {JUDGE} --dataset pairs.jsonl {RUBRIC} --batch",
    "checklist": f"judge {JUDGE} --dataset criteria.jsonl --checklist rubrics",
    "turns": f"judge {JUDGE} --dataset turns.jsonl --template graded.j2 --scale 1 10 {WRITER}",
    "generate": f"generate {JUDGE} --dataset questions.jsonl --samples 2",
    "arena": f"arena {JUDGE} --answers terse.jsonl wordy.jsonl --baseline terse",
    "ifeval": f"ifeval {JUDGE} --dataset prompts.jsonl --samples 2",
    "math": f"math {JUDGE} --dataset problems.jsonl --samples 2 --pass-k 2",
    "multiple-choice": f"multiple-choice {JUDGE} --dataset choices.jsonl",
    "check": f"check {JUDGE} --dataset questions.jsonl --function rules.py:short",
    "code": f"code {JUDGE} --dataset programs.jsonl --sandbox bubblewrap",
}


def command(name, url):
    return ["run", *COMMANDS[name].format(url=url).split(), "--out", name, "--json"]


def rewards(url):
    judge = Judge(model="openai/judge", base_url=url, template="graded.j2", scale=(1, 10))
    rows = read_jsonl("wordy.jsonl")
    with RewardFunction(judge, out="reward") as reward:
        return reward([row["prompt"] for row in rows], [row["response"] for row in rows])


@pytest.fixture(autouse=True)
def recorded():
    for file in (ROOT / "tests/format_1").glob("*.*"):
        shutil.copy(file, ".")
    shutil.copytree(ROOT / "tests/format_2", ".", dirs_exist_ok=True)


@pytest.mark.parametrize("name", [*COMMANDS, "reward"])
def test_it_is_read_whole_without_its_data(name, capsys):
    before = {file: file.read_bytes() for file in Path(name).glob("*.*")}
    for file in Path().glob("*.jsonl"):
        file.unlink()
    assert main(["show", name, "--json"]) == 0
    shown = map(json.loads, capsys.readouterr().out.encode().splitlines())
    results = {(each["id"], each["attempt"]): each for each in shown}
    for saved in read_jsonl(f"{name}/results.jsonl"):
        assert results[saved["id"], saved["attempt"]].items() >= saved.items()
    assert main(["report", name, "--out", "report.html"]) == 0
    assert name == "numbered" or len(load_rows(name))
    assert before == {file: file.read_bytes() for file in before}


@pytest.mark.parametrize("has_results", [True, False])
@pytest.mark.parametrize("name", COMMANDS)
def test_it_resumes_with_the_same_figures_and_nothing_to_pay(name, has_results, provider, capsys):
    need(name != "code" or shutil.which("bwrap"), "install bubblewrap")
    summary = json.loads(Path(name, "summary.json").read_text())
    if not has_results:
        Path(name, "results.jsonl").unlink()
    assert main(command(name, provider.url)) == 0
    assert figures(json.loads(capsys.readouterr().out)) == pytest.approx(figures(summary))
    assert not provider.bodies


def test_a_reward_gives_the_scores_that_it_paid_for(provider):
    assert rewards(provider.url) == pytest.approx([2 / 3] * 3)
    assert not provider.bodies


def test_a_suite_keeps_its_grid(provider, capsys):
    assert main(["export", "suite", "--scores"]) == 0
    grid = capsys.readouterr().out
    Path("suite.toml").write_text(Path("suite.toml").read_text().replace("URL", provider.url))
    assert main(["run", "suite.toml", "--out", "suite"]) == 0
    capsys.readouterr()
    assert main(["export", "suite", "--scores"]) == 0
    assert (capsys.readouterr().out, grid.count("\n"), provider.bodies) == (grid, 5, [])
