"""Batch APIs, through the real SDKs."""

import time
from pathlib import Path

import pytest

from adapters.chat.batches import AnthropicBatches, OpenAIBatches
from checkers import RewardBenchGen
from engine import Engine, InputError, RunStopped
from engine import Provider as Named
from engine.cli.main import main
from tests.support import (
    in_process,
    pairs,
    read_jsonl,
    start_engine,
    wait_until,
    write_jsonl,
)
from tests.support.batches import BatchProvider
from tests.support.clock import virtual_time
from tests.support.judging import judge, judge_command
from tests.support.provider import Provider, completion, failure, user_text

pytestmark = pytest.mark.virtual_time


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
    assert in_process(*command).returncode == 0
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


async def test_a_refused_batch_does_not_block_the_folder(model):
    with Provider() as without_batches:
        with pytest.raises(RunStopped, match="batch API failed"):
            await judge(without_batches, pairs(3), model, "run", batch=True)
        assert (await judge(without_batches, pairs(3), model, "run")).counts.scored == 3


async def test_a_cut_download_is_tried_again(provider, model):
    provider.downloads_to_cut = 1
    assert (await judge(provider, pairs(5), model, batch=True)).counts.scored == 5
    assert (provider.sizes, provider.downloads_to_cut) == ([5], 0)


async def test_anothers_batch_of_the_same_size_is_not_taken_for_ours(provider):
    for out, start in (("ours", 0), ("theirs", 10)):
        await judge(provider, pairs(3, start), "anthropic/m", out, batch=True)
    journal = Path("ours/batches.jsonl")
    journal.write_text(journal.read_text().splitlines(keepends=True)[0])
    for name in ("calls", "results"):
        Path(f"ours/{name}.jsonl").unlink()
    assert (await judge(provider, pairs(3), "anthropic/m", "ours", batch=True)).counts.scored == 3
    assert provider.sizes == [3, 3]


@pytest.mark.parametrize("api", ["openai", "anthropic"])
async def test_the_vendors_variables_do_not_reach_another_server(provider, monkeypatch, api):
    for name in ("API_KEY", "AUTH_TOKEN", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"{api.upper()}_{name}", "SECRET")
    monkeypatch.setenv(f"{api.upper()}_CUSTOM_HEADERS", "x-gateway: SECRET")
    async with Engine(providers={"lab": Named(api=api, base_url=provider.url)}) as shared:
        assert (
            await shared.run(RewardBenchGen(model="lab/m", dataset=pairs(1), batch=True))
        ).complete
    assert provider.headers
    assert "SECRET" not in str(provider.headers)


def test_a_batch_left_with_the_provider_stays_charged_to_the_sweep(provider):
    write_jsonl("pairs.jsonl", pairs(50))
    provider.refuses_polls, provider.delay = True, 0.8
    run = '[[run]]\nbenchmark = "rewardbench-gen"\ndataset = "pairs.jsonl"\nmax_tokens = 10\n'
    run += f'base_url = "{provider.url}"\nprice = "0,1000"\n'
    Path("engine.toml").write_text(
        f'max_cost = 0.405\n{run}model = "a"\nbatch = true\nlimit = 20\n{run}model = "b"'
    )
    assert in_process("run", "--n-concurrent", 4).returncode == 3
    assert provider.sizes
    assert sum(provider.sizes) + len(provider.bodies) <= 40


OPENAI_FULL = "Enqueued token limit reached for m in organization o. Limit: 20,000 enqueued tokens."
AZURE_FULL = "The number of enqueued tokens has surpassed the configured limit of 20K for 'm'."


def limit_queue(provider, message, *, per_token=4, at_creation=False, foreign=0):
    """A queue of 20,000 tokens, which a batch leaves once it has been seen to end."""
    tokens, refusals = {}, []

    def errors_of(bodies):
        asked = sum(len(m["content"]) for body in bodies for m in body["messages"]) // per_token
        queued = sum(tokens.get(b["id"], 0) for b in provider.batches if "was_polled" not in b)
        if asked + queued <= 20_000 and len(refusals) >= foreign:
            tokens[f"batch{len(provider.batches)}"] = asked
            return None
        refusals.append(asked)
        if at_creation:
            return failure(400, message, code="token_limit_exceeded")
        return [{"code": "token_limit_exceeded", "message": message, "line": None}]

    provider.errors_of = errors_of
    return refusals


@pytest.mark.parametrize(
    "queue",
    [
        {"message": OPENAI_FULL},
        {"message": AZURE_FULL, "at_creation": True},
        {"message": OPENAI_FULL, "per_token": 2},
        {"message": "The queue is full."},
        {"message": OPENAI_FULL, "foreign": 6},
    ],
    ids=["stated", "at creation", "dense text", "not stated", "held by others"],
)
async def test_batches_fit_the_queue_and_wait_for_room(provider, queue):
    refusals = limit_queue(provider, **queue)
    summary = await judge(provider, pairs(400), out="run", batch=True, price="0,1", max_cost=99)
    assert summary.counts.scored == sum(provider.sizes) == 400
    assert 1 <= len(refusals) <= 8
    assert len(list(filter(None, provider.sizes))) <= 20


