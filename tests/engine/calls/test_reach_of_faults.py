"""A fault reaches no further than its cause: one row, one server for a while, or the run."""

import asyncio
import json
import logging
import random
import time
from contextlib import suppress
from pathlib import Path

import pytest
from aiohttp import web

from checkers import RewardBenchGen
from engine import Engine, InputError, RunStopped
from engine.api.models import ChatRequest, Message
from engine.calls.control import ServerAway
from engine.calls.faults import ErrorReply
from engine.calls.retries import Health, Retries
from engine.calls.wire import Fault, Reply
from tests.support import in_process, pairs, read_jsonl, write_jsonl
from tests.support.judging import first, judge, judge_command
from tests.support.provider import RESET, failure, longer_wins, user_text
from tests.support.streams import chunk, event, streamed

pytestmark = pytest.mark.virtual_time

TOO_LARGE = (
    "Request too large for m on tokens per min (TPM): Limit 30000, Requested 41000. "
    "The input or output tokens must be reduced in order to run successfully."
)
BLOCKED_RESOURCE = (
    "Your resource has been temporarily blocked because we detected behavior that may violate "
    "our content policy."
)
TOO_FAST = "Rate limit reached on tokens per min (TPM): Limit 30000, Used 29000, Requested 4100."
TOO_LONG = "This model's maximum context length is 8192 tokens. Your messages have 9000 tokens."


def firewall():
    return web.Response(status=403, text="<html>Blocked</html>", content_type="text/html")


def with_triggers(count, marked):
    return [{**row, "prompt": "TRIGGER"} if row["id"] in marked else row for row in pairs(count)]


def on_trigger(fault):
    return lambda body: fault() if "TRIGGER" in user_text(body) else longer_wins(body)


def meaning(status, error, prompt="Hello."):
    body = json.dumps(error if isinstance(error, list) else {"error": error}).encode()
    reply = ErrorReply(
        Reply(status, lambda name: None, body), ChatRequest([Message("user", prompt)])
    )
    fault = reply.fault(str)
    return "too large" if fault.is_too_large else fault.kind


def gemini_quota(name, **more):
    details = [{"violations": [{"quotaId": f"GenerateRequests{name}PerProject"}]}, more]
    message = "You exceeded your current quota, please check your plan and billing details."
    return [{"error": {"code": 429, "message": message, "details": details}}]


def minimax(code, message):
    return [{"choices": None, "base_resp": {"status_code": code, "status_msg": message}}]


def passed_on(status, **error):
    raw = json.dumps({"error": error})
    return {"message": "Provider returned error", "code": status, "metadata": {"raw": raw}}


