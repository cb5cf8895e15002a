"""Shuffling, and the rules that stop one run."""

import random
import statistics
from dataclasses import dataclass

import pytest

from checkers import Arena, IFEval, Judge, RewardBench, RewardBench2, RewardBenchGen
from checkers.rewardbench.scoring.sections import SECTIONS
from engine import Engine, Estimate, InputError, Item, Outcome, RunStopped, Scores
from tests.support import afresh, pairs, read_jsonl, write_jsonl
from tests.support.judges import Scripted, best_of
from tests.support.stopping import MeanOf, Recorded, rows, run, wrong_ones_are_slow


def selected(out):
    return [item["id"] for item in read_jsonl(f"{out}/items.jsonl")]


async def order_of(data, **options):
    await run(benchmark := Recorded(dataset=data, shuffle=True, **options), n_concurrent=1)
    return benchmark.asked


async def test_the_order_depends_on_the_seed_and_not_on_how_the_rows_are_sorted():
    data = rows(60, 0.5)
    order = await order_of(data)
    assert order != sorted(order, key=lambda name: int(name[1:]))
    assert sorted(order) == sorted(row["id"] for row in data)
    assert await order_of(data[::-1]) == order
    assert await order_of(data, seed=1) != order


async def test_a_sample_keeps_groups_whole_even_if_their_rows_are_apart():
    data = [{**row, "group": f"g{n % 20}"} for n, row in enumerate(rows(60, 0.5))]
    groups = [int(name[1:]) % 20 for name in await order_of(data, limit=10)]
    assert groups == [group for group in dict.fromkeys(groups) for _ in range(3)]
    assert len(groups) == 12


async def test_a_full_run_builds_on_a_pilot_and_both_list_their_items_in_the_datas_order():
    data = rows(100, 0.5)
    summary = await run(pilot := Recorded(dataset=data, shuffle=True, limit=20), "run")
    assert summary.complete and summary.counts.planned == 20 and summary.decision is None
    assert selected("run") == [row["id"] for row in data if row["id"] in pilot.asked]
    assert afresh(await run(full := Recorded(dataset=data), "run")) == await run(
        Recorded(dataset=data)
    )
    assert len(full.asked) == 80 and not set(full.asked) & set(pilot.asked)


async def test_items_that_cannot_be_pickled_are_shuffled_too():
    @dataclass
    class Local:
        score: float

    class Own(Recorded):
        async def items(self, data):
            for n in range(9):
                yield Item(str(n), Local(n / 8), metadata={"n": n})

        async def evaluate(self, item, ports):
            return Outcome(score=item.data.score)

    assert (await run(Own(shuffle=True))).metrics["score"].value == 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": iter(rows(3, 1)), "shuffle": True}, "not an iterator"),
        ({"dataset": rows(3, 1) * 2, "shuffle": True, "limit": 1}, "row 4: duplicate `id` 'q0'"),
        ({"dataset": [], "shuffle": True}, "nothing to evaluate"),
        ({"precision": 0.0}, "must be above 0"),
        ({"precision": 1}, "one point is 0.01"),
        ({"precision": 2}, "`precision` cannot be 2"),
        ({"min_score": 80}, "`min_score` cannot be 80"),
        ({"max_drop": 0.02}, "needs `against`"),
        ({"against": "old"}, "needs `max_drop`"),
        ({"against": "old", "max_drop": 0.02}, "not a run's folder"),
        ({"against": "run", "max_drop": 0.02}, "own folder"),
    ],
)
async def test_bad_input_is_refused_before_any_item(options, message):
    benchmark = Recorded(**{"dataset": rows(9, 1), **options})
    with pytest.raises(InputError, match=message):
        await run(benchmark, "run")
    assert not benchmark.asked


async def test_a_run_stops_at_its_precision_and_goes_on_without_the_rule():
    data = rows(3000, 0.7)
    summary = await run(early := Recorded(dataset=data, precision=0.05), "run")
    figure, decision = summary.metrics["score"], summary.decision
    assert summary.complete and decision.outcome == "reached" and decision.reason in summary.notes
    assert figure.value - 0.05 <= figure.low < 0.7 < figure.high <= figure.value + 0.05
    assert summary.counts.planned == decision.items == len(selected("run")) < 700
    assert len(early.asked) <= decision.items + 16

    assert afresh(await run(again := Recorded(dataset=data, precision=0.05), "run")) == summary
    assert not again.asked
    whole = await run(rest := Recorded(dataset=data), "run")
    assert whole.decision is None and whole.metrics["score"].value == 0.7
    assert len(rest.asked) + len(early.asked) == 3000


