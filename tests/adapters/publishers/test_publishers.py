"""Publishing, through the real client libraries, to stand-ins on loopback."""

import importlib.util
import json
from pathlib import Path

import pytest
import yaml
from aiohttp import web

from tests.support import engine, need, pairs, write_jsonl
from tests.support.hub import TOKEN, Hub, Repository
from tests.support.provider import Provider, failure

CARD = """\
---
license: mit
tags:
- mine
model-index:
- name: judge
  results:
  - task: {type: text-generation}
    dataset: {type: gsm8k, name: GSM8K}
    metrics: [{type: accuracy, value: 0.4}]
  - task: {type: preference_evaluation}
    dataset: {type: pairs.jsonl, name: pairs.jsonl}
    metrics: [{type: accuracy, value: 0.1}, {type: f1, value: 0.2}]
---
# My judge

Written with care, {{ unrendered }}.
"""


@pytest.fixture
def hub():
    with Hub() as server:
        yield server


@pytest.fixture
def judge(hub, provider, tmp_path):
    """Runs `org/judge` over three pairs, all of which it gets right."""
    write_jsonl("pairs.jsonl", pairs(3))

    def run(flags, dataset="pairs.jsonl", **variables):
        model = ["--model", "org/judge", "--base-url", provider.url, "--max-retries", "0"]
        words = [*model, *(["--dataset", dataset] if dataset else []), "-o", "run", *flags.split()]
        environment = hub.environment(tmp_path / "home", **variables)
        return engine("run", "rewardbench-gen", *words, env=environment)

    return run


def metadata(card):
    return yaml.safe_load(card.decode().split("---\n")[1])


def scores_on(card):
    return {
        (result["dataset"]["type"], metric["type"]): metric["value"]
        for result in metadata(card)["model-index"][0]["results"]
        for metric in result["metrics"]
    }


@pytest.mark.parametrize(
    "flags",
    ["", "--push_results_to_hub --results_repo me/r --do_not_save", "--results_repo me/r --debug"],
)
def test_nothing_is_sent_unless_it_is_asked_for(judge, hub, flags):
    assert judge(flags).returncode == 0
    assert hub.requests == []
    assert Path("run/eval-set/org/judge.json").exists()


def test_rows_and_leaderboard_files_go_to_the_repositories_named(judge, hub, tmp_path, provider):
    done = judge("--push_results_to_hub --hf_entity lab --hf_name rows --results_repo lab/board")
    assert done.returncode == 0, done.stderr
    assert f"{hub.root}/datasets/lab/rows" in done.stderr
    names = ["eval-set/org/judge.json", "eval-set-scores/org/judge.json"]
    assert hub.datasets["lab/board"].files() == {n: Path("run", n).read_bytes() for n in names}
    files = hub.datasets["lab/rows"].files()
    (listed,) = metadata(files["README.md"])["configs"][0]["data_files"]
    rows = [json.loads(line) for line in files[listed["path"]].splitlines()]
    assert [(row["id"], row["results"]) for row in rows] == [(0, 1), (1, 1), (2, 1)]
    card = files["README.md"].decode()
    for said in (
        "accuracy: 1.0000",
        "engine run rewardbench-gen --dataset pairs.jsonl",
        "datasets ",
    ):
        assert said in card
    for private in (TOKEN, str(tmp_path), provider.url):
        assert private not in card


def test_only_a_complete_run_is_published_by_default_under_the_users_name(judge, hub, provider):
    provider.respond = lambda body: failure(500) if "n 1?" in str(body) else "7"
    flags = "--push_results_to_hub --results_repo me/board --score_w_ratings"
    assert (judge(flags).returncode, hub.requests) == (3, [])
    provider.respond = lambda body: "7"
    assert judge(flags).returncode == 0
    board, rows = hub.datasets
    assert rows.startswith("me/rewardbench_eval_")
    assert list(hub.datasets[board].files()) == ["eval-set-scores/org/judge.json"]


def test_scores_are_merged_into_the_existing_card(judge, hub):
    model = hub.models["org/judge"] = Repository()
    model.commit({"README.md": CARD})
    done = judge("--upload_model_metadata_to_hf")
    card = model.files()["README.md"]
    assert scores_on(card) == {
        ("gsm8k", "accuracy"): 0.4,
        ("pairs.jsonl", "f1"): 0.2,
        ("pairs.jsonl", "accuracy"): 1.0,
    }, done.stderr
    assert (metadata(card)["license"], metadata(card)["tags"]) == ("mit", ["mine"])
    assert card.decode().endswith(CARD.split("---\n")[2])


def test_rewardbench_itself_adds_sections_and_subsets_even_to_no_card(judge, hub):
    model = hub.models["org/judge"] = Repository()
    rows = [row | {"subset": "llmbar-natural"} for row in pairs(2)]
    hub.add_dataset("allenai/reward-bench", filtered=rows)
    done = judge("--upload_model_metadata_to_hf", dataset=None)
    kinds = ["allenai/reward-bench", "Chat_Hard", "llmbar-natural"]
    assert "README.md" in model.files(), done.stderr
    assert scores_on(model.files()["README.md"]) == {(kind, "accuracy"): 1.0 for kind in kinds}