@pytest.mark.parametrize(
    ("status", "error", "expected"),
    [
        (400, {"message": "Invalid Responses API request", "code": "invalid_prompt"}, "rejected"),
        (400, {"message": "Your prompt was flagged.", "code": "invalid_prompt"}, "blocked"),
        (403, {"message": BLOCKED_RESOURCE}, "fatal"),
        (400, {"message": "No.", "code": "bio_policy"}, "blocked"),
        (400, {"message": "No.", "code": "data_inspection_failed"}, "blocked"),
        (
            400,
            {"message": "No.", "innererror": {"code": "ResponsibleAIPolicyViolation"}},
            "blocked",
        ),
        (400, {"message": "Output blocked by content filtering policy"}, "blocked"),
        (400, {"message": "Content Exists Risk"}, "blocked"),
        (403, {"code": 403, "message": "m requires moderation. Your input was flagged"}, "blocked"),
        (200, {"message": "No.", "code": "content_filter"}, "blocked"),
        (429, {"message": TOO_LARGE, "code": "rate_limit_exceeded"}, "too large"),
        (413, {"message": "Payload"}, "too large"),
        (400, {"message": TOO_LONG}, "too large"),
        (400, {"message": "prompt is too long: 210000 tokens > 200000 maximum"}, "too large"),
        (500, {"message": "the request exceeds the available context size"}, "too large"),
        (429, {"message": TOO_FAST, "code": "rate_limit_exceeded"}, "throttled"),
        (429, gemini_quota("PerMinute"), "throttled"),
        (429, gemini_quota("PerDay"), "fatal"),
        (400, {"message": "Your credit balance is too low to access the API."}, "fatal"),
        (503, {"message": "Loading model", "type": "unavailable_error"}, "starting"),
        (503, {"message": "no healthy upstream"}, "unavailable"),
        (403, "Content violates usage guidelines. Failed check: SAFETY_CHECK_TYPE_BIO", "blocked"),
        (451, {"message": "No.", "type": "censorship_blocked"}, "blocked"),
        (400, {"message": "the request contains unsafe content"}, "blocked"),
        (500, {"message": "Output blocked by content filtering policy"}, "blocked"),
        (500, {"message": "The content filter is down", "code": "content_filter_error"}, "busy"),
        (200, minimax(1026, "input new_sensitive"), "blocked"),
        (200, minimax(1008, "insufficient balance"), "fatal"),
        (400, passed_on(400, message="No.", code="data_inspection_failed"), "blocked"),
        (400, passed_on(400, message=TOO_LONG), "too large"),
        (429, passed_on(429, message="No.", code="insufficient_quota"), "throttled"),
        (429, {"message": "Insufficient balance or no resource package.", "code": "1113"}, "fatal"),
        (429, "Your team has used all available credits.", "fatal"),
        (429, "A Trial key is limited to 1000 API calls / month.", "fatal"),
        (412, {"message": "Suspended after reaching the monthly spending limit"}, "fatal"),
        (429, {"message": "See error-code#token-limit", "code": "insufficient_quota"}, "throttled"),
        (498, {"message": "Flex tier capacity exceeded"}, "busy"),
        (499, {"message": "The operation was cancelled."}, "busy"),
    ],
)
def test_what_an_error_means(status, error, expected):
    assert meaning(status, error) == expected


def ending_with(reason):
    choice = {"message": {"content": "At first, [[A]] seems"}, "finish_reason": reason}
    usage = {"prompt_tokens": 100, "completion_tokens": 1000}
    return web.json_response({"choices": [choice], "usage": usage})


@pytest.mark.parametrize("reason", ["insufficient_system_resource", "network_error", "ERROR"])
async def test_a_reply_that_the_server_broke_off_is_asked_for_again(provider, reason):
    provider.respond = first(ending_with(reason))
    summary = await judge(provider, pairs(1))
    assert (summary.counts.scored, len(provider.bodies)) == (1, 2)


@pytest.mark.parametrize(
    ("fault", "is_billed"),
    [
        (lambda: failure(504), True),
        (lambda: failure(524), True),
        (lambda: ending_with("error"), True),
        (lambda: streamed([chunk({"content": "At"}), event({"error": {"code": 429}})]), True),
        (lambda: streamed([event({"error": {"code": 429}})]), False),
        (lambda: failure(503), False),
    ],
)
async def test_a_failure_after_the_model_has_worked_counts_against_the_cap(
    provider, fault, is_billed
):
    provider.respond = first(*(fault() for _ in range(3)))
    run = judge(provider, pairs(1), price="0,1000", max_tokens=1000, max_cost=2.5, stream=True)
    if is_billed:
        with pytest.raises(RunStopped, match="budget"):
            await run
    else:
        await run
    limits = [body["max_tokens"] for body in provider.bodies]
    assert sum(limits) <= 2500 if is_billed else limits == [1000] * 4


async def test_a_stream_that_is_blocked_part_of_the_way_counts_against_the_cap(provider):
    events = [chunk({"content": "At"}), event({"error": {"code": "content_filter"}})]
    provider.respond = lambda body: streamed(events)
    with pytest.raises(RunStopped, match="budget") as stopped:
        await judge(provider, pairs(9), price="0,1000", max_tokens=2000, max_cost=4.1)
    assert stopped.value.summary.counts.unreadable == len(provider.bodies) == 2


