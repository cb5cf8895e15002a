"""Prices, budgets, dry runs, reuse and rescoring."""

import json
from pathlib import Path

import anyio
import pytest
from genai_prices import Usage as ListedUsage
from genai_prices import calc_price

from adapters.prices import look_up
from checkers import RewardBenchGen
from engine import Engine, InputError, RunStopped, Usage
from tests.support import (
    engine,
    in_process,
    pairs,
    read_jsonl,
    start_engine,
    wait_until,
    write_jsonl,
)
from tests.support.judging import first, judge, judge_command
from tests.support.provider import CUT, Provider, completion, failure

# A reply has 10 tokens, so at this price it costs $0.01, and a cap of 50 reserves $0.05.
PRICED = {"price": "0,1000", "max_tokens": 50}
PRICE_FLAGS = ["--price", "0,1000", "--max-tokens", 50]


async def test_a_given_price_beats_a_reported_cost_which_beats_the_list(provider, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)

    async def cost(model="openai/gpt-4.1", **options):
        async with Engine() as engine:
            return (
                await engine.run(RewardBenchGen(model=model, dataset=pairs(2), **options))
            ).usage.cost

    listed = calc_price(
        ListedUsage(input_tokens=200, output_tokens=20), "gpt-4.1", provider_id="openai"
    )
    assert await cost() == pytest.approx(float(listed.total_price))
    assert await cost("openai/unheard-of") is None
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "cost": 0.25}
    provider.respond = lambda body: completion("[[A]]", usage=usage)
    assert await cost() == 0.5
    assert await cost(price=(1, 2)) == pytest.approx(240e-6)


@pytest.mark.parametrize("prompt", [1000, 200_000, 200_001, 500_000])
def test_tiers_and_cached_tokens_are_priced_as_the_library_does(prompt):
    usage = ListedUsage(input_tokens=prompt, cache_read_tokens=400, output_tokens=70)
    listed = calc_price(usage, "claude-sonnet-4-5", provider_id="anthropic").total_price
    assert look_up("anthropic", "claude-sonnet-4-5").of(Usage(prompt, 70, 400)) == pytest.approx(
        float(listed)
    )


async def test_the_cap_is_never_passed_and_nearly_reached(provider):
    for cap, calls in [(0.505, 49), (0.505, 49), (0.805, 79)]:
        with pytest.raises(RunStopped, match="budget") as stopped:
            await judge(provider, pairs(100), out="run", max_cost=cap, **PRICED)
        assert len(provider.bodies) == stopped.value.summary.counts.scored == calls
        assert cap - 0.05 < stopped.value.summary.usage.cost <= cap
    assert (await judge(provider, pairs(100), out="run", max_cost=2, **PRICED)).complete


async def test_a_reply_that_was_cut_may_have_been_billed_and_a_refusal_was_not(provider):
    provider.respond = first(CUT, failure(500), failure(500))
    with pytest.raises(RunStopped):
        await judge(provider, pairs(100), out="run", max_cost=0.505, **PRICED)
    assert len(read_jsonl("run/calls.jsonl")) == 44


def test_reservations_lost_to_a_kill_stay_spent(provider):
    write_jsonl("pairs.jsonl", pairs(100))
    command = judge_command(provider, *PRICE_FLAGS, "--max-cost", 0.505, "--n-concurrent", 4)
    provider.respond = lambda body: anyio.sleep(120) if len(provider.bodies) > 4 else "[[A]]"
    process = start_engine(*command)
    wait_until(lambda: len(provider.bodies) == 5)
    process.kill()
    process.communicate()
    provider.respond = lambda body: "[[A]]"
    assert in_process(*command).returncode == 3
    assert len(provider.bodies) == 4 + 1 + 40


async def test_a_budget_needs_a_price(provider):
    with pytest.raises(InputError, match="--price"):
        await judge(provider, pairs(1), max_cost=1)
    with pytest.raises(InputError, match="IN,OUT"):
        await judge(provider, pairs(1), price="3")
    assert not provider.bodies


def test_a_dry_run_sends_nothing_writes_nothing_and_counts_what_is_left(provider):
    write_jsonl("pairs.jsonl", pairs(10))
    command = judge_command(provider, "--price", "1,1000", "--max-tokens", 50, "--votes", 3)
    forecast = json.loads(in_process(*command, "--dry-run", "--json").stdout)
    assert (forecast["requests"], forecast["max_output_tokens"]) == (30, 1500)
    assert not provider.bodies
    assert not Path("run").exists()
    spent = json.loads(in_process(*command, "--limit", 4, "--json").stdout)["usage"]["cost"]
    assert forecast["cost_low"] < spent / 4 * 10 < forecast["cost_high"]
    assert json.loads(in_process(*command, "--dry-run", "--json").stdout)["requests"] == 18
    keyless = in_process(
        "run", "rewardbench-gen", "--model", "openai/new", "--dataset", "pairs.jsonl", "--dry-run"
    )
    assert "unknown" in keyless.stdout


