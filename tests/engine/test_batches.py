"""Batch APIs, through the real SDKs."""

from pathlib import Path

import pytest

from adapters.chat.batches import AnthropicBatches, OpenAIBatches
from engine import InputError, RunStopped
from tests.support import engine, pairs, read_jsonl, start_engine, wait_until, write_jsonl
from tests.support.batches import BatchProvider
from tests.support.judging import judge, judge_command
from tests.support.provider import user_text


@pytest.fixture
def provider():
    with BatchProvider() as server:
        yield server


@pytest.fixture(params=["openai/m", "anthropic/m"])
def model(request):
    return request.param


async def test_a_batch_is_not_limited_by_n_concurrent(provider, model, monkeypatch):
    monkeypatch.setenv(f"{model[:-2].upper()}_API_KEY", "the key")
    summary = await judge(provider, pairs(300), model, n_concurrent=2, batch=True)
    assert summary.metrics["accuracy"].value == 1
    assert (provider.sizes, provider.bodies, provider.keys) == ([300], [], {"Bearer the key"})


@pytest.mark.parametrize(("limit", "value"), [("max_requests", 4), ("max_bytes", 5000)])
async def test_batches_are_split_by_the_providers_limits(
    provider, model, monkeypatch, limit, value
):
    for api in (OpenAIBatches, AnthropicBatches):
        monkeypatch.setattr(api, limit, value)
    assert (await judge(provider, pairs(10), model, batch=True)).counts.scored == 10
    assert sum(provider.sizes) == 10
    assert 2 <= max(provider.sizes) <= 5


async def test_failed_and_expired_lines_are_resubmitted_and_rejected_ones_are_not(provider, model):
    fates = {"1": ["expired"], "2": ["errored"], "3": ["rejected"]}
    provider.fate = lambda body: (fates.get(user_text(body)[20]) or ["succeeded"]).pop()
    counts = (await judge(provider, pairs(6), model, batch=True)).counts
    assert (counts.scored, counts.error, provider.sizes) == (5, 1, [6, 2])


@pytest.mark.parametrize("id_was_journalled", [True, False])
def test_a_killed_run_picks_its_batch_up(provider, model, id_was_journalled):
    write_jsonl("pairs.jsonl", pairs(20))
    command = judge_command(
        provider,
        "--batch",
        "--price",
        "0,1000",
        "--max-tokens",
        50,
        "--max-cost",
        1.02,
        model=model,
    )
    provider.is_holding, journal = True, Path("run/batches.jsonl")
    process = start_engine(*command)
    wait_until(lambda: journal.exists() and '"batch0"' in journal.read_text())
    process.kill()
    process.communicate()
    if not id_was_journalled:
        journal.write_text(journal.read_text().splitlines(keepends=True)[0])
    provider.is_holding = False
    write_jsonl("pairs.jsonl", pairs(25))
    assert engine(*command).returncode == 0
    assert provider.sizes == [20, 5]
    assert len(read_jsonl("run/calls.jsonl")) == 25


async def test_a_submission_whose_answer_was_lost_is_found_and_not_repeated(provider, model):
    provider.answers_to_lose = 1
    assert (await judge(provider, pairs(3), model, batch=True)).counts.scored == 3
    assert provider.sizes == [3]


async def test_the_budget_holds_for_batches(provider):
    with pytest.raises(RunStopped, match="budget"):
        await judge(
            provider,
            pairs(50),
            out="run",
            batch=True,
            price="0,1000",
            max_tokens=20,
            max_cost=0.105,
        )
    assert sum(provider.sizes) == 9


async def test_a_provider_without_batches_is_refused(provider):
    with pytest.raises(InputError, match="no batch API"):
        await judge(provider, pairs(1), "together/m", batch=True)