@pytest.mark.parametrize(("words", "is_too_large"), [(20_000, False), (50_000, True)])
@pytest.mark.parametrize(
    ("message", "headers"),
    [
        ("This request would exceed the rate limit of 30,000 input tokens per minute.", {}),
        ("Token rate limit exceeded.", {"x-ratelimit-limit-tokens": "30000"}),
    ],
)
def test_an_ordinary_429_for_a_prompt_over_the_quota(message, headers, words, is_too_large):
    reply = Reply(429, headers.get, json.dumps({"error": {"message": message}}).encode())
    request = ChatRequest([Message("user", "word " * words)])
    assert ErrorReply(reply, request).fault(str).is_too_large == is_too_large


def test_a_wait_in_the_body_is_read():
    body = json.dumps(gemini_quota("PerMinute", retryDelay="20s")).encode()
    assert ErrorReply(Reply(429, lambda name: None, body)).fault(str).wait == 20


@pytest.mark.parametrize("quote", [str, repr, json.dumps, lambda text: text[:45]])
@pytest.mark.parametrize(
    "prompt",
    [
        "Is it fine to eat 3 eggs per day?",
        "Wine,\nin moderation, is fine.",
        "Explain:\nthe post was flagged by a content filter",
        "I get insufficient_quota from the API",
        "Why is my API key not valid?",
        "Fix: unknown model foo in my script",
        "invalid_api_key",
    ],
)
def test_a_quotation_of_the_prompt_decides_nothing(prompt, quote):
    assert meaning(400, {"message": f"Cannot parse: {quote(prompt)}"}, prompt) == "rejected"


async def test_a_quoted_prompt_that_names_a_parameter_fails_alone(provider):
    rows = [{**pairs(1)[0], "prompt": "What temperature bakes bread?"}, *pairs(3, 1)]
    provider.respond = lambda body: (
        failure(400, f"Bad text: {user_text(body)}") if "bread" in str(body) else longer_wins(body)
    )
    summary = await judge(provider, rows, temperature=0.5)
    assert (summary.counts.scored, summary.refused, len(provider.bodies)) == (3, 1, 4)


@pytest.mark.parametrize(("marked", "n_concurrent"), [({0}, 1), ({59}, 8), (range(0, 60, 2), 8)])
@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        (firewall, "a firewall or a policy"),
        (lambda: failure(429, TOO_LARGE), "limit raised"),
        (lambda: failure(400, TOO_LONG), "shorten the row"),
    ],
)
async def test_a_row_that_can_never_pass_fails_alone(provider, fault, advice, marked, n_concurrent):
    provider.respond = on_trigger(fault)
    summary = await judge(provider, with_triggers(60, marked), n_concurrent=n_concurrent)
    assert (summary.counts.scored, summary.refused) == (60 - len(marked), len(marked))
    assert len(provider.bodies) == 60
    assert advice in next(iter(summary.errors))
    assert not summary.complete


@pytest.mark.parametrize(("text", "bad"), [(TOO_LONG, 150), ("Nope.", 20)])
async def test_bad_rows_at_the_start_do_not_hide_the_good_ones(provider, text, bad):
    provider.respond = on_trigger(lambda: failure(400, text))
    summary = await judge(provider, with_triggers(bad + 5, range(bad)), n_concurrent=1)
    assert summary.counts.scored == 5


async def test_a_resume_with_only_blocked_rows_left_does_not_blame_the_key(provider):
    provider.respond, rows = on_trigger(firewall), with_triggers(120, range(0, 120, 2))
    await judge(provider, rows, out="run")
    summary = await judge(provider, rows, out="run", accept_refused=True)
    assert (summary.complete, summary.counts.error) == (True, 60)


def test_the_command_names_such_rows_and_can_accept_them(provider):
    provider.respond = on_trigger(firewall)
    write_jsonl("pairs.jsonl", with_triggers(10, {3}))
    ended = in_process(*judge_command(provider))
    assert (ended.returncode, "add --accept-refused" in ended.stderr) == (3, True)
    assert "1 item(s) again, unless they or its limits change" in ended.stderr
    assert "Repeat the same command" not in ended.stderr
    ended = in_process(*judge_command(provider, "--accept-refused", "--json"))
    assert (ended.returncode, json.loads(ended.stdout)["counts"]["error"]) == (0, 1)
    assert "refused 1 item(s)" in ended.stdout
    assert in_process("rescore", "run").returncode == 0


