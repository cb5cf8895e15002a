"""Default caps, fitting them to a server, and raising a cap in the same folder."""

import json
import re

import pytest

from checkers import IFEval, Judge
from engine import Engine, RunStopped
from tests.support import in_process, pairs, write_jsonl
from tests.support.judging import judge, judge_command
from tests.support.provider import completion, failure, longer_wins, user_text

TOO_MUCH_TOGETHER = [
    "This model's maximum context length is {window} tokens. However, you requested {total} tokens "
    "({prompt} in the messages, {cap} in the completion). Please reduce the length.",
    "'max_tokens' is too large: {cap}. This model's maximum context length is {window} tokens and "
    "your request has {prompt} input tokens ({cap} > {window} - {prompt}).",
    "This model's maximum context length is {window} tokens. However, you requested {cap} output "
    "tokens and your prompt contains at least {least} input tokens.",
    "max_tokens={cap} cannot be greater than max_model_len=max_total_tokens={window}.",
    "Input validation error: `inputs` tokens + `max_new_tokens` must be <= {window}. Given: "
    "{prompt} `inputs` tokens and {cap} `max_new_tokens`",
    "input length and `max_tokens` exceed context limit: {prompt} + {cap} > {window}, decrease one",
    "This endpoint's maximum context length is {window:,} tokens. However, you requested about "
    "{total:,} tokens ({prompt} of text input, {cap:,} in the output).",
    "Your request exceeded model token limit: {window} (requested: {total})",
    "The prompt's {prompt} and max_tokens ({cap}) should not exceed max_seq_len ({window})",
    "Please reduce the length of the messages or completion.",
    "Request too large on tokens per minute (TPM): Limit {window}, Requested {total}.",
]
TOO_LONG_A_REPLY = [
    "Invalid max_tokens value, the valid range of max_tokens is [1, 4096]",
    "max_tokens: {cap} > 4096, which is the maximum allowed number of output tokens for m-20240307",
    "max_tokens is too large: {cap}. This model supports at most 4096 completion tokens.",
    "It has a maxOutputTokens value of {cap} but the range is from 1 to 4097 (exclusive).",
    "The maximum tokens you requested exceeds the model limit of 4096.",
    "max_tokens is out of range",
]


def caps(provider):
    return [body.get("max_tokens") for body in provider.bodies]


def thinker(needs):
    """A judge that needs `needs(number of the question)` tokens."""

    def respond(body):
        wanted, cap = (
            needs(int(re.search(r"Question (\d+)", user_text(body))[1])),
            body["max_tokens"],
        )
        usage = {"prompt_tokens": 100, "completion_tokens": min(wanted, cap)}
        if wanted > cap:
            return completion("<think>Hm", "length", usage=usage)
        return completion(longer_wins(body), usage=usage)

    return respond


