"""Which precision a reward model gets, and when its saved scores are outdated."""

import json
import sys
from pathlib import Path
from subprocess import check_output

import pytest

from adapters.hf import Head, Recipe
from adapters.hf.registry import recipe_digest
from adapters.local.settings import Settings
from checkers import RewardBench, RewardBench2
from engine import RewardFunction
from tests.adapters.hf import tiny
from tests.support.hub import Hub, Repository


@pytest.mark.parametrize(
    ("benchmark", "dtype", "is_quantized"),
    [
        (RewardBench(model="org/rm"), "float16", True),
        (RewardBench(model="org/rm", pref_sets=True), "float16", True),
        (RewardBench(model="org/rm", not_quantized=True), "float16", False),
        (RewardBench2(model="org/rm"), "float16", False),
        (RewardBench(model="org/rm", dataset="pairs.jsonl"), "auto", False),
        (RewardBench(model="org/rm", dataset="pairs.jsonl", quantized=True), "auto", True),
        (RewardBench2(model="org/rm", dataset="org/mine"), "auto", False),
    ],
)
def test_on_a_gpu_only_the_leaderboards_data_lowers_the_precision(
    transformers, benchmark, dtype, is_quantized
):
    from adapters.hf.weights import Weights

    weights = Weights(Settings(model="org/rm", **benchmark.needs().settings), ())
    weights._ordinals, recipe = [0], Recipe(quantized=True)
    assert (weights._dtype(recipe), weights._is_quantized(recipe, dtype)) == (dtype, is_quantized)


def test_a_reward_keeps_its_own_precision(classifier, monkeypatch):
    from adapters.hf.weights import Weights

    seen, original = [], Weights._dtype
    monkeypatch.setattr(Weights, "_dtype", lambda s, r: seen.append(s.settings) or original(s, r))
    with RewardFunction(RewardBench(model=classifier)) as reward:
        reward(["Why?"], ["Because."])
    assert [settings.leaderboard_precision for settings in seen] == [None]


def test_an_edited_recipe_scores_again(classifier):
    def scores(factor):
        pipeline = f"lambda batch: batch.model(**batch.inputs).logits * {factor}"
        Path("mine.py").write_text(
            f"from adapters.hf import Recipe\nr = Recipe(pipeline={pipeline})"
        )
        tiny.reward(classifier, out="run", recipe="mine.py:r")
        summary = json.loads(Path("run/summary.json").read_bytes())
        return summary["detail"]["rewards"]["chosen"]["mean"], summary["reused"]

    first, _ = scores(1)
    assert scores(1) == (first, 3)
    assert scores(2) == (pytest.approx(2 * first), 0)


def test_a_recipe_that_is_an_object_is_known_by_its_code_and_its_fields():
    def digests():
        recipes = [Recipe(), Recipe(truncates=False), Recipe(loader=Head("a"))]
        recipes += [Recipe(loader=Head("a", bias=True)), Recipe(pipeline=lambda batch: 1)]
        recipes += [Recipe(pipeline=lambda batch: 2)]
        return [recipe_digest(each, Settings(model="m", recipe=each)) for each in recipes]

    assert digests() == digests() and len(set(digests())) == 6


VERSIONS = """
from adapters.local.settings import Settings
from adapters.local.starting import start
from types import SimpleNamespace

share = SimpleNamespace(ids=(), lease=lambda count: None)
for revision in (None, "pinned"):
    print(start("", share, Settings(model="org/rm", revision=revision)).version)
"""


def test_a_hub_model_is_known_by_the_commit_that_its_revision_names(tmp_path):
    def versions(**variables):
        environment = hub.environment(tmp_path / "home", **variables)
        return check_output([sys.executable, "-c", VERSIONS], env=environment).split()

    with Hub() as hub:
        model = hub.models["org/rm"] = Repository()
        model.branches["pinned"] = model.commit({"config.json": "{}", "model.safetensors": "old"})
        main, pinned = versions()
        model.commit({"model.safetensors": "new"})
        moved = versions()
        assert moved[0] != main and moved[1] == pinned
        assert versions(HF_HUB_OFFLINE="1") == moved
