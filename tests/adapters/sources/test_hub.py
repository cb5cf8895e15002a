"""Hub data sets, through the real `datasets` library."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import pairs, read_jsonl
from tests.support.hub import Hub, Repository

# The libraries read their settings as they are imported, which takes seconds: one process does all.
SCRIPT = """
import json, sys
import anyio, datasets
from checkers import RewardBench2Gen, RewardBenchGen
from engine import Completion, Data, Engine, InputError

class First:
    async def complete(self, request):
        return Completion("[[A]]")

async def ids(name, **hub):
    data = Data()
    try:
        return [row.value["id"] async for row in data.rows(name, dict, **hub)], data.revisions
    except InputError as error:
        return str(error)

async def main(mirror, old):
    async with Engine() as engine:
        await engine.run(RewardBenchGen(model=First()), "v1")
        await engine.run(RewardBenchGen(model=First(), pref_sets=True), "prior")
        await engine.run(RewardBench2Gen(model=First()), "v2")
    print(json.dumps({
        "mirror": await ids("me/pairs", endpoint=mirror + "/"),
        "latest": await ids("me/pairs"),
        "commit": await ids("me/pairs", revision=old, split="train"),
        "branch": await ids("me/pairs", revision="draft"),
        "file": await ids("me/pairs", file="data/test.jsonl", split="test"),
        "no split": await ids("me/pairs", split="dev"),
        "no revision": await ids("me/pairs", revision="nope"),
        "no set": await ids("me/nothing"),
        "no config": await ids("me/configs"),
        "config": await ids("me/configs", config="hard"),
        "bars are off": datasets.are_progress_bars_disabled(),
    }))

anyio.run(main, *sys.argv[1:])
"""

OFFLINE = (
    SCRIPT.partition("async def main")[0]
    + """
async def main(old):
    print(json.dumps({
        "latest": await ids("me/pairs"),
        "commit": await ids("me/pairs", revision=old, split="train"),
        "branch": await ids("me/pairs", revision="draft"),
        "file": await ids("me/pairs", file="data/test.jsonl", split="test"),
        "no revision": await ids("me/pairs", revision="nope"),
        "no commit": await ids("me/pairs", revision="0" * 40),
    }))

anyio.run(main, *sys.argv[1:])
"""
)


def conversation(exchanges):
    turns = [{"role": role, "content": "Hm."} for role in ("user", "assistant") * exchanges]
    return {"prompt": turns[:-1], "chosen": "Yes.", "rejected": "No.", "subset": "inner"}


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    best_of = {"id": "7", "subset": "Math", "prompt": "?", "chosen": ["a"], "rejected": list("bcd")}
    with Hub() as hub, Hub() as mirror:
        mirror.add_dataset("me/pairs", train=pairs(1, start=99))
        commits = {
            "v1": hub.add_dataset("allenai/reward-bench", raw=pairs(5), filtered=pairs(2, start=3)),
            "old": hub.add_dataset("me/pairs", train=pairs(1)),
            "new": hub.add_dataset("me/pairs", train=pairs(2), test=pairs(1, start=5)),
            "draft": hub.add_dataset("me/pairs", "draft", train=pairs(1, start=9)),
        }
        configs = [{"config_name": n, "data_files": f"{n}.jsonl"} for n in ("easy", "hard")]
        files = {"easy.jsonl": '{"id": 1}\n', "hard.jsonl": '{"id": 2}\n'}
        hub.datasets["me/configs"] = Repository()
        hub.datasets["me/configs"].commit(files | {"README.md": f"---\nconfigs: {configs}\n---\n"})
        hub.add_dataset("allenai/reward-bench-2", test=[best_of])
        hub.add_dataset(
            "allenai/pref-test-sets",
            shp=[conversation(1), conversation(3)],
            pku_safer=[conversation(1)],
            mtbench_human=[conversation(2)],
        )
        done = subprocess.run(
            [sys.executable, "-c", SCRIPT, mirror.root, commits["old"]],
            env=hub.environment(folder / "home"),
            cwd=folder,
            capture_output=True,
            text=True,
        )
        offline = subprocess.run(
            [sys.executable, "-c", OFFLINE, commits["old"]],
            env=hub.environment(folder / "home", HF_HUB_OFFLINE="1"),
            cwd=folder,
            capture_output=True,
            text=True,
        )
    assert done.returncode == offline.returncode == 0, done.stderr + offline.stderr
    found = json.loads(done.stdout) | {"offline": json.loads(offline.stdout)}
    return {"folder": folder, "stderr": done.stderr, "commits": commits, **found}


def ids_in(folder):
    return [item["id"] for item in read_jsonl(folder / "items.jsonl")]


def test_version_1_is_the_filtered_split_and_its_commit_is_recorded(loaded):
    assert ids_in(loaded["folder"] / "v1") == ["s/3", "s/4"]
    manifest = json.loads(Path(loaded["folder"], "v1/run.json").read_text())
    assert manifest["revisions"] == {"allenai/reward-bench": loaded["commits"]["v1"]}


def test_version_2_is_the_test_split(loaded):
    assert ids_in(loaded["folder"] / "v2") == ["Math/7"]


def test_prior_sets_have_a_subset_for_each_split_that_is_kept(loaded):
    folder = loaded["folder"] / "prior"
    assert [name.split("/")[0] for name in ids_in(folder)] == ["shp", "mtbench_human"]
    summary = json.loads((folder / "summary.json").read_text())
    assert summary["skipped"] == {"longer than two exchanges": 1}
    assert [path.parent.name for path in sorted(folder.glob("*/*.json"))] == [
        "pref-sets",
        "pref-sets-scores",
    ]


def test_one_of_several_configs_must_be_named(loaded):
    assert loaded["no config"].endswith("--dataset-config: easy, hard")
    assert loaded["config"][0] == [2]


def test_a_revision_is_a_commit_or_a_branch(loaded):
    commits = loaded["commits"]
    assert loaded["latest"] == [[5], {"me/pairs": commits["new"]}]
    assert loaded["commit"] == [[0], {"me/pairs": commits["old"]}]
    assert loaded["branch"] == [[9], {"me/pairs": commits["draft"]}]


def test_an_endpoint_applies_to_its_own_load_only(loaded):
    assert (loaded["mirror"][0], loaded["latest"][0]) == ([99], [5])


def test_what_is_not_there_is_named(loaded):
    assert loaded["no split"] == "me/pairs has no split `dev`: train, test"
    assert "RevisionNotFound" in loaded["no revision"]
    assert loaded["no set"].startswith("me/nothing: cannot be loaded from the Hub")


def test_loading_prints_nothing_and_leaves_the_callers_progress_bars_on(loaded):
    assert loaded["stderr"] == ""
    assert not loaded["bars are off"]


def test_offline_the_cache_gives_the_revision_that_is_asked_for_or_a_refusal(loaded):
    offline = loaded["offline"]
    for case in ("latest", "commit", "branch", "file"):
        assert offline[case] == loaded[case]
    assert offline["file"][0] == [5]
    assert "`nope` is not in the cache" in offline["no revision"]
    assert "is not in the cache" in offline["no commit"]