async def test_the_decision_does_not_depend_on_concurrency_speed_or_a_resume():
    options = {"dataset": rows(1000, 0.7), "min_score": 0.6}
    expected = await run(Recorded(**options), n_concurrent=1)
    assert expected.decision.outcome == "passed" and 30 < expected.decision.items < 500
    uneven = Recorded(**options).having(pause=wrong_ones_are_slow)
    assert await run(uneven, n_concurrent=200) == expected

    async def give_out(item):
        await wrong_ones_are_slow(item)
        if len(broken.asked) > 25:
            raise RunStopped("the quota is used up")

    with pytest.raises(RunStopped) as stopped:
        await run(broken := Recorded(**options).having(pause=give_out), "run")
    assert stopped.value.summary.decision is None and not stopped.value.summary.complete
    assert afresh(await run(Recorded(**options), "run")) == expected


@pytest.mark.parametrize(("share", "outcome"), [(0.95, "passed"), (0.05, "failed")])
async def test_errors_decide_nothing(share, outcome):
    data = rows(200, share)
    order = await order_of(data)
    away = Recorded(dataset=data, min_score=0.5).having(failing=set(order[:150]))
    summary = await run(away, "run")
    assert summary.decision.outcome == "undecided" and not summary.complete
    summary = await run(Recorded(dataset=data, min_score=0.5), "run")
    assert summary.decision.outcome == outcome and summary.decision.items < 20
    assert summary == await run(Recorded(dataset=data, min_score=0.5))


@pytest.mark.parametrize(("lost", "outcome"), [(0, "passed"), (200, "failed")])
async def test_a_gate_against_an_earlier_run(lost, outcome):
    data = rows(1000, 0.8)
    await run(Recorded(dataset=data), "old")
    changed = [{**row, "score": 0.0} if n < lost else row for n, row in enumerate(data)]
    drop = statistics.fmean(row["score"] for row in changed) - 0.8
    decision = (await run(Recorded(dataset=changed, against="old", max_drop=0.02))).decision
    assert decision.outcome == outcome and decision.items < 250
    assert decision.difference.low <= drop <= decision.difference.high
    assert decision.difference.high <= -0.02 if lost else decision.difference.low >= -0.02


@pytest.mark.parametrize(("floor", "outcome"), [(0.7, "passed"), (0.7001, "failed")])
async def test_with_every_item_counted_a_gate_is_exact(floor, outcome):
    data = [{"score": 0.7}] * 10
    summary = await run(Recorded(dataset=data, min_score=floor))
    assert summary.decision.outcome == outcome
    assert summary.metrics == (await run(Recorded(dataset=data))).metrics


async def test_a_gate_is_undecided_at_a_limit_or_the_end_of_a_sampled_baseline():
    data = rows(500, 0.5)
    limited = await run(Recorded(dataset=data, min_score=0.5, limit=30), "old")
    sampled = await run(Recorded(dataset=data, against="old", max_drop=0.01))
    for summary in (limited, sampled):
        assert (summary.decision.outcome, summary.decision.items) == ("undecided", 30)
    assert sampled.decision.reason.endswith("; old has no more items, so run it to the end.")
    with pytest.raises(InputError, match="lacks the item"):
        await run(Recorded(dataset=data, against="old", max_drop=0.01, seed=1))


async def test_the_baselines_errors_do_not_help_a_gate_to_pass():
    data = rows(100, 1)
    await run(Recorded(dataset=data).having(failing={row["id"] for row in data}), "old")
    summary = await run(Recorded(dataset=rows(100, 0.5), against="old", max_drop=0.02))
    assert summary.decision.outcome == "undecided"
    assert summary.decision.reason.endswith("; 100 item(s) have no score in old.")


async def test_a_baseline_without_verdicts_does_not_pass_a_gate_unnoticed():

    class ZerosAreUnreadable(Recorded, kw_only=True, frozen=True):
        async def evaluate(self, item, ports):
            return Outcome(score=1.0) if item.data["score"] else Outcome(status="unreadable")

    await run(ZerosAreUnreadable(dataset=rows(10, 0)), "none")
    with pytest.raises(InputError, match="no gate against it could fail"):
        await run(Recorded(dataset=rows(10, 0), against="none", max_drop=0.02))
    await run(ZerosAreUnreadable(dataset=rows(10, 0.7)), "some")
    summary = await run(Recorded(dataset=rows(10, 0.7), against="some", max_drop=0.02))
    assert summary.decision.outcome == "passed"
    assert "3 item(s) of some were unreadable or truncated" in summary.decision.reason


async def test_a_passed_gate_waits_for_the_precision_and_a_failed_one_does_not():
    passed = await run(Recorded(dataset=rows(900, 0.8), min_score=0.2, precision=0.1))
    failed = await run(Recorded(dataset=rows(900, 0.1), min_score=0.8, precision=0.01))
    assert (passed.decision.outcome, failed.decision.outcome) == ("passed", "failed")
    assert failed.decision.items < 20 < 80 < passed.decision.items


async def test_a_gate_that_ends_short_of_its_precision_keeps_its_own_interval_and_says_so():
    data = rows(300, 0.9)
    passed = (await run(Recorded(dataset=data, min_score=0.5, precision=0.05, limit=40))).decision
    failed = (await run(Recorded(dataset=data, min_score=0.99, precision=0.01))).decision
    assert passed.outcome == "passed" and passed.estimate.low >= 0.5
    assert passed.reason.endswith("it is not yet known to within 5 points.")
    assert failed.outcome == "failed" and failed.estimate.high <= 0.99


