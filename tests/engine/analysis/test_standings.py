"""One conclusion, for the terminal, `compare` and the report."""

import json
import shutil
from pathlib import Path

import pytest

from checkers import Check
from engine import RunStopped, compare
from engine.analysis.grid import Grid
from engine.analysis.items import named_by_user
from engine.analysis.overview import overview_of
from engine.cli.main import main
from engine.cli.tables import print_ranking
from tests.support import ROOT, in_process, pairs
from tests.support.judging import judge
from tests.support.stopping import Recorded, race, rows, run


def groups(*folders):
    with Grid(list(map(Path, folders))) as grid:
        grid.read()
        return overview_of(grid).groups


def concluded(*folders):
    (group,) = groups(*folders)
    return group.conclusion


def places(conclusion):
    return [(each.run, each.place) for each in conclusion.standings]


async def test_a_race_is_the_headline_and_its_dropped_runs_have_no_place():
    shares = {"best": 0.9, "near": 0.75, "poor": 0.3}
    await race({name: Recorded(dataset=rows(1500, s, len(name))) for name, s in shares.items()})
    folders = [f"race/{name}" for name in shares]
    (group,) = groups(*folders)
    assert group.conclusion.answers[0].startswith("best won the race after")
    assert places(group.conclusion) == [(0, 1), (1, None), (2, None)]
    assert group.money is None
    for standing, found in zip(group.conclusion.standings[1:], compare(*folders), strict=True):
        assert standing.remark.startswith("Dropped after") and standing.remark in found.decided
        assert found.finding == "worse"


async def test_a_gate_is_the_headline_and_compare_gives_its_interval():
    await run(Recorded(dataset=rows(2000, 0.8)), "old")
    gated = await run(Recorded(dataset=rows(2000, 0.86, 1), against="old", max_drop=0.1), "new")
    assert gated.decision.outcome == "passed"
    assert concluded("old", "new").answers == [gated.decision.reason]
    (found,) = compare("old", "new", max_drop=0.1)
    assert (found.finding, found.gate) == ("gate passed", "passed")
    assert found.difference == gated.decision.difference


@pytest.mark.parametrize("options", [{"limit": 6}, {"limit": 20, "shuffle": True}, {}])
async def test_a_small_run_changes_no_others_figure(options, capsys):
    shares = {"a": 0.9, "b": 0.7, "c": 0.5}
    benchmarks = {name: Recorded(dataset=rows(200, share)) for name, share in shares.items()}
    benchmarks["small"] = Recorded(dataset=rows(200 if options else 6, 1.0), **options)
    ended = [(name, Path(name), await run(each, name)) for name, each in benchmarks.items()]
    alone, together = concluded(*"abc"), concluded(*"abc", "small")
    assert together.standings[:3] == alone.standings
    assert together.answers == alone.answers == ["a leads with 90.0, and its lead is real."]
    assert together.standings[3].place is None
    assert together.standings[3].remark.startswith("Set apart")
    assert compare(*"abc", "small")[:2] == compare(*"abc")
    print_ranking(ended)
    assert together.answers[0] in capsys.readouterr().out


@pytest.mark.parametrize("shuffle", [False, True])
async def test_runs_that_a_budget_stopped_are_ranked_only_on_a_random_sample(provider, shuffle):
    data = [{**row, "subset": f"s{row['id'] // 40}"} for row in pairs(200)]
    for name, cap in (("a", 0.505), ("b", 0.605)):
        budget = {"price": (0, 1000), "max_tokens": 10, "max_cost": cap, "n_concurrent": 1}
        with pytest.raises(RunStopped):
            await judge(provider, data, f"openai/{name}", name, shuffle=shuffle, **budget)
    conclusion = concluded("a", "b")
    assert places(conclusion) == ([(0, 1), (1, 1)] if shuffle else [(0, None), (1, None)])
    assert conclusion.shared == (50 if shuffle else 0)
    assert "(out of budget)" in conclusion.answers[-1]
    assert "raise --max-cost" in conclusion.standings[0].ending.reason


