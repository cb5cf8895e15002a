"""What providers get wrong, over real sockets."""

import asyncio
import itertools
import random
import socket
import time

import pytest
from aiohttp import web

from checkers import RewardBenchGen
from engine import Engine, RunStopped
from tests.support import pairs, read_jsonl
from tests.support.judging import first, judge
from tests.support.provider import CUT, RESET, completion, failure, longer_wins, message, user_text

pytestmark = pytest.mark.virtual_time


@pytest.mark.parametrize(
    "fault",
    [
        lambda: failure(500),
        lambda: failure(529, type="overloaded_error"),
        lambda: failure(408),
        lambda: failure(429, code="rate_limit_exceeded"),
        lambda: failure(402, headers={"retry-after": "0"}),
        lambda: failure(400, headers={"x-should-retry": "true"}),
        lambda: RESET,
        lambda: CUT,
        lambda: web.Response(text="<html>Bad gateway</html>"),
        lambda: {"error": {"code": 429, "message": "slow down"}},
        lambda: [{"error": {"code": 503, "message": "busy"}}],
        lambda: {"choices": [{"error": {"code": 502}, "message": {"content": "[[A]]"}}]},
        lambda: completion("[[A]]", finish="abort"),
        lambda: {"choices": []},
    ],
)
async def test_a_passing_fault_is_retried_and_never_scored(provider, fault):
    provider.respond = first(fault())
    summary = await judge(provider, pairs(1), out="run")
    assert summary.metrics["accuracy"].value == 1
    assert len(provider.bodies) == 2
    assert len(read_jsonl("run/calls.jsonl")) == 1


async def test_one_request_in_five_failing_loses_no_item(provider):
    draw = random.Random(0)
    faults = [lambda: failure(503), lambda: failure(529), lambda: RESET, lambda: CUT]
    provider.respond = lambda b: draw.choice(faults)() if draw.random() < 0.2 else longer_wins(b)
    summary = await judge(provider, pairs(400), n_concurrent=32)
    assert summary.counts.scored == 400


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda: failure(401, "Incorrect key"), "key was refused"),
        (lambda: failure(400, "API key not valid. Please pass one."), "key was refused"),
        (lambda: failure(404, code="model_not_found"), "unknown"),
        (lambda: failure(400, "x is not a valid model ID"), "unknown"),
        (lambda: failure(429, type="insufficient_quota"), "used up"),
        (lambda: failure(429, code="project_spend_limit_exceeded"), "used up"),
        (lambda: failure(429, details={"error_code": "enforced_spend_limit_reached"}), "used up"),
        (lambda: failure(402, "Insufficient Balance"), "used up"),
        (lambda: failure(429, headers={"retry-after": "3600"}), "pause of 3600 s"),
        (lambda: {"error": {"code": 401, "message": "who?"}}, "key was refused"),
        (lambda: web.Response(status=307, headers={"location": "/elsewhere"}), "redirects"),
    ],
)
async def test_a_lasting_fault_stops_the_run_without_retries(provider, fault, cause):
    provider.respond = lambda body: fault()
    with pytest.raises(RunStopped, match=cause) as stopped:
        await judge(provider, pairs(100), out="run")
    assert len(provider.bodies) <= 8
    assert stopped.value.summary.counts.not_run == 100
    provider.respond = longer_wins
    assert (await judge(provider, pairs(100), out="run")).counts.scored == 100


async def test_a_dead_endpoint_stops_the_run():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/v1"
        async with Engine() as engine:
            with pytest.raises(RunStopped, match="cannot connect") as stopped:
                await engine.run(
                    RewardBenchGen(model="openai/m", dataset=pairs(5000), base_url=url)
                )
    assert stopped.value.summary.counts.not_run == 5000


async def test_an_endpoint_that_fails_everything_stops_the_run(provider):
    provider.respond = lambda body: failure(503, "no backend")
    with pytest.raises(RunStopped, match=r"failing every request.*no backend"):
        await judge(provider, pairs(5000))


async def test_one_bad_item_fails_alone_after_bounded_retries(provider):
    provider.respond = lambda b: failure(500) if "Question 3?" in user_text(b) else longer_wins(b)
    summary = await judge(provider, pairs(10), max_retries=2)
    assert (summary.counts.scored, summary.counts.error, len(provider.bodies)) == (9, 1, 12)
    assert (summary.metrics["accuracy"].value, summary.unscored) == (1, 1)
    assert summary.reference_metrics["accuracy"].value == pytest.approx(0.95)