async def test_only_refusals_are_accepted(provider):
    provider.respond = first(failure(400), failure(500))
    summary = await judge(provider, pairs(5), accept_refused=True, max_retries=0)
    assert (summary.counts.error, summary.refused, summary.complete) == (2, 1, False)
    provider.respond = lambda body: failure(400)
    assert not (await judge(provider, pairs(5), accept_refused=True)).complete


@pytest.mark.parametrize("count", [3, 2000])
async def test_a_403_for_every_row_is_the_key(provider, count):
    provider.respond = lambda body: firewall()
    with pytest.raises(RunStopped, match="key was refused") as stopped:
        await judge(provider, pairs(count))
    assert stopped.value.summary.counts.not_run == count
    assert len(provider.bodies) <= 64


@pytest.mark.parametrize("status", [401, 403])
async def test_a_key_that_is_revoked_midway_stops_the_run_and_fails_no_row(provider, status):
    provider.respond = lambda b: failure(status) if len(provider.bodies) > 50 else longer_wins(b)
    with pytest.raises(RunStopped, match="key was refused") as stopped:
        await judge(provider, pairs(2000))
    assert (stopped.value.summary.counts.scored, stopped.value.summary.counts.error) == (50, 0)


TOO_DEAR = "This request requires more credits, or fewer max_tokens. You can only afford 3919."


@pytest.mark.parametrize("row", [0, 15, 29])
async def test_a_402_for_one_row_fails_that_row(provider, row):
    provider.respond = lambda body: (
        failure(402, TOO_DEAR, code=402) if f"Question {row}?" in user_text(body) else "[[A]]"
    )
    summary = await judge(provider, pairs(30))
    assert (summary.counts.scored, summary.refused, len(provider.bodies)) == (29, 1, 30)
    assert "add credit" in next(iter(summary.errors))


@pytest.mark.parametrize(("count", "paid"), [(3, 0), (2000, 0), (2000, 50)])
async def test_a_402_for_every_row_stops_the_run_and_fails_none(provider, count, paid):
    provider.respond = lambda body: failure(402) if len(provider.bodies) > paid else "[[A]]"
    with pytest.raises(RunStopped, match="credit is used up") as stopped:
        await judge(provider, pairs(count))
    assert (stopped.value.summary.counts.scored, stopped.value.summary.counts.error) == (paid, 0)
    assert len(provider.bodies) <= paid + 64


async def test_one_rows_404_before_the_first_answer_does_not_stop_the_run(provider):
    others_came, was_refused = asyncio.Event(), asyncio.Event()

    async def respond(body):
        if "TRIGGER" in user_text(body):
            await others_came.wait()
            was_refused.set()
            return failure(404, "No endpoints found that support this input")
        others_came.set()
        await was_refused.wait()
        await asyncio.sleep(0.1)
        return longer_wins(body)

    provider.respond = respond
    summary = await judge(provider, with_triggers(40, {0}), max_retries=1)
    assert (summary.counts.scored, summary.counts.error) == (39, 1)


async def test_one_401_among_answers_is_retried(provider):
    provider.respond = lambda b: failure(401) if len(provider.bodies) == 20 else longer_wins(b)
    assert (await judge(provider, pairs(40))).complete


@pytest.mark.parametrize(("text", "most"), [("Not today.", 130), ("Prompt is too long", 1030)])
async def test_a_400_for_every_row_stops_the_run(provider, text, most):
    provider.respond = lambda body: failure(400, text)
    with pytest.raises(RunStopped, match=f"failing every request.*{text}"):
        await judge(provider, pairs(2000), max_tokens=9)
    assert len(provider.bodies) <= most


async def test_options_can_be_corrected_in_a_capped_folder_where_all_was_refused(provider):
    provider.respond = lambda body: failure(400) if body["max_tokens"] > 99 else longer_wins(body)
    options = {"out": "run", "price": "1,1", "max_cost": 9}
    with pytest.raises(RunStopped, match="lower --max-tokens"):
        await judge(provider, pairs(200), **options)
    assert (await judge(provider, pairs(200), max_tokens=99, **options)).complete


