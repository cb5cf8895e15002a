"""Races, and the stopping rules on the command line."""

import json
import random
import re
import resource
import signal
from pathlib import Path

import pytest

from checkers import RewardBench, RewardBenchGen
from engine import Engine, InputError, RunStopped
from tests.support import (
    afresh,
    engine,
    in_process,
    pairs,
    read_jsonl,
    start_engine,
    wait_until,
    write_jsonl,
)
from tests.support.batches import BatchProvider
from tests.support.judging import judge_command
from tests.support.provider import longer_wins, user_text
from tests.support.stopping import Recorded, race, rows, run, wrong_ones_are_slow

SHARES = {"best": 0.9, "close": 0.75, "weak": 0.5, "poor": 0.1}


def cells(**attributes):
    return {
        name: Recorded(dataset=rows(600, share, seed=name)).having(**attributes)
        for name, share in SHARES.items()
    }


def decisions(summaries):
    return {name: summary.decision for name, summary in summaries.items()}


async def test_cells_are_dropped_in_turn_and_the_best_wins():
    summaries = await race(entered := cells())
    found = decisions(summaries)
    assert [each.outcome for each in found.values()] == ["won", "dropped", "dropped", "dropped"]
    assert found["poor"].items < found["weak"].items < found["close"].items == found["best"].items
    assert found["close"].by == "best" and found["close"].difference.high <= 0
    for name, summary in summaries.items():
        assert summary.complete and summary.counts.planned == found[name].items < 400
        window = max(24, found[name].items // 8)  # how far one of two cells may run ahead
        assert len(entered[name].asked) <= found[name].items + window
        assert summary.metrics["score"].low <= SHARES[name] <= summary.metrics["score"].high

    assert afresh(await race(again := cells(), n_concurrent=100)) == summaries
    assert not any(cell.asked for cell in again.values())
    assert await race(cells(pause=wrong_ones_are_slow), "uneven", n_concurrent=100) == summaries
    assert (await run(cells()["poor"], "race/poor")).counts.scored == 600


async def test_equal_cells_tie_and_a_limit_leaves_them_undecided():
    def equal(**options):
        return {n: Recorded(dataset=rows(60, 0.5, seed=n), seed=ord(n), **options) for n in "ab"}

    assert {(d.outcome, d.items) for d in decisions(await race(equal())).values()} == {("tied", 60)}
    limited = decisions(await race(equal(limit=20)))
    assert {(d.outcome, d.items) for d in limited.values()} == {("undecided", 20)}
    assert len({tuple(i["id"] for i in read_jsonl(f"race/{n}/items.jsonl")) for n in "ab"}) == 1


async def test_a_cell_whose_items_fail_is_not_dropped_for_that():
    entered = cells()
    entered["best"].failing.update(f"q{n}" for n in range(600))
    found = decisions(summaries := await race(entered))
    assert [d.outcome for d in found.values()] == ["undecided", "undecided", "dropped", "dropped"]
    assert not summaries["best"].complete
    assert afresh(await race(cells())) == await race(cells(), "clean")


async def test_a_cell_that_stops_holds_up_no_other_and_nobody_wins_without_it():
    async def refuse(item):
        raise RunStopped("the key is wrong")

    entered = cells()
    entered["best"].having(pause=refuse)
    with pytest.raises(RunStopped, match="the key is wrong"):
        await race(entered)
    saved = {name: json.loads(Path(f"race/{name}/summary.json").read_text()) for name in SHARES}
    outcomes = [(summary["decision"] or {}).get("outcome") for summary in saved.values()]
    assert outcomes == [None, "unfinished", "dropped", "dropped"]
    assert afresh(await race(cells())) == await race(cells(), "clean")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({}, "2 to 256 runs"),
        ({"b": Recorded(dataset=rows(11, 1))}, "those of b differ from those of a"),
        ({"b": Recorded(dataset=rows(10, 1), precision=0.1)}, "a rule of its own"),
        ({"../b": Recorded(dataset=rows(10, 1))}, "fit for its folder"),
    ],
)
async def test_a_bad_race_is_refused_before_any_item(other, message):
    first = Recorded(dataset=rows(10, 1))
    with pytest.raises(InputError, match=message):
        await race({"a": first, **other})
    assert not first.asked


def as_good_as_its_name(body):
    """The model `p80` is right on about 80% of the pairs."""
    right, question = longer_wins(body), re.search(r"Question \d+", user_text(body))[0]
    is_right = random.Random(question + body["model"]).random() < int(body["model"][1:]) / 100
    return right if is_right else right.translate(str.maketrans("AB", "BA"))


@pytest.fixture
def judges(provider):
    provider.respond = as_good_as_its_name
    write_jsonl("pairs.jsonl", pairs(400))
    return provider


def write_race(provider, skills, more=""):
    Path("engine.toml").write_text(f"""
        [[run]]
        benchmark = "rewardbench-gen"
        dataset = "pairs.jsonl"
        base_url = "{provider.url}"
        out = "runs"
        race = true
        {more}
        [run.matrix]
        model = {json.dumps([f"openai/p{skill}" for skill in skills])}
    """)


def found_in(finished):
    return [end["summary"]["decision"] for end in json.loads(finished.stdout)]