def test_a_card_that_cannot_be_written_is_only_a_notice(judge, hub):
    model = hub.models["org/judge"] = Repository()
    model.is_writable = False
    done = judge("--upload_model_metadata_to_hf")
    assert (done.returncode, model.files()) == (0, {})
    assert "The model's card is unchanged" in done.stderr


def test_a_refused_upload_is_resumable_and_costs_no_further_call(judge, hub, provider):
    refused = judge("--results_repo me/board", HF_TOKEN="hf_someone_elses")
    assert refused.returncode == 3
    assert "cannot publish to me/board" in refused.stderr
    assert "3 scored" in refused.stdout
    assert "hf_someone_elses" not in refused.stderr
    assert judge("--results_repo me/board").returncode == 0
    assert (len(provider.bodies), len(hub.datasets["me/board"].files())) == (3, 2)


@pytest.mark.parametrize(
    ("flags", "token", "problem"),
    [
        ("--push_results_to_hub", "", "set HF_TOKEN"),
        ("--results_repo a/b/c", TOKEN, "cannot name a Hub repository"),
        ("--upload_model_metadata_to_hf --model b c", TOKEN, "needs one model"),
    ],
)
def test_what_could_not_be_published_is_not_paid_for(judge, provider, flags, token, problem):
    done = judge(flags, HF_TOKEN=token)
    assert (done.returncode, provider.bodies) == (2, [])
    assert problem in done.stderr


class Wandb(Provider):
    """A W&B server that has one run, `lab/rm/abc`."""

    def __init__(self):
        super().__init__()
        self.summary = {"loss": 0.5}
        self.config = {"hf_name": {"value": "baseline/length"}}
        self.app.router.add_post("/graphql", self._answer)

    def variables(self, folder):
        folders = ("WANDB_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR")
        access = {"WANDB_BASE_URL": self.root, "WANDB_API_KEY": "k" * 40}
        return {**access, "WANDB_ERROR_REPORTING": "false", **dict.fromkeys(folders, str(folder))}

    async def _answer(self, request):
        body = await request.json()
        asked = body.get("variables") or {}
        if "summaryMetrics" in asked:
            self.summary = json.loads(asked["summaryMetrics"])
            return web.json_response({"data": {"upsertBucket": {"bucket": {"id": asked["id"]}}}})
        if "project(" not in body["query"]:
            viewer = {"id": "1", "entity": "lab", "username": "me", "teams": {"edges": []}}
            return web.json_response({"data": {"viewer": viewer}})
        run = {"id": "stored", "name": "abc", "state": "finished", "projectId": "1"}
        run |= {"config": json.dumps(self.config), "summaryMetrics": json.dumps(self.summary)}
        found = run if asked.get("name") == "abc" else None
        return web.json_response({"data": {"project": {"run": found}}})


@pytest.fixture
def wandb():
    need(importlib.util.find_spec("wandb"), "install the extra `wandb`")
    with Wandb() as server:
        yield server


def test_the_summary_joins_a_wandb_runs_own(judge, wandb, tmp_path):
    done = judge("--wandb_run lab/rm/abc", **wandb.variables(tmp_path))
    assert done.returncode == 0, done.stderr
    assert wandb.summary == {
        "loss": 0.5,
        "rewardbench/accuracy": 1.0,
        "rewardbench/s": 1.0,
        "rewardbench/model": "org/judge",
        "rewardbench/num_prompts": 3,
    }


def test_a_wandb_run_that_is_not_there_is_refused_first(judge, wandb, provider, tmp_path):
    done = judge("--wandb_run lab/rm/xyz", **wandb.variables(tmp_path))
    assert (done.returncode, provider.bodies) == (2, [])
    assert "cannot read the W&B run lab/rm/xyz" in done.stderr


def test_a_reward_model_is_taken_from_the_wandb_run(hub, wandb, tmp_path):
    words = ["--dataset", write_jsonl("pairs.jsonl", pairs(2)), "--wandb_run", "lab/rm/abc"]
    environment = hub.environment(tmp_path / "home", **wandb.variables(tmp_path))
    done = engine("run", "rewardbench", *words, env=environment)
    assert done.returncode == 0, done.stderr
    written = [wandb.summary[f"rewardbench/{name}"] for name in ("model", "accuracy")]
    assert written == ["baseline/length", 1.0]


def test_a_new_data_set_is_private_and_an_old_one_stays_as_it_is(hub, judge):
    hub.datasets["me/old"] = Repository()
    assert judge("--push_results_to_hub --hf_name new --results_repo me/old").returncode == 0
    private = {name: each.is_private for name, each in hub.datasets.items()}
    assert private == {"me/old": False, "me/new": True}