async def test_reuse_takes_only_identical_calls(provider):
    await judge(provider, pairs(3), "openai/a", "old", **PRICED)
    models = ["openai/c", "openai/b", "openai/a"]
    summary = await judge(provider, pairs(4), models, "new", reuse="old", **PRICED)
    assert len(provider.bodies) == 3 + 9
    assert summary.usage.cost == pytest.approx(0.09)
    await judge(provider, pairs(3), "openai/a", "warmer", reuse="old", temperature=1, **PRICED)
    assert len(provider.bodies) == 3 + 9 + 3
    with Provider() as elsewhere:
        await judge(elsewhere, pairs(3), "openai/a", "moved", reuse="old", **PRICED)
    assert len(elsewhere.bodies) == 3


def test_rescore_reads_the_saved_replies_again_from_any_folder(provider, tmp_path):
    write_jsonl("pairs.jsonl", pairs(4))
    assert engine(*judge_command(provider)).returncode == 0
    assert "0 result(s) changed" in engine("rescore", "run").stderr
    calls = Path("run/calls.jsonl")
    calls.write_text(calls.read_text().replace("[[", "((", 1))
    rescored = engine("rescore", tmp_path / "run", "--json", cwd="/")
    assert rescored.returncode == 0
    assert json.loads(rescored.stdout)["counts"]["unreadable"] == 1
    calls.write_text("")
    lacking = engine("rescore", "run", "--json")
    assert (lacking.returncode, json.loads(lacking.stdout)["counts"]["scored"]) == (3, 3)
    assert len(provider.bodies) == 4


def test_text_that_looks_like_a_path_or_holds_a_url_is_recorded_as_it_is(provider):
    Path("truth").mkdir()
    write_jsonl("rows.jsonl", [{"truth": "a"}])
    rubric = ["--template", "See https://example.invalid/?q={{ truth }}", "--choices", "a", "b"]
    where = ["--base-url", provider.url, "--dataset", "rows.jsonl", "--out", "run"]
    assert (
        in_process("run", "judge", "--model", "m", *where, *rubric, "--label", "truth").returncode
        == 0
    )
    assert in_process("rescore", "run").returncode == 0


def test_rescore_leaves_the_result_of_a_changed_row_standing(provider):
    provider.respond = lambda body: "a"
    write_jsonl("rows.jsonl", [{"q": "?", "truth": "a"}])
    rubric = ["--template", "{{ q }}", "--choices", "a", "b", "--label", "truth"]
    in_process(
        "run",
        "judge",
        "--model",
        "m",
        "--base-url",
        provider.url,
        "--dataset",
        "rows.jsonl",
        *rubric,
        "-o",
        "run",
    )
    write_jsonl("rows.jsonl", [{"q": "?", "truth": "b"}])
    rescored = in_process("rescore", "run", "--json")
    assert (rescored.returncode, json.loads(rescored.stdout)["counts"]["scored"]) == (3, 1)


@pytest.mark.virtual_time
async def test_a_slow_reader_gets_every_paid_result_before_the_stop(provider):
    benchmark = RewardBenchGen(
        model="m", base_url=provider.url, dataset=pairs(99), max_cost=0.205, **PRICED
    )
    read = 0
    with pytest.raises(RunStopped, match="budget"):
        async with Engine() as shared, shared.stream(benchmark) as results:
            async for _ in results:
                read += 1
                await anyio.sleep(0.05)
    assert read == len(provider.bodies) == 19


def test_one_benchmark_obeys_the_budget_in_engine_toml(provider):
    write_jsonl("pairs.jsonl", pairs(10))
    Path("engine.toml").write_text("max_cost = 0.075")
    assert in_process(*judge_command(provider, *PRICE_FLAGS)).returncode == 3
    assert len(provider.bodies) == 6
    assert in_process(*judge_command(provider, *PRICE_FLAGS, "--max-cost", 1)).returncode == 0


def test_rescore_says_what_to_do_when_the_template_has_moved(provider):
    write_jsonl("rows.jsonl", [{"text": "a"}])
    Path("old.j2").write_text("Is {{ text }} a letter?")
    run = ["run", "judge", "--model", "judge", "--base-url", provider.url, "--out", "run"]
    run += ["--dataset", "rows.jsonl", "--choices", "yes", "no", "--template"]
    assert in_process(*run, "old.j2").returncode == 0

    Path("old.j2").rename("new.j2")
    refused = in_process("rescore", "run")
    assert (refused.returncode, "with its new path and --out run" in refused.stderr) == (2, True)
    assert in_process(*run, "new.j2").returncode == 0
    assert (in_process("rescore", "run").returncode, len(provider.times)) == (0, 1)
