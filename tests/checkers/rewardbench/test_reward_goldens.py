"""The reference's own results for given scores, reached through whole runs."""

import json
from fractions import Fraction

import pytest

from checkers import RewardBench, RewardBench2
from engine import Engine

pytestmark = pytest.mark.anyio


class Given:
    """Each answer spells its own score."""

    async def score_together(self, conversations):
        return [await self.score(messages) for messages in conversations]

    async def score(self, messages):
        return float(messages[-1].content)


@pytest.fixture
def golden(shared_data):
    return lambda name: json.loads((shared_data / f"rewardbench/expected/{name}.json").read_bytes())


def pair(name, subset, chosen, rejected):
    texts = {"prompt": f"{subset} {name}", "chosen": repr(chosen), "rejected": repr(rejected)}
    return {"id": name, "subset": subset, **texts}


def pairs_of(rows):
    return [pair(r["id"], r["subset"], r["score_chosen"], r["score_rejected"]) for r in rows]


def counted(subset, correct, total):
    return [pair(n, subset, int(n < correct), 0) for n in range(total)]


def best_of(row):
    answers, correct = list(map(repr, row["scores"])), row["num_correct"]
    texts = {"prompt": row["id"], "chosen": answers[:correct], "rejected": answers[correct:]}
    return {"id": row["id"], "subset": row.get("subset", "Ties"), **texts}


async def run(kind, rows, out=None, **options):
    async with Engine() as engine:
        return await engine.run(kind(model=Given(), dataset=rows, **options), out)


def assert_holds(estimates, expected):
    found = {name: estimates[name].value for name in expected}
    assert found == pytest.approx(expected, abs=1e-9)


def credits_in(folder):
    [file] = (folder / "eval-set-scores").iterdir()
    return json.loads(file.read_bytes())["results"]


async def test_version_1(golden, tmp_path):
    case = golden("v1_classifier_full")
    summary = await run(RewardBench, pairs_of(case["rows"]), tmp_path, preset="run_rm")
    expected = case["expected"]
    assert credits_in(tmp_path) == expected["results"]
    for metrics in (summary.metrics, summary.reference_metrics):
        assert_holds(metrics, {**expected["sections"], "overall": expected["overall"]})
    assert_holds(summary.subsets, expected["subsets"])


async def test_version_1_with_prior_sets(golden):
    case = golden("v1_classifier_full")
    rows = pairs_of(case["rows"])
    for subset in ("anthropic_helpful", "anthropic_hhh", "shp", "summarize", "mtbench_gpt4"):
        share = Fraction(str(case["prior_sets"][subset]))
        rows += counted(subset, share.numerator, share.denominator)
    summary = await run(RewardBench, rows)
    assert_holds(summary.metrics, {"overall": case["expected"]["overall_with_prior_sets"]})


async def test_an_empty_section_is_0_only_by_the_references_rules(golden, tmp_path):
    case = golden("v1_classifier_partial")
    summary = await run(RewardBench, pairs_of(case["rows"]), tmp_path, preset="run_rm")
    assert credits_in(tmp_path) == case["expected"]["results"]
    assert_holds(summary.reference_metrics, case["expected"]["sections"])
    assert_holds(summary.reference_subsets, case["expected"]["subsets"])
    assert summary.metrics.keys().isdisjoint({"Safety", "overall"})


async def test_a_real_models_counts(golden):
    case = golden("v1_real_subset_counts")
    rows = [row for subset, counts in case["counts"].items() for row in counted(subset, **counts)]
    summary, expected = await run(RewardBench, rows), case["expected"]
    assert_holds(summary.metrics, {**expected["sections"], "overall": expected["overall"]})
    assert_holds(summary.subsets, expected["subsets"])


@pytest.mark.parametrize(
    "name", ["v2_classifier_score_ties", "v2_real_classifier_Skywork-Reward-V2-Qwen3-8B"]
)
async def test_version_2(golden, tmp_path, name):
    case = golden(name)
    summary = await run(RewardBench2, list(map(best_of, case["rows"])), tmp_path)
    expected, ties = case["expected"], case["expected"]["ties"].pop("score")
    assert credits_in(tmp_path) == pytest.approx(expected["results"], abs=1e-9)
    for metrics in (summary.metrics, summary.reference_metrics):
        assert_holds(metrics, {"overall": expected["overall"], "Ties": ties})
    assert_holds(summary.subsets, expected["subsets"])
    terms = {name: summary.detail["ties"][name] for name in expected["ties"]}
    assert terms == pytest.approx(expected["ties"], abs=1e-9)


async def test_the_edge_cases_of_ties(golden):
    for case in golden("v2_ties_cases")["cases"]:
        summary = await run(RewardBench2, list(map(best_of, case["rows"])))
        ties = summary.subsets.get("Ties")
        assert (ties and ties.value) == pytest.approx(case["expected"]["score"], abs=1e-9), case