def test_a_baseline_is_no_best_buy_and_enters_no_average():
    guide = ROOT / "engine/cli/guide_files/pairs.jsonl"
    for name in ("simulated/large", "simulated/small", "baseline/length"):
        benchmark = "rewardbench" if name.startswith("baseline") else "rewardbench-gen"
        words = ("--model", name, "--dataset", guide, "--limit", 60, "--out", name)
        assert in_process("run", benchmark, *words).returncode == 0
    (judges,) = groups("simulated/large", "simulated/small")
    (group,) = groups("simulated/large", "simulated/small", "baseline/length")
    assert (group.money, group.weakness.answer) == (judges.money, judges.weakness.answer)
    assert group.conclusion.standings[2].remark.startswith("A baseline, for reference.")


async def test_equal_runs_tie():
    for name in "ab":
        await run(Recorded(dataset=rows(20, 0.5)), name)
    assert concluded(*"ab").answers == ["a and b tie at 50.0."]


async def test_rows_without_ids_are_matched_wherever_they_have_moved(provider, capsys):
    data = [{name: row[name] for name in ("prompt", "chosen", "rejected")} for row in pairs(31)]
    await judge(provider, data[:30], out="old")
    await judge(provider, data[::-1], out="new")
    assert main(["compare", "old", "new", "--json"]) == 0
    (found,) = json.loads(capsys.readouterr().out)
    assert (found["items"], found["difference"]["value"]) == (30, 0)
    assert "30 and 31 items, of which 30 are the same" in found["notes"][0]


async def test_a_row_that_changed_under_its_id_is_not_compared_and_helps_no_gate(provider):
    await judge(provider, pairs(100), out="old")
    edited = [row | {"prompt": "Easier?"} if row["id"] < 20 else row for row in pairs(100)]
    await judge(provider, edited, out="new")
    (found,) = compare("old", "new", max_drop=0.1)
    assert (found.items, found.unproven, found.gate) == (80, 20, "inconclusive")


class Counted(Recorded, frozen=True):
    @classmethod
    def score_of(cls, result):
        return result.score and 50 * result.score


async def test_scores_over_1_are_ranked_on_the_items_that_the_runs_share(monkeypatch):
    monkeypatch.setitem(named_by_user, "Counted", Counted)
    for name, share in (("a", 1.0), ("b", 0.5)):
        await run(Counted(dataset=rows(100, share)).having(failing={"q0"}), name)
    first, second = concluded(*"ab").standings
    assert (first.figure.value, first.items, second.place) == (50, 99, 2)
    (found,) = compare(*"ab")
    assert found.difference.low < second.figure.value - 50 < found.difference.high < -15


async def test_a_gate_does_not_speak_for_a_run_that_took_its_baselines_place():
    await run(Recorded(dataset=rows(1000, 0.5)), "old")
    await run(Recorded(dataset=rows(1000, 0.6, 1), against="old", max_drop=0.1), "new")
    shutil.rmtree("old")
    await run(Recorded(dataset=rows(1000, 1.0)), "old")
    (found,) = compare("old", "new", max_drop=0.1)
    assert (found.finding, found.gate) == ("worse", "regression")


def penalty(response, points):
    return points[response]


async def test_a_failure_does_not_help_a_gate_on_scores_below_zero():
    for name, hard in [("old", "fair"), ("new", "poor"), ("failed", "unknown")]:
        points = {"fair": -1, "poor": -9}
        answers = [hard] * 20 + ["fair"] * 580
        data = [
            {"id": n, "prompt": f"{n}?", "response": answer, "points": points}
            for n, answer in enumerate(answers)
        ]
        data[-1]["response"] = "poor"
        await run(Check(function=penalty, dataset=data), name)
    assert {each.gate for each in compare("old", "new", "failed", max_drop=0.2)} == {"inconclusive"}
