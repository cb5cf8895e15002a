"""Runs recorded in format 1. Every later release must open them, so never record them again."""

import json
import os
import shutil
from pathlib import Path

import httpx
import pytest

from checkers import Judge, RewardBenchGen
from engine import RewardFunction
from engine.cli.main import main
from engine.cli.planned import plan_run
from engine.storage import upgrade
from tests.engine.analysis.test_report import viewing
from tests.support import read_jsonl, write_jsonl
from tests.support.batches import BatchProvider

RECORDED = Path(__file__).parents[2] / "format_1"
JUDGE = "--model openai/judge --base-url {url} --price 1,2"
RUBRIC = "--template rubric.j2 --scale 1 10"
# Each folder, and the command that made it.
COMMANDS = {
    "rewardbench": "rewardbench --model baseline/length --dataset pairs.jsonl",
    "rewardbench2": "rewardbench2 --model baseline/length --dataset best_of.jsonl",
    "rewardbench-gen": f"rewardbench-gen {JUDGE} --dataset pairs.jsonl --votes 3 --max-cost 1",
    "rewardbench2-gen": f"rewardbench2-gen {JUDGE} --dataset best_of.jsonl",
    "judge": f"judge {JUDGE} --dataset pairs.jsonl {RUBRIC} --batch",
    "ifeval": f"ifeval {JUDGE} --dataset prompts.jsonl --samples 2",
    "featurebench": "featurebench -p predictions.jsonl --dataset tasks.jsonl",
}
# Since the second release, a folder also keeps its rows and requests.
KEPT_INPUTS = {
    "generate": f"generate {JUDGE} --dataset questions.jsonl --samples 2",
    "arena": f"arena {JUDGE} --answers terse.jsonl wordy.jsonl --baseline terse",
    "judge-generate": f"judge {JUDGE} --dataset questions.jsonl --template graded.j2 --scale 1 10 "
    "--generate openai/writer --generate-base-url {url} --generate-price 1,2",
    "judge-checklist": f"judge {JUDGE} --dataset criteria.jsonl --checklist rubrics",
    "gate": f"rewardbench-gen {JUDGE} --dataset sums.jsonl --min-score 0.3 --n-concurrent 1",
}
NUMBERED = f"rewardbench-gen {JUDGE} --dataset numbered.jsonl"
KEPT_INPUTS |= {"numbered": NUMBERED, "raised": f"{NUMBERED} --max-tokens 200"}
COMMANDS |= KEPT_INPUTS | {"not-kept": f"{NUMBERED} --keep-inputs false"}
REWARD = "reward"


def command(name, url):
    return ["run", *COMMANDS[name].format(url=url).split(), "--out", name, "--json"]


def rewards(url):
    judge = Judge(model="openai/judge", base_url=url, template="graded.j2", scale=(1, 10))
    rows = read_jsonl("wordy.jsonl")
    with RewardFunction(judge, out=REWARD) as reward:
        return reward([row["prompt"] for row in rows], [row["response"] for row in rows])


def figures(summary):
    tables = ("metrics", "subsets", "reference_metrics", "reference_subsets", "audit")
    values = {(t, n): figure["value"] for t in tables for n, figure in summary[t].items()}
    return {**summary["counts"], **summary["usage"], **values}


@pytest.fixture(params=COMMANDS)
def name(request, monkeypatch):
    shutil.copytree(RECORDED, ".", dirs_exist_ok=True)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{os.devnull}")
    return request.param


every_folder = pytest.mark.parametrize("name", [*COMMANDS, REWARD], indirect=True)


def run_again(name, provider, capsys):
    recorded = json.loads(Path(name, "summary.json").read_text())
    assert main(command(name, provider.url)) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary.keys() >= recorded.keys()
    assert figures(summary) == pytest.approx(figures(recorded))
    assert not provider.bodies


@pytest.mark.parametrize("name", ["featurebench"], indirect=True)
def test_a_containers_verdicts_stay_until_they_can_be_made_again(name):
    before = {file: file.read_bytes() for file in Path(name).glob("*.json*")}
    assert main(command(name, None)) == 3
    assert before == {file: file.read_bytes() for file in before}