def test_a_budget_leaves_a_fair_comparison_and_the_race_then_goes_on(judges):
    write_race(judges, [95, 88, 86, 10], 'price = "10,10"\nmax_tokens = 20')
    capped = in_process("run", "--max-cost", 0.15, "--json")
    assert capped.returncode == 3 and "budget" in capped.stderr
    *going, poor = found_in(capped)
    assert poor["outcome"] == "dropped" and {d["outcome"] for d in going} == {"unfinished"}
    lists = [read_jsonl(Path(end["out"], "items.jsonl")) for end in json.loads(capped.stdout)]
    assert lists[0] == lists[1] == lists[2] and len(lists[0]) == going[0]["items"] >= poor["items"]

    finished = in_process("run")
    assert finished.returncode == 0, finished.stderr
    lines = finished.stdout.splitlines()
    assert re.match(r"1 +rewardbench-gen openai/p95 +won ", lines[1])
    assert re.match(r"- +\S+ openai/p10 +dropped by \S+ openai/p\d\d +\S+ +\d\d/400 ", lines[4])
    assert re.search(r"of 1,600 items and saved \d\d%. It cost \$0.\d+, where all", lines[-1])
    assert len(judges.bodies) == len({json.dumps(body) for body in judges.bodies})


def test_the_table_says_when_a_cell_lost_for_want_of_verdicts(judges):
    judges.respond = lambda body: longer_wins(body) if body["model"] == "p100" else "Hard to say."
    write_race(judges, [100, 0])
    assert re.search(
        r"p0 +dropped by .*p100, (\d+) unreadable +\S+ +\1/400", in_process("run").stdout
    )


def test_more_cells_than_can_be_open_take_turns_and_decide_the_same(judges):
    def with_few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))

    write_race(judges, [95, 70, 50, 30, 10])
    at_once = engine("run", "--json", "--out", "a")
    in_turns = engine("run", "--json", "--out", "b", preexec_fn=with_few_files)
    assert in_turns.returncode == 0, in_turns.stderr
    assert found_in(in_turns) == found_in(at_once)
    (last,) = Path("b").glob("*/*p10*/results.jsonl")
    assert len(read_jsonl(last)) == 32


def test_a_gate_sets_the_exit_status_and_survives_a_kill(judges):
    assert in_process(*judge_command(judges, model="openai/p90", out="old")).returncode == 0
    gate = ["--against", "old", "--max-drop", 0.05, "--json"]
    passed = in_process(*judge_command(judges, *gate, model="openai/p100", out="good"))
    assert passed.returncode == 0 and json.loads(passed.stdout)["decision"]["outcome"] == "passed"
    failed = in_process(*judge_command(judges, *gate, model="openai/p60", out="bad"))
    assert failed.returncode == 1 and "The gate failed after" in failed.stderr
    as_table = in_process(*judge_command(judges, *gate[:-1], model="openai/p60", out="bad"))
    assert as_table.returncode == 1
    assert (as_table.stdout + as_table.stderr).count("The gate failed after") == 1

    command = judge_command(judges, *gate, "--n-concurrent", 2, model="openai/p60", out="killed")
    judges.delay, before = 0.05, len(judges.bodies)
    process = start_engine(*command)
    wait_until(lambda: len(judges.bodies) > before + 6)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    judges.delay = 0
    assert afresh(json.loads(in_process(*command).stdout)) == afresh(json.loads(failed.stdout))

    rescored = in_process("rescore", "bad", "--json")
    assert rescored.returncode == 0
    assert afresh(json.loads(rescored.stdout)) == json.loads(failed.stdout)


def test_a_dry_run_counts_the_sample_that_is_left(judges):
    judges.respond = longer_wins
    assert in_process(*judge_command(judges, "--shuffle", "--limit", 10)).returncode == 0
    forecast = in_process(*judge_command(judges, "--shuffle", "--limit", 30, "--dry-run", "--json"))
    assert json.loads(forecast.stdout)["items"] == 20


async def test_batches_go_in_rounds_and_decide_the_same():
    with BatchProvider() as provider:

        def judge(share, **options):
            """It prefers the longer answer, which is the right one in that share of the pairs."""
            data = [
                pair if row["score"] else {**pair, "chosen": "?"}
                for pair, row in zip(pairs(1000), rows(1000, share), strict=True)
            ]
            return RewardBenchGen(model="openai/m", base_url=provider.url, dataset=data, **options)

        batched = await run(judge(0.8, precision=0.07, batch=True), "run")
        assert 256 < batched.decision.items < 512 and provider.sizes == [128, 128, 256]
        assert batched.decision == (await run(judge(0.8, precision=0.07))).decision
        raced = await race({str(share): judge(share, batch=True) for share in (0.9, 0.4)})
        assert provider.sizes[3:] == [128, 128]
        assert [each.outcome for each in decisions(raced).values()] == ["won", "dropped"]


async def test_cells_that_may_hold_gpus_take_turns():
    right = pairs(200)
    wrong = [{**pair, "chosen": "?"} for pair in right]
    entered = {
        name: RewardBench(model="baseline/length", dataset=data)
        for name, data in (("right", right), ("wrong", wrong))
    }
    async with Engine(gpu_ids=[0]) as with_one_gpu:
        found = decisions(await with_one_gpu.race(entered, "race"))
    assert found["wrong"].by == "right" and found["wrong"].items < 32
    assert len(read_jsonl("race/wrong/results.jsonl")) == 32


def test_ctrl_c_stops_every_cell_at_the_same_item(judges):
    write_race(judges, [80, 81, 82])
    judges.delay = 0.2
    process = start_engine("run", "--json")
    wait_until(lambda: len(judges.bodies) > 100)
    process.send_signal(signal.SIGTERM)  # a background job ignores SIGINT
    ended = json.loads(process.communicate()[0])
    assert process.returncode == 143
    ((outcome, items),) = {
        (end["summary"]["decision"]["outcome"], end["summary"]["counts"]["scored"]) for end in ended
    }
    assert outcome == "unfinished" and items > 0