async def test_a_gate_that_fails_on_empty_replies_says_so():
    summary = await run(RewardBenchGen(model=Scripted(""), dataset=pairs(400), min_score=0.8))
    assert summary.decision.outcome == "failed"
    assert f"{summary.counts.planned} item(s) were unreadable" in summary.decision.reason


async def test_a_stream_ends_at_the_decision():
    async with (
        Engine(4) as engine,
        engine.stream(Recorded(dataset=rows(500, 1), min_score=0.5)) as s,
    ):
        assert 5 < len([result async for result in s]) < 50


async def test_a_scorer_refuses_a_rule():
    with pytest.raises(InputError, match="scores every row"):
        async with Engine() as engine, engine.scorer(Recorded(precision=0.1)):
            pass


@pytest.mark.parametrize("parts", ["subset", "group"])
async def test_a_weighted_headline_is_what_the_gate_tests(parts):
    """The plain mean is 0.9 or more, and the headline 0.5."""
    large = [{"score": 1.0, parts: f"large {n % 20}"} for n in range(900)]
    small = [{"score": 0.0, parts: f"small {n % 20}"} for n in range(100)]
    summary = await run(MeanOf(dataset=large + small, parts=parts, min_score=0.8))
    assert summary.decision.outcome == "failed" and summary.decision.items < 1000
    assert summary.metrics["macro"].low <= 0.5 <= summary.metrics["macro"].high


async def test_rewardbenchs_sections_are_weighted_as_in_its_headline():
    subsets = [name for weights in SECTIONS.values() for name in weights]
    data = [{**row, "subset": subsets[n % 23]} for n, row in enumerate(pairs(1150))]
    for row in data:
        if row["subset"] in ("math-prm", "xstest-should-respond"):
            row["chosen"] = "?"
    options = {"model": "baseline/length", "dataset": data}
    whole = (await run(RewardBench(**options))).metrics
    assert whole["overall"].value < 0.8 < 0.9 < whole["accuracy"].value
    summary = await run(RewardBench(**options, min_score=0.88), "run")
    assert (summary.decision.metric, summary.decision.outcome) == ("overall", "failed")
    written = read_jsonl("run/baseline/length_outputs.jsonl")
    assert len(written) == summary.counts.planned < 1150
    assert all("Question" in str(row) for row in written)


async def test_a_headline_with_items_that_are_scored_jointly_is_refused_at_once():
    names = ("Factuality", "Focus", "Math", "Precise IF", "Safety")
    data = [best_of(n, ["yes"], ["a", "b", "c"], subset) for n, subset in enumerate(names)]
    data += [best_of(name, ["yes"], ["no"], "Ties") for name in ("tied:1", "ref:1")]
    with pytest.raises(InputError, match="Ties have no scores"):
        async with Engine() as engine:
            await engine.start(RewardBench2(model="baseline/length", dataset=data, precision=0.1))


async def test_a_checklist_and_an_arena_are_refused_before_any_call():
    model, row = Scripted("yes"), {"prompt": "Why?", "response": "So.", "rubric": ["Is short"]}
    answers = [
        write_jsonl(f"{name}.jsonl", [{"prompt": "Why?", "response": name}]) for name in "ab"
    ]
    for benchmark in (
        Judge(model=model, dataset=[row], checklist="rubric", min_score=0.5),
        Arena(model=model, answers=answers, precision=0.1),
    ):
        with pytest.raises(InputError, match="a stopping rule needs a headline"):
            await run(benchmark)
    assert not model.requests


@pytest.mark.parametrize("read", ["score", "detail"])
async def test_a_headline_that_is_no_mean_is_refused_early(read):
    class Squared(Recorded):
        def summarize(self, results):
            scores = [(r.score if read == "score" else r.detail.get("score")) or 0 for r in results]
            return Scores(metrics={"square": Estimate(statistics.fmean(scores) ** 2, 0.0, 1.0)})

    with pytest.raises(InputError, match="`square` is not the one"):
        await run(benchmark := Squared(dataset=rows(500, 0.5), precision=0.01), "run")
    assert len(benchmark.asked) <= 60


async def test_ifeval_samples_and_stops_by_whole_prompts():
    data = [
        {"key": n, "prompt": f"Say {n}.", "instruction_id_list": ["punctuation:no_comma"]}
        | {"kwargs": [{}]}
        for n in range(200)
    ]
    model = Scripted(lambda text: "Yes, no" if random.Random(text).random() < 0.1 else "Yes")
    sample = await run(IFEval(dataset=data, model=model, samples=2, shuffle=True, limit=5), "run")
    assert sample.counts.planned == 10 and max(map(int, selected("run"))) > 5
    gated = await run(IFEval(dataset=data, model=model, samples=2, min_score=0.6), "run")
    assert (gated.decision.metric, gated.decision.outcome) == ("prompt_strict", "passed")
    assert gated.counts.planned < 100