@pytest.mark.parametrize("name", ["numbered"], indirect=True)
def test_a_damaged_copy_of_the_requests_costs_nothing(name, provider, capsys):
    with Path(name, "kept_requests.jsonl").open("r+b") as file:
        file.write(bytes(200))
    run_again(name, provider, capsys)


@pytest.mark.parametrize("name", ["numbered"], indirect=True)
def test_another_file_of_the_same_name_does_not_take_its_folder(name):
    recorded = json.loads(Path(name, "run.json").read_bytes())
    Path("runs").mkdir()
    folder = Path(name).rename("runs/x-0123abcd")
    for place, found in (("", folder), ("old/", None)):
        recorded["options"]["dataset"] = f"{Path.cwd()}/{place}rows.jsonl"
        (folder / "run.json").write_text(json.dumps(recorded))
        wanted = Path("runs/x-ffffffff"), "rewardbench-gen", {"dataset": "rows.jsonl"}
        assert upgrade.earlier_folder(*wanted, None) == found


@pytest.mark.parametrize("name", sorted(COMMANDS.keys() - {"featurebench"}), indirect=True)
def test_it_resumes_with_nothing_to_pay_and_then_with_nothing_to_do(name, provider, capsys):
    recorded = Path(name, "results.jsonl").read_bytes()
    run_again(name, provider, capsys)
    assert Path(name, "outdated/unknown/results.jsonl").read_bytes() == recorded
    assert json.loads(Path(name, "run.json").read_text())["format"] == 2
    before = Path(name, "results.jsonl").read_bytes()
    run_again(name, provider, capsys)
    assert Path(name, "results.jsonl").read_bytes() == before


@every_folder
def test_reading_it_changes_nothing(name, capsys):
    before = {file: file.read_bytes() for file in Path(name).iterdir()}
    for words in (["report", "--out", "report.html"], ["export"], ["show"]):
        assert main([words[0], name, *words[1:]]) == 0
    assert before == {file: file.read_bytes() for file in Path(name).iterdir()}


@pytest.mark.parametrize("name", ["numbered"], indirect=True)
def test_a_new_run_is_gated_against_it_and_reuses_it(name, provider, capsys):
    words = ["run", *NUMBERED.format(url=provider.url).split(), "--out", "new"]
    calls = read_jsonl(f"{name}/calls.jsonl")
    endpoint = f"{provider.url}/chat/completions"
    write_jsonl(f"{name}/calls.jsonl", [call | {"endpoint": endpoint} for call in calls])
    assert main([*words, "--against", name, "--max-drop", "0.1", "--reuse", name]) == 0
    assert not provider.bodies


@pytest.mark.parametrize("name", ["named-by-its-cap"], indirect=True)
def test_a_command_finds_the_folder_whose_name_held_its_cap(name, provider):
    Path(name).rename("runs")
    (folder,) = Path("runs").iterdir()
    manifest = json.loads((folder / "run.json").read_text())
    address = manifest["options"]["base_url"]
    (folder / "run.json").write_text(json.dumps(manifest).replace(address, provider.url))
    for cap, calls in [("50", 0), ("200", 1)]:
        assert main(["run", *NUMBERED.format(url=provider.url).split(), "--max-tokens", cap]) == 0
        assert (len(provider.bodies), list(Path("runs").iterdir())) == (calls, [folder])


@every_folder
def test_every_field_of_its_results_is_read(name, capsys):
    assert main(["show", name, "--json"]) == 0
    shown = [json.loads(line) for line in capsys.readouterr().out.encode().splitlines()]
    recorded = {(r["id"], r["attempt"]): r for r in read_jsonl(f"{name}/results.jsonl")}
    assert len(shown) == len(recorded)
    assert all(
        result.items() >= recorded[result["id"], result["attempt"]].items() for result in shown
    )


@every_folder
def test_it_is_compared_reported_exported_and_viewed(name, capsys):
    ids = {item["id"] for item in read_jsonl(f"{name}/results.jsonl")}
    assert main(["compare", name, name]) == (2 if name == "generate" else 0)  # it has no scores
    assert main(["report", name, "--out", "report.html"]) == 0
    assert min(ids) in Path("report.html").read_text()
    assert main(["export", name, "--out", "results.jsonl"]) == 0
    assert {result["id"] for result in read_jsonl("results.jsonl")} == ids
    with viewing(name) as url:
        assert httpx.get(f"{url}snapshot").is_success
        assert all(httpx.get(f"{url}item", params={"name": min(ids)}).json()["runs"])