async def test_a_parameter_that_other_rows_pass_with_is_not_the_cause(provider):
    provider.respond = on_trigger(lambda: failure(400, "Bad word: temperature"))
    summary = await judge(provider, with_triggers(9, {5}), n_concurrent=1, temperature=0.5)
    assert (summary.counts.scored, summary.refused) == (8, 1)


async def test_a_refused_system_prompt_begins_the_users_turn(provider):
    provider.respond = lambda body: (
        failure(400, "System role not supported")
        if body["messages"][0]["role"] == "system"
        else longer_wins(body)
    )
    summary = await judge(provider, pairs(30), n_concurrent=1)
    assert (summary.counts.scored, len(provider.bodies)) == (30, 31)
    system, user = (message["content"] for message in provider.bodies[0]["messages"])
    joined = [{"role": "user", "content": f"{system}\n\n{user}"}]
    assert joined in [body["messages"] for body in provider.bodies]
    assert any("refuses the system role" in note for note in summary.notes)


def away(provider, fault, *, after, seconds):
    def respond(body):
        is_away = len(provider.times) > after and time.monotonic() < provider.times[after] + seconds
        return fault() if is_away else longer_wins(body)

    provider.respond = respond


@pytest.mark.parametrize("fault", [lambda: failure(503), lambda: RESET, lambda: failure(404)])
async def test_a_server_that_is_away_is_waited_for_without_spending_retries(
    provider, fault, caplog
):
    away(provider, fault, after=20, seconds=2)
    with caplog.at_level(logging.WARNING, "engine"):
        summary = await judge(provider, pairs(300), max_retries=2, wait_for_server=100)
    assert summary.counts.scored == 300
    assert len(provider.bodies) <= 400
    assert "--wait-for-server" in caplog.text
    assert "answering again" in caplog.text


async def test_the_wait_has_an_end(provider):
    away(provider, lambda: failure(502), after=20, seconds=1000)
    with pytest.raises(ServerAway, match="--wait-for-server") as stopped:
        await judge(provider, pairs(300), wait_for_server=1)
    assert (stopped.value.summary.counts.scored, stopped.value.summary.counts.error) == (20, 0)


@pytest.mark.parametrize(
    ("kind", "has_answered", "seconds"),
    [
        ("unreachable", False, 3),
        ("unavailable", False, 3),
        ("starting", False, 300),
        ("unreachable", True, 300),
        ("unauthorized", True, 2),
        ("throttled", False, 300),
    ],
)
def test_how_long_each_kind_of_failure_is_borne(kind, has_answered, seconds):
    health, call, now = Health(300), Retries(10), 0.0
    if has_answered:
        health.answered(-2, -1)
    while not health.is_given_up:
        health.failed(Fault(kind, ""), call, now := now + 0.1)
    assert now == pytest.approx(seconds, abs=0.3)


async def test_rows_that_always_get_a_503_do_not_pass_for_an_outage(provider):
    provider.respond = on_trigger(lambda: failure(503))
    summary = await judge(provider, with_triggers(40, {3, 9, 15}), max_retries=3)
    assert (summary.counts.scored, summary.counts.error, summary.refused) == (37, 3, 0)


async def test_half_of_all_requests_getting_429_does_not_stall_the_run(provider):
    draw = random.Random(0)
    provider.respond = lambda body: failure(429) if draw.random() < 0.5 else longer_wins(body)
    async with Engine() as shared, asyncio.timeout(120):
        run = await shared.start(
            RewardBenchGen(model="openai/m", base_url=provider.url, dataset=pairs(600))
        )
        while run.progress.done < 550:  # the last few are slow, by their backoff
            await asyncio.sleep(0.05)
        run.stop()
    assert run.progress.errors == 0


async def test_a_server_that_queues_gets_fewer_requests_and_none_times_out(provider):
    workers, loads = asyncio.Semaphore(4), []

    async def respond(body):
        loads.append(provider.in_flight)
        async with workers:
            await asyncio.sleep(0.05)
        return longer_wins(body)

    provider.respond = respond
    summary = await judge(provider, pairs(400), n_concurrent=240, timeout=2)
    assert summary.counts.scored == 400
    assert len(provider.bodies) <= 440
    assert max(loads[-20:]) <= 120


