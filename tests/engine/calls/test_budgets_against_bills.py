"""The cap on spending, against what the server itself bills."""

import json
import random

import anyio
import pytest
from genai_prices import Usage as ListedUsage
from genai_prices import calc_price
from genai_prices.data import providers

from adapters.prices import look_up
from checkers import RewardBenchGen
from engine import Engine, InputError, Provider, RunStopped
from tests.support import in_process, pairs, write_jsonl
from tests.support.judging import first, judge, judge_command
from tests.support.provider import CUT, completion, message
from tests.support.streams import event, streamed

PROMPT = {"prompt_tokens": 100}
THOUGHT = {"completion_tokens_details": {"reasoning_tokens": 1000}}


@pytest.mark.parametrize(
    "usage",
    [
        {**PROMPT, "completion_tokens": 1020, "total_tokens": 1120, **THOUGHT},
        {**PROMPT, "completion_tokens": 20, "total_tokens": 1120},
        {**PROMPT, "completion_tokens": 20, "total_tokens": 1120, **THOUGHT},
        {**PROMPT, "completion_tokens": 20, "total_tokens": 120, **THOUGHT},
        {**PROMPT, "completion_tokens": 20, "reasoning_tokens": 1000},
        {"input_tokens": 100.0, "output_tokens": 1020.0, "reasoning_tokens": 1000},
    ],
)
async def test_thinking_is_billed_once_wherever_the_usage_puts_it(provider, usage):
    provider.respond = lambda body: completion("[[A]]", usage=usage)
    found = (await judge(provider, pairs(1), price="1,10")).usage
    assert (found.input_tokens, found.output_tokens, found.reasoning_tokens) == (100, 1020, 1000)
    assert found.cost == pytest.approx(0.0103)


ANTHROPICS = {"cache_read_input_tokens": 2000, "cache_creation_input_tokens": 7000}
OPENAIS = {"prompt_tokens_details": {"cached_tokens": 2000, "cache_write_tokens": 7000}}


@pytest.mark.parametrize(
    ("model", "usage"),
    [
        ("openai/gpt-6.1-terra", {"prompt_tokens": 10_000, "completion_tokens": 50, **OPENAIS}),
        ("openai/gpt-6.1-terra", {"prompt_tokens": 1000, "completion_tokens": 50, **ANTHROPICS}),
        ("anthropic/claude-sonnet-5-5", {"input_tokens": 1000, "output_tokens": 50, **ANTHROPICS}),
    ],
)
async def test_cache_writes_are_priced(provider, monkeypatch, model, usage):
    vendor, name = model.split("/")
    monkeypatch.setenv(f"{vendor.upper()}_BASE_URL", provider.url)
    reply = completion("[[A]]") if vendor == "openai" else message("[[A]]")
    provider.respond = lambda body: {**reply, "usage": usage}
    counts = {"cache_read_tokens": 2000, "cache_write_tokens": 7000, "output_tokens": 50}
    listed = calc_price(ListedUsage(input_tokens=10_000, **counts), name, provider_id=vendor)
    expected = {None: listed.total_price, "4,0": 0.047, "4,0,1,8": 0.062}
    async with Engine() as shared:
        for price, dollars in expected.items():
            summary = await shared.run(RewardBenchGen(model=model, dataset=pairs(1), price=price))
            assert summary.usage.cost == pytest.approx(float(dollars))