async def test_a_request_that_no_batch_can_hold_fails_alone(provider):
    limit_queue(provider, OPENAI_FULL)
    rows = [{**pairs(1)[0], "prompt": "long " * 20_000}, *pairs(3, 1)]
    summary = await judge(provider, rows, batch=True)
    assert (summary.counts.scored, summary.refused) == (3, 1)
    assert "Limit: 20,000" in next(iter(summary.errors))


async def test_a_queue_that_stays_full_stops_the_run_with_its_cause(provider):
    limit_queue(provider, OPENAI_FULL, foreign=10**6)
    with pytest.raises(RunStopped, match="stays full: Enqueued token limit"):
        await judge(provider, pairs(3), out="run", batch=True, wait_for_server=600)
    assert (await judge(provider, pairs(3), out="run")).complete


async def test_a_failed_batch_costs_only_the_request_that_it_names(provider):
    def errors_of(bodies):
        bad = [n for n, body in enumerate(bodies, 1) if "Question 2?" in user_text(body)]
        return [{"code": "invalid_request", "message": "Bad line.", "line": n} for n in bad]

    provider.errors_of = errors_of
    summary = await judge(provider, pairs(5), batch=True)
    assert summary.counts.scored == 4
    assert summary.errors == {"openai/m: the request was refused (HTTP 400): Bad line.": 1}


async def test_a_failed_batch_gives_its_cause(provider):
    provider.errors_of = lambda bodies: [{"code": "model_not_found", "message": "Not for batches."}]
    with pytest.raises(RunStopped, match="Not for batches"):
        await judge(provider, pairs(5), batch=True)
    assert len(provider.batches) == 1


async def test_the_responses_api_has_batches_too(provider):
    lab = Named(api="openai-responses", base_url=provider.url)
    async with Engine(providers={"lab": lab}) as shared:
        summary = await shared.run(RewardBenchGen(model="lab/m", dataset=pairs(3), batch=True))
    assert (summary.metrics["accuracy"].value, provider.sizes) == (1, [3])


async def leave_a_batch(provider, rows, **options):
    """End a try as a kill would, with its batch submitted and not collected."""
    provider.refuses_polls = True
    with pytest.raises(RunStopped, match="batch API failed"):
        await judge(provider, rows, out="run", batch=True, **options)
    provider.refuses_polls = False


async def test_a_batch_for_a_raised_cap_is_picked_up_and_paid_once(provider, monkeypatch):
    def answer(body):
        is_cut = "Question 0" in user_text(body) or body["max_tokens"] < 100
        return completion("", "length") if is_cut else completion("[[A]]")

    monkeypatch.setattr("tests.support.batches._answer", lambda body, _: answer(body))
    await judge(provider, pairs(3), out="run", batch=True, max_tokens=50)
    await leave_a_batch(provider, pairs(3), max_tokens=200)
    counts = (await judge(provider, pairs(3), out="run", batch=True, max_tokens=200)).counts
    assert (counts.scored, counts.truncated, provider.sizes) == (2, 1, [3, 3])


async def test_a_cut_reply_that_was_picked_up_is_not_paid_again(provider, monkeypatch):
    monkeypatch.setattr("tests.support.batches._answer", lambda *_: completion("", "length"))
    await leave_a_batch(provider, pairs(3))
    assert (await judge(provider, pairs(3), out="run", batch=True)).counts.truncated == 3
    assert provider.sizes == [3]


async def test_a_batch_that_was_picked_up_no_longer_counts_as_reserved(provider):
    options = {"price": "0,1000", "max_tokens": 20, "max_cost": 0.045}
    await leave_a_batch(provider, pairs(2), **options)
    with pytest.raises(RunStopped, match=r"\$0.0300 is spent, and"):
        await judge(provider, pairs(9), out="run", batch=True, **options)


def answer_with(monkeypatch, tokens):
    """Reply with `tokens(row)` tokens, or as many as the cap allows. Returns those billed."""
    billed = []

    def answer(body):
        wanted = tokens(int(user_text(body).partition("Question ")[2].partition("?")[0]))
        billed.append(min(wanted, body["max_tokens"]))
        usage = {"prompt_tokens": 100, "completion_tokens": billed[-1]}
        is_cut = billed[-1] < wanted
        return completion("" if is_cut else "[[A]]", "length" if is_cut else "stop", usage=usage)

    monkeypatch.setattr("tests.support.batches._answer", lambda body, _: answer(body))
    return billed