@pytest.mark.parametrize(
    "address",
    [
        "http://127.0.0.1:PORT/v1?key=SECRET%2Fvalue",
        "http://127.0.0.1:PORT/v1?v=1&key=SECRET",
        "http://me:SECRET%2Fvalue@127.0.0.1:PORT/v1",
    ],
)
@pytest.mark.parametrize("status", [400, 404])
async def test_a_secret_in_the_address_reaches_no_file_or_message(provider, address, status):
    provider.respond = lambda body: failure(
        status, f"Cannot POST {provider.paths[-1]} as {provider.headers[-1].get('authorization')}"
    )
    provider.url = address.replace("PORT", provider.root.rpartition(":")[2])
    try:
        said = str((await judge(provider, pairs(2), out="run")).errors)
    except RunStopped as stopped:
        said = str(stopped)
    assert "Cannot POST /v1/chat/completions" in said
    said += "".join(path.read_text() for path in Path("run").rglob("*.json*"))
    assert "SECRET" not in said
    assert "bWU6U0VDUkVU" not in said  # the login, as it is sent


@pytest.mark.parametrize(
    "address",
    [
        "http://me:a/SECRET@127.0.0.1:1/v1",
        "http://127.0.0.1:12/SECRET@localhost:1/v1",
        "http://me:SECRET#1@127.0.0.1:1/v1",
        "me:SECRET@127.0.0.1:1/v1",
        "127.0.0.1:1/v1?key=SECRET",
    ],
)
async def test_an_address_that_cannot_be_read_is_refused_without_its_secret(address):
    with pytest.raises(InputError, match="base URL") as refused:
        await Engine().run(RewardBenchGen(model="openai/m", base_url=address, dataset=pairs(1)))
    assert "SECRET" not in str(refused.value)


async def test_a_safety_block_is_unreadable_and_final(provider):
    provider.respond = on_trigger(lambda: failure(400, "Flagged.", code="invalid_prompt"))
    for _ in range(2):
        summary = await judge(provider, with_triggers(5, {2}), out="run")
    asked = [body for body in provider.bodies if user_text(body) != "Say OK."]
    assert (summary.complete, summary.counts.unreadable, len(asked)) == (True, 1, 5)
    assert len(read_jsonl("run/calls.jsonl")) == 5


@pytest.mark.parametrize("n_concurrent", [1, 16])
@pytest.mark.parametrize(
    "block", [(403, BLOCKED_RESOURCE, {}), (400, "No.", {"code": "cyber_policy"})]
)
async def test_a_block_of_the_account_is_never_saved_as_an_answer(provider, block, n_concurrent):
    status, text, fields = block
    provider.respond = lambda body: (
        failure(status, text, **fields) if len(provider.bodies) > 80 else longer_wins(body)
    )
    with pytest.raises(RunStopped, match="account is blocked") as stopped:
        await judge(provider, pairs(400), out="run", n_concurrent=n_concurrent)
    assert text in str(stopped.value)
    provider.respond = longer_wins
    assert (await judge(provider, pairs(400), out="run")).counts.scored == 400


async def test_a_block_that_ends_by_itself_leaves_no_refusal(provider):
    provider.respond = lambda body: (
        failure(400, code="cyber_policy") if 10 < len(provider.bodies) < 25 else longer_wins(body)
    )
    with suppress(RunStopped):
        await judge(provider, pairs(99), out="run", n_concurrent=32)
    assert (await judge(provider, pairs(99), out="run")).counts.scored == 99


@pytest.mark.parametrize("marked", [{0}, {39}, range(10, 40), range(40)])
async def test_rows_that_a_policy_blocks_are_refusals_with_the_servers_message(provider, marked):
    provider.respond = on_trigger(lambda: failure(400, "Too grim.", code="content_filter"))
    summary = await judge(provider, rows := with_triggers(40, marked), out="run")
    assert (summary.counts.unreadable, summary.complete) == (len(marked), True)
    assert any("Too grim." in note for note in summary.notes)
    provider.bodies.clear()
    await judge(provider, rows, out="run")
    assert not provider.bodies