@pytest.mark.parametrize(
    "fault",
    [lambda: failure(400, "too long"), lambda: failure(500, headers={"x-should-retry": "false"})],
)
async def test_a_rejected_request_is_not_retried(provider, fault):
    provider.respond = first(fault())
    assert (await judge(provider, pairs(3))).counts.error == 1
    assert len(provider.bodies) == 3


@pytest.mark.parametrize("headers", [{"retry-after": "0.6"}, {"retry-after-ms": "600"}])
async def test_retry_after_is_honoured_and_the_slot_is_lent_meanwhile(provider, headers):
    provider.respond = first(failure(429, headers=headers))
    await judge(provider, pairs(2), n_concurrent=1)
    asked = [user_text(body)[11:21] for body in provider.bodies]
    assert asked == ["Question 0", "Question 1", "Question 0"]
    assert provider.times[2] - provider.times[0] >= 0.6


async def test_the_timeout_starts_when_the_attempt_is_sent(provider):
    provider.delay = 0.1
    models = ["openai/a", "openai/b", "openai/c"]
    summary = await judge(
        provider, pairs(1), models, n_concurrent=1, votes=9, timeout=2, max_retries=0
    )
    assert summary.counts.scored == 1


async def test_a_hung_attempt_times_out_and_is_retried(provider):
    provider.respond = first(asyncio.sleep(60))
    assert (await judge(provider, pairs(1), timeout=0.5)).counts.scored == 1


async def test_an_oversized_reply_fails_its_item_alone(provider):
    provider.respond = first("x" * (33 * 2**20))
    summary = await judge(provider, pairs(3))
    assert summary.errors == {"openai/m: the reply is over the limit of 32 MiB": 1}
    assert (summary.counts.scored, len(provider.bodies)) == (2, 3)


async def test_a_lone_surrogate_in_a_reply_costs_only_that_character(provider):
    provider.respond = lambda body: "\ud83d " + longer_wins(body)
    assert (await judge(provider, pairs(2), out="run")).metrics["accuracy"].value == 1
    assert read_jsonl("run/results.jsonl")[0]["detail"]["votes"][0]["reply"].startswith("? ")


@pytest.mark.parametrize(
    ("model", "reply", "status"),
    [
        ("openai/m", completion(None), "unreadable"),
        ("openai/m", completion(None, "length"), "truncated"),
        ("openai/m", completion(None, "content_filter"), "unreadable"),
        ("openai/m", {"choices": [{"message": {"content": None, "refusal": "No."}}]}, "unreadable"),
        ("openai/m", {"choices": [{"message": {"reasoning": "[[A]]"}}]}, "unreadable"),
        ("openai/m", {"choices": [{"finish_reason": "eos"}]}, "unreadable"),
        ("openai/m", completion("<think>[[A]] perhaps", "length"), "truncated"),
        ("openai/m", completion("[[A]]</think>Hard to say."), "unreadable"),
        ("openai/m", completion([{"type": "text", "text": "[[A]]"}]), "scored"),
        ("anthropic/m", message("", "max_tokens"), "truncated"),
        ("anthropic/m", message("", "refusal"), "unreadable"),
        ("anthropic/m", message("[[A]]", "schema_enforcement_failed"), "unreadable"),
    ],
)
async def test_a_reply_without_an_answer_is_an_outcome_and_not_retried(
    provider, model, reply, status
):
    provider.respond = lambda body: reply
    summary = await judge(provider, pairs(1), model)
    assert getattr(summary.counts, status) == len(provider.bodies) == 1


async def test_both_usage_layouts_count_cached_tokens_once(provider):
    details = {"prompt_tokens_details": {"cached_tokens": 30}, "completion_tokens_details": None}
    openai = completion("[[A]]", usage={"prompt_tokens": 100, "completion_tokens": 7, **details})
    cache = {"cache_read_input_tokens": 30, "cache_creation_input_tokens": 20}
    anthropic = {**message("[[A]]"), "usage": {"input_tokens": 50, "output_tokens": 7, **cache}}
    provider.respond = first(openai, anthropic)
    for model in ("openai/m", "anthropic/m"):
        usage = (await judge(provider, pairs(1), model)).usage
        assert (usage.input_tokens, usage.cached_tokens, usage.output_tokens) == (100, 30, 7)