@pytest.mark.parametrize(
    ("tokens", "flags", "status", "sizes"),
    [(9000, [], 3, [40]), (10, [], 0, [40, 360]), (9000, ["--allow-truncated"], 0, [400])],
)
def test_the_command_tries_a_small_batch_first(
    provider, monkeypatch, capsys, tokens, flags, status, sizes
):
    answer_with(monkeypatch, lambda row: tokens)
    write_jsonl("pairs.jsonl", pairs(400))
    with virtual_time():
        assert main(judge_command(provider, "--batch", *flags)) == status
    assert provider.sizes == sizes
    assert not status or "--max-tokens 32768" in capsys.readouterr().err


async def test_a_tight_budget_takes_few_rounds_and_cuts_no_reply_off(provider, monkeypatch):
    billed = answer_with(monkeypatch, lambda row: 1000 if row == 350 else 200)
    options = {"out": "run", "batch": True, "price": "0,10", "max_cost": 1.2}
    assert (await judge(provider, pairs(400), **options)).counts.scored == 400
    assert len(provider.sizes) <= 5
    assert len(read_jsonl("run/calls.jsonl")) == len(billed) == 401
    assert (await judge(provider, pairs(400), **options)).complete
    assert len(billed) == 401


async def test_a_budget_that_is_too_small_is_not_spent_in_ever_smaller_rounds(
    provider, monkeypatch
):
    answer_with(monkeypatch, lambda row: 100)
    with pytest.raises(RunStopped, match="that are left would cost about"):
        await judge(provider, pairs(400), batch=True, price="0,10", max_tokens=1000, max_cost=0.3)
    assert len(provider.sizes) == 6


@pytest.mark.parametrize("is_picked_up", [False, True])
async def test_replies_without_counts_stay_charged_after_their_batch(
    provider, monkeypatch, is_picked_up
):
    monkeypatch.setattr("tests.support.batches._answer", lambda *_: completion("[[A]]", usage=None))
    options = {"price": "0,1000", "max_tokens": 20, "max_cost": 0.105}
    if is_picked_up:
        await leave_a_batch(provider, pairs(5), **options)
    for _ in range(2):
        with pytest.raises(RunStopped, match="budget"):
            await judge(provider, pairs(50), out="run", batch=True, **options)
    assert provider.sizes == [5]


def break_polls(provider, status, *, after, seconds):
    """From that long after the submission, polls fail for a while. The batch takes an hour."""

    def fault():
        age = time.monotonic() - began
        provider.is_holding = age < 3600
        return failure(status) if after < age < after + seconds else None

    began, provider.fault_of_poll = time.monotonic(), fault


async def test_an_outage_of_the_batch_api_is_waited_for(provider, caplog):
    break_polls(provider, 503, after=60, seconds=280)
    assert (await judge(provider, pairs(3), batch=True, wait_for_server=300)).counts.scored == 3
    assert provider.sizes == [3]
    assert "more for the batch API" in caplog.text


async def test_a_batch_outlasts_an_outage_that_ends_the_run(provider):
    break_polls(provider, 503, after=60, seconds=1000)
    with pytest.raises(RunStopped, match="batch API failed"):
        await judge(provider, pairs(3), out="run", batch=True, wait_for_server=300)
    provider.fault_of_poll, provider.is_holding = lambda: None, False
    assert (await judge(provider, pairs(3), out="run", batch=True)).counts.scored == 3
    assert provider.sizes == [3]


async def test_a_batch_that_is_gone_is_asked_for_again_only_as_the_user_says(provider):
    await leave_a_batch(provider, pairs(3))
    provider.fault_of_poll = lambda: failure(404, "No such batch.")
    with pytest.raises(RunStopped, match=r"No such batch.*delete batches.jsonl"):
        await judge(provider, pairs(3), out="run", batch=True)
    assert provider.sizes == [3]
    Path("run/batches.jsonl").unlink()
    provider.fault_of_poll = lambda: None
    assert (await judge(provider, pairs(3), out="run", batch=True)).counts.scored == 3


async def test_a_line_that_always_errs_fails_alone(provider, model):
    provider.fate = lambda body: "errored" if "Question 1" in user_text(body) else "succeeded"
    counts = (await judge(provider, pairs(3), model, batch=True)).counts
    assert (counts.scored, counts.error, provider.sizes) == (2, 1, [3, 1, 1, 1])


def test_refusals_in_a_batch_that_is_picked_up_are_not_taken_for_a_blocked_account(provider):
    write_jsonl("pairs.jsonl", pairs(10))
    provider.fate = lambda body: "succeeded" if user_text(body)[20] == "0" else "content filter"
    command = judge_command(provider, "--batch")
    provider.is_holding, journal = True, Path("run/batches.jsonl")
    process = start_engine(*command)
    wait_until(lambda: journal.exists() and '"batch0"' in journal.read_text())
    process.kill()
    process.communicate()
    provider.is_holding = False
    assert (in_process(*command).returncode, provider.sizes) == (0, [10])