async def test_every_request_has_a_cap_that_leaves_room_to_think(provider):
    provider.respond = thinker(lambda n: 5000)
    assert (await judge(provider, pairs(2), score_w_ratings=True)).counts.truncated == 0
    provider.respond = lambda body: "Calm."
    row = {"prompt": "?", "instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}
    async with Engine() as shared:
        await shared.run(IFEval(model="m", base_url=provider.url, dataset=[row]))
    assert set(caps(provider)) == {8192}


@pytest.mark.parametrize("budget", [{}, {"price": "1,1", "max_cost": 1}])
@pytest.mark.parametrize("words", TOO_MUCH_TOGETHER)
async def test_a_default_cap_is_fitted_to_the_context(provider, words, budget):
    def respond(body):
        prompt, cap = len(user_text(body)) // 4 + 200, body["max_tokens"]
        sizes = {"prompt": prompt, "cap": cap, "total": prompt + cap, "least": max(0, 2049 - cap)}
        if prompt + cap <= 2048:
            return longer_wins(body)
        return failure(429 if "TPM" in words else 400, words.format(window=2048, **sizes))

    provider.respond = respond
    rows = [*pairs(5), {**pairs(1, 5)[0], "prompt": "word " * 800}]
    summary = await judge(provider, rows, n_concurrent=1, **budget)
    assert summary.counts.scored == 6
    assert min(caps(provider)) >= 256
    assert len(provider.bodies) <= (10 if "{window" in words else 18)
    assert any("a limit that fits" in note for note in summary.notes)


@pytest.mark.parametrize("words", TOO_LONG_A_REPLY)
async def test_a_models_limit_on_replies_is_learnt_from_one_refusal(provider, words):
    provider.respond = lambda body: (
        failure(400, words.format(cap=body["max_tokens"])) if body["max_tokens"] > 4096 else "[[A]]"
    )
    assert (await judge(provider, pairs(3), n_concurrent=1)).complete
    assert caps(provider) == [8192, 4096, 4096, 4096]


async def test_a_users_cap_is_never_lowered_nor_any_for_a_prompt_that_cannot_fit(provider):
    sizes = {"window": 2048, "total": 9000, "cap": 8192}
    provider.respond = lambda body: failure(400, TOO_MUCH_TOGETHER[0].format(prompt=99, **sizes))
    summary = await judge(provider, pairs(1), max_tokens=4000)
    assert "--max-tokens" in next(iter(summary.errors))
    provider.respond = lambda body: failure(400, TOO_MUCH_TOGETHER[0].format(prompt=3000, **sizes))
    assert (await judge(provider, pairs(1))).counts.error == 1
    assert caps(provider) == [4000, 8192]


@pytest.mark.parametrize("first", [None, 1000])
async def test_a_raised_cap_asks_again_for_only_the_replies_that_were_cut_off(provider, first):
    provider.respond = thinker(lambda n: [10, 10, 9000, 30_000][n % 4])
    for cap, truncated, calls in [(first, 4, 8), (20_000, 2, 4), (20_000, 2, 0), (40_000, 0, 2)]:
        provider.bodies.clear()
        summary = await judge(provider, pairs(8), out="run", max_tokens=cap)
        assert (summary.counts.truncated, caps(provider)) == (truncated, [cap or 8192] * calls)
    # A lower limit asks again only for what it would have cut off, and no reply is paid for twice.
    for cap, truncated, calls in [(first, 4, 0), (10_000, 2, 2), (40_000, 0, 0)]:
        provider.bodies.clear()
        summary = await judge(provider, pairs(8), out="run", max_tokens=cap)
        assert (summary.counts.truncated, caps(provider)) == (truncated, [cap] * calls)


@pytest.mark.parametrize("first", [None, 100])
async def test_a_raise_that_the_server_refused_can_be_taken_back(provider, first):
    answer = thinker(lambda n: 9000 * n + 1)
    too_large = "max_tokens is too large. This model supports at most 16384 completion tokens."
    provider.respond = lambda body: (
        failure(400, too_large) if body["max_tokens"] > 16_384 else answer(body)
    )
    await judge(provider, pairs(2), out="run", max_tokens=first)
    assert (await judge(provider, pairs(2), out="run", max_tokens=32_768)).counts.error == 1
    assert (await judge(provider, pairs(2), out="run", max_tokens=16_384)).counts.scored == 2
    assert caps(provider)[2:] == [32_768, 16_384]


async def test_only_the_vote_that_was_cut_off_is_asked_for_again(provider):
    provider.respond = lambda body: thinker(lambda n: 99 if body["model"] == "b" else 9)(body)
    for cap in (50, 100):
        await judge(provider, pairs(2), ["a", "b", "c"], "run", max_tokens=cap)
    assert [body["model"] for body in provider.bodies[6:]] == ["b", "b"]


async def test_the_answering_models_cap_is_raised_apart_from_the_judges(provider):
    answer = thinker(lambda n: 99 * n)
    provider.respond = lambda body: answer(body) if body["model"] == "writer" else "yes"
    options = {"model": "judge", "generate": "writer", "choices": ["yes", "no"]}
    options |= {"base_url": provider.url, "generate_base_url": provider.url}
    rows = [{"prompt": "Question 0"}, {"prompt": "Question 1"}]
    async with Engine() as shared:
        for cap in (50, 100):
            provider.bodies.clear()
            graded = Judge(
                dataset=rows, template="{{ response }}", generate_max_tokens=cap, **options
            )
            summary = await shared.run(graded, "run")
    assert summary.counts.scored == 2
    assert caps(provider) == [100, 8192]


def test_a_raised_run_can_be_forecast_and_rescored(provider):
    provider.respond = thinker(lambda n: 40 * n + 1)
    write_jsonl("pairs.jsonl", pairs(4))
    command = judge_command(provider, "--json", "--extra-body", '{"top_k": 1}', "--max-tokens")
    in_process(*command, 50)
    assert json.loads(in_process(*command, 200, "--dry-run").stdout)["requests"] == 2
    assert json.loads(in_process(*command, 200).stdout)["counts"]["scored"] == 4
    rescored = in_process("rescore", "run")
    assert (rescored.returncode, "0 result(s) changed" in rescored.stderr) == (0, True)


async def test_a_reused_reply_is_the_one_that_suits_the_cap(provider):
    provider.respond = thinker(lambda n: 99 * n + 1)
    await judge(provider, pairs(2), out="old", max_tokens=50)
    await judge(provider, pairs(2), out="old", max_tokens=100)
    summary = await judge(provider, pairs(2), out="new", reuse="old", max_tokens=50)
    assert (summary.counts.truncated, caps(provider)) == (1, [50, 50, 100])


async def test_a_short_budget_lowers_the_default_cap_and_takes_no_reply_that_this_cuts(provider):
    provider.respond = thinker(lambda n: 6000 if n == 2 else 10)
    options = {"out": "run", "n_concurrent": 1, "price": "0,10"}
    with pytest.raises(RunStopped, match="budget") as stopped:
        await judge(provider, pairs(4), max_cost=0.05, **options)
    assert (stopped.value.summary.counts.scored, stopped.value.summary.counts.truncated) == (2, 0)
    assert (await judge(provider, pairs(4), max_cost=1, **options)).counts.scored == 4
    assert max(caps(provider)[:3]) <= 5000 and caps(provider)[3:] == [8192] * 2


async def test_a_budget_that_is_not_raised_does_not_pay_for_the_same_cut_reply_again(provider):
    provider.respond = thinker(lambda n: 6000)
    for _ in range(2):
        with pytest.raises(RunStopped, match="budget"):
            await judge(provider, pairs(1), out="run", price="0,10", max_cost=0.05)
    assert len(caps(provider)) == 1


async def test_a_raised_cap_asks_again_for_reasoning_that_the_server_said_had_ended(provider):
    def respond(body):
        text = "<think>Hm" if body["max_tokens"] < 100 else "[[A]]"
        return completion("<think>Hm. END [[A]]" if "Question 0" in user_text(body) else text)

    provider.respond = respond
    for cap, truncated in [(50, 2), (50, 2), (200, 0)]:
        summary = await judge(provider, pairs(3), out="run", max_tokens=cap, reasoning_end="END")
        assert summary.counts.truncated == truncated
    assert caps(provider) == [50] * 3 + [200] * 2