@pytest.mark.parametrize("name", [n for n in COMMANDS if n != "featurebench"], indirect=True)
def test_rescoring_it_changes_no_figure(name, provider, capsys):
    recorded = json.loads(Path(name, "summary.json").read_text())
    if name in ("judge-generate", "not-kept"):  # a resume tells it where its files have moved to
        run_again(name, provider, capsys)
    assert main(["rescore", name, "--json"]) == 0
    assert figures(json.loads(capsys.readouterr().out)) == pytest.approx(figures(recorded))


@pytest.mark.parametrize("name", [*KEPT_INPUTS, REWARD], indirect=True)
def test_the_rows_and_requests_that_it_kept_are_read_without_the_data(name, capsys):
    for file in Path().glob("*.jsonl"):
        file.unlink()
    first = read_jsonl(f"{name}/results.jsonl")[0]["id"]
    assert main(["show", name, "--id", first]) == 0
    kept, _, sent = capsys.readouterr().out.partition("sent (")
    assert "What is" in kept and "What is" in sent
    assert main(["export", name, "--rows"]) == 0
    assert "What is" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["gate"], indirect=True)
def test_its_decision_stands(name, provider):
    decision = json.loads(Path(name, "summary.json").read_text())["decision"]
    assert decision["outcome"] == "passed" and decision["items"] < len(read_jsonl("sums.jsonl"))
    assert main(command(name, provider.url)) == 0
    assert (
        json.loads(Path(name, "summary.json").read_text())["decision"].items() >= decision.items()
    )


@pytest.mark.parametrize("name", [REWARD], indirect=True)
@pytest.mark.parametrize("has_results", [True, False])
def test_a_reward_gives_the_scores_that_it_paid_for(name, provider, has_results):
    if not has_results:
        Path(name, "results.jsonl").unlink()
    assert rewards(provider.url) == pytest.approx([7 / 9] * 3)
    assert not provider.bodies


@pytest.mark.parametrize("name", [n for n in COMMANDS if n != "featurebench"], indirect=True)
def test_its_calls_are_replayed(name, provider, capsys):
    calls = Path(name, "calls.jsonl").read_bytes()
    Path(name, "results.jsonl").unlink()
    run_again(name, provider, capsys)
    assert Path(name, "calls.jsonl").read_bytes() == calls


@pytest.mark.parametrize("name", ["judge"], indirect=True)
def test_a_batch_that_it_left_open_is_picked_up(name, capsys):
    *opening, _ = read_jsonl("judge/batches.jsonl")
    write_jsonl("judge/batches.jsonl", opening)
    calls = read_jsonl("judge/calls.jsonl")
    for log in ("calls", "results"):
        Path(f"judge/{log}.jsonl").unlink()
    with BatchProvider() as provider:
        provider.holds(opening[-1]["id"], {call["key"]: call["reply"]["text"] for call in calls})
        run_again(name, provider, capsys)
    assert len(provider.batches) == 1


@pytest.mark.parametrize("name", ["rewardbench-gen"], indirect=True)
def test_a_reservation_that_it_never_settled_stays_spent(name, provider, capsys):
    reservations = read_jsonl(f"{name}/reservations.jsonl")
    write_jsonl(f"{name}/reservations.jsonl", [*reservations, {**reservations[0], "dollars": 1.0}])
    for log in ("calls", "results"):
        Path(f"{name}/{log}.jsonl").unlink()
    assert main(command(name, provider.url)) == 3
    assert "$1.0000 is spent" in capsys.readouterr().err


def test_a_command_without_out_finds_the_folder_that_it_made():
    benchmark = RewardBenchGen(model="openai/judge", seed=1, limit=5)
    assert plan_run("rewardbench-gen", benchmark, None).out == Path(
        "runs/rewardbench-gen-openai-judge-662d5f22"
    )