async def test_a_reply_from_another_model_has_that_models_price(provider, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
    provider.respond = lambda body: completion("[[A]]", model="gpt-6-sol")
    async with Engine() as shared:
        summary = await shared.run(RewardBenchGen(model="gpt-6-luna", dataset=pairs(1)))
    listed = calc_price(ListedUsage(input_tokens=100, output_tokens=10), "gpt-6-sol")
    assert summary.usage.cost == pytest.approx(float(listed.total_price))


@pytest.mark.parametrize("max_tokens", [None, 50])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.virtual_time
async def test_the_cap_holds_when_thinking_ignores_the_cap_on_replies(provider, max_tokens, seed):
    draw, bill = random.Random(seed), []

    async def respond(body):
        thought = draw.randint(1000, 12_000)
        bill.append((100 + 10 * (20 + thought)) / 1e6)
        await anyio.sleep(thought / 1e6)
        usage = {**PROMPT, "completion_tokens": 20, "total_tokens": 120 + thought}
        return completion("[[A]]", usage=usage)

    provider.respond = respond
    options = {"out": "run", "n_concurrent": 64, "price": "1,10", "max_tokens": max_tokens}
    for cap in (1, 1, 1, 3):
        with pytest.raises(RunStopped, match="budget") as stopped:
            await judge(provider, pairs(200), max_cost=cap, **options)
        assert cap - 0.25 < sum(bill) <= cap
        assert stopped.value.summary.usage.cost == pytest.approx(sum(bill))


async def test_the_stop_says_how_what_is_spent_differs_from_the_cost(provider):
    provider.respond = first(CUT)
    for _ in range(2):
        with pytest.raises(RunStopped, match=r"\$0.1900 is spent \(\$0.1400 is the cost.*\$0.0500"):
            await judge(
                provider, pairs(99), "m", "run", max_cost=0.205, price="0,1000", max_tokens=50
            )


async def test_a_providers_price_gives_way_only_to_the_runs(provider):
    async def cost(own, **options):
        async with Engine(providers={"lab": Provider(base_url=provider.url, price=own)}) as shared:
            benchmark = RewardBenchGen(model="lab/m", dataset=pairs(1), max_cost=1, **options)
            return (await shared.run(benchmark)).usage.cost

    assert await cost((1, 10)) == await cost("1,10") == pytest.approx(200e-6)
    assert await cost((1, 10), price="2,20") == pytest.approx(400e-6)
    with pytest.raises(InputError, match="IN,OUT"):
        await cost("cheap")


def test_the_likely_cost_goes_by_the_replies_so_far(provider):
    write_jsonl("pairs.jsonl", pairs(10))
    command = judge_command(provider, "--price", "0,1000")
    table = in_process(*command, "--dry-run").stdout
    assert all(words in table for words in ("likely cost", "$2.00", "assumes 200 tokens"))
    in_process(*command, "--limit", 2)
    forecast = json.loads(in_process(*command, "--dry-run", "--json").stdout)
    assert forecast["cost_low"] < forecast["cost_likely"] == pytest.approx(0.08)
    assert forecast["cost_high"] == pytest.approx(8 * 8.192)


async def test_a_budget_needs_the_price_of_a_tier_that_is_not_listed(provider, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
    options = {"dataset": pairs(1), "max_cost": 1, "extra_body": {"service_tier": "gold"}}
    with pytest.raises(InputError, match=r"`gold`.*--price"):
        await Engine().run(RewardBenchGen(model="gpt-6-sol", **options))
    assert (await Engine().run(RewardBenchGen(model="gpt-6-sol", price="4,20", **options))).complete


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(("tier", "factor"), [("default", 1), ("priority", 2), ("flex", 0.5)])
async def test_the_price_is_that_of_the_tier_that_answered(
    provider, monkeypatch, tier, factor, is_streamed
):
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
    whole = completion("[[A]]", service_tier=tier)
    last = {**whole, "choices": [{"delta": {"content": "[[A]]"}, "finish_reason": "stop"}]}
    provider.respond = lambda body: streamed([event(last)]) if is_streamed else whole
    summary = await Engine().run(RewardBenchGen(model="gpt-6-sol", dataset=pairs(1)))
    listed = calc_price(ListedUsage(input_tokens=100, output_tokens=10), "gpt-6-sol")
    assert summary.usage.cost == pytest.approx(float(listed.total_price) * factor)


async def test_anthropics_speed_and_its_longer_cache_are_priced(provider, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.url)
    name = next(
        model.id
        for each in providers
        for model in each.models
        if each.id == "anthropic" and "'speed'" in str(model.price_variants)
        if look_up("anthropic", model.id).tiers["fast"].rates
        != look_up("anthropic", model.id).rates
    )
    writes = {
        "cache_creation_input_tokens": 700,
        "cache_creation": {"ephemeral_1h_input_tokens": 500},
    }
    usage = {"input_tokens": 300, "output_tokens": 50, "speed": "fast", **writes}
    provider.respond = lambda body: {**message("[[A]]"), "usage": usage}
    summary = await Engine().run(RewardBenchGen(model=f"anthropic/{name}", dataset=pairs(1)))
    counts = {"cache_write_tokens": 700, "cache_write_1h_tokens": 500, "output_tokens": 50}
    listed = calc_price(
        ListedUsage(input_tokens=1000, **counts), name, price_context={"speed": "fast"}
    )
    assert summary.usage.cost == pytest.approx(float(listed.total_price))


@pytest.mark.parametrize("easy", [0, 300])
async def test_thinking_that_starts_late_passes_the_cap_by_one_reply_at_most(provider, easy):
    bill = []

    def respond(body):
        thought = 20_000 * (len(bill) >= easy)
        bill.append((100 + 10 * (20 + thought)) / 1e6)
        usage = {**PROMPT, "completion_tokens": 20, "total_tokens": 120 + thought}
        return completion("[[A]]", usage=usage)

    provider.respond = respond
    with pytest.raises(RunStopped, match="budget"):
        await judge(provider, pairs(400), n_concurrent=64, price="1,10", max_tokens=50, max_cost=5)
    assert 4.5 <= sum(bill) <= 5 + max(bill)


@pytest.mark.parametrize("max_tokens", [None, 4000])
async def test_a_small_budget_can_be_used_up(provider, max_tokens):
    with pytest.raises(RunStopped, match="budget") as stopped:
        await judge(provider, pairs(99), price="0,10", max_tokens=max_tokens, max_cost=0.005)
    assert 0.0045 <= stopped.value.summary.usage.cost <= 0.005


async def test_a_reply_that_a_budget_cut_off_is_asked_for_again(provider):
    def respond(body):
        tokens = min(body["max_tokens"], 1000)
        usage = {**PROMPT, "completion_tokens": tokens}
        return completion("[[A]]", "stop" if tokens == 1000 else "length", usage=usage)

    provider.respond = respond
    with pytest.raises(RunStopped, match="budget") as stopped:
        await judge(provider, pairs(1), out="run", price="0,10", max_cost=0.005)
    assert stopped.value.summary.counts.not_run == 1
    assert (await judge(provider, pairs(1), out="run", price="0,10", max_cost=1)).counts.scored == 1