def reasoning_model(body):
    if "max_tokens" in body:
        return failure(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'.")
    if "temperature" in body:
        return failure(400, "Unsupported value.", param="temperature")
    return longer_wins(body)


async def test_a_refused_preference_is_dropped_and_recorded(provider):
    provider.respond = reasoning_model
    summary = await judge(provider, pairs(50), out="run")
    assert summary.counts.scored == 50
    assert len(provider.bodies) <= 50 + 2 * 8
    assert provider.bodies[-1]["max_completion_tokens"] == 8192
    assert any("without the default temperature" in note for note in summary.notes)


async def test_the_users_own_value_is_never_dropped(provider):
    provider.respond = reasoning_model
    with pytest.raises(RunStopped, match="does not accept this `temperature`"):
        await judge(provider, pairs(5), temperature=0.0)
    assert all("temperature" in body for body in provider.bodies)


async def test_rpm_spreads_requests(provider):
    started = time.monotonic()
    await judge(provider, pairs(11), rpm=600)
    assert provider.times[-1] - started >= 0.95


async def test_tpm_counts_the_tokens_that_were_used(provider):
    started = time.monotonic()
    await judge(provider, pairs(11), tpm=110 * 600)
    assert provider.times[-1] - started >= 0.9


async def test_tpm_does_not_count_a_whole_cap_once_replies_have_used_little_of_it(provider):
    together = asyncio.Event()

    async def respond(body):
        if provider.in_flight == 10:
            together.set()
        if len(provider.bodies) > 1:
            await together.wait()
        return "[[A]]"

    provider.respond = respond
    async with asyncio.timeout(45):  # ten whole caps are over a minute's tokens
        await judge(provider, pairs(11), n_concurrent=16, tpm=110 * 600)


async def test_an_announced_quota_is_waited_for(provider):
    remaining = itertools.cycle("210")

    def respond(body):
        headers = {
            "x-ratelimit-remaining-requests": next(remaining),
            "x-ratelimit-reset-requests": "700ms",
        }
        return web.json_response(completion("[[A]]"), headers=headers)

    provider.respond = respond
    await judge(provider, pairs(4), n_concurrent=1)
    assert provider.times[3] - provider.times[1] >= 0.69


async def test_a_key_quoted_back_by_the_server_reaches_no_file(provider, monkeypatch, tmp_path):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-very-secret")
    provider.respond = first(failure(400, "cannot serve sk-very-secret"))
    provider.url = provider.url.replace("//", "//me:url-password@") + "?key=query-secret"
    summary = await judge(provider, pairs(2), out="run")
    assert list(summary.errors) == [
        "openai/m: the request was refused (HTTP 400): cannot serve [redacted]"
    ]
    written = "".join(path.read_text() for path in tmp_path.rglob("*.json*"))
    assert not any(secret in written for secret in ("very-secret", "url-password", "query-secret"))


@pytest.mark.parametrize(
    ("model", "nothing"),
    [
        ("openai/m", {"choices": [{"message": {"content": ""}, "finish_reason": None}]}),
        ("openai/m", completion("", usage={"prompt_tokens": 0, "completion_tokens": 0})),
        ("anthropic/m", {"content": [], "stop_reason": None}),
    ],
)
async def test_a_reply_that_is_no_reply_is_asked_for_again(provider, model, nothing):
    provider.respond = first(nothing)
    assert (await judge(provider, pairs(1), model)).counts.scored == 1


async def test_a_refusal_that_asks_for_a_higher_limit_cuts_off_that_row_alone(provider):
    said = (
        "Could not finish the message because max_tokens or model output limit was reached. "
        "Please try again with higher max_tokens."
    )
    provider.respond = first(failure(400, said))
    summary = await judge(provider, pairs(5), n_concurrent=1)
    assert (summary.counts.truncated, summary.counts.scored) == (1, 4)
    assert {body["max_tokens"] for body in provider.bodies} == {8192}


async def test_a_refused_preference_is_known_in_any_case(provider):
    provider.respond = lambda body: (
        failure(400, "Temperature is not enabled") if "temperature" in body else "[[A]]"
    )
    assert (await judge(provider, pairs(2))).counts.scored == 2
    assert provider.headers[0]["accept-encoding"] == "identity"
