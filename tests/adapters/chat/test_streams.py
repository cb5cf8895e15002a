"""Streamed replies: every protocol and client, broken streams, and when the engine streams."""

import asyncio
import os
import random
from contextlib import AsyncExitStack
from importlib import import_module
from urllib.parse import urlsplit

import httpx
import pytest
from aiohttp import web

from adapters.chat.openai import OpenAICodec
from adapters.chat.streams import STREAM_FORMATS
from engine import ChatBenchmark, Engine, Item, Message, Outcome, Provider
from engine.calls.streams import EventReader
from tests.support import need
from tests.support.provider import failure
from tests.support.streams import (
    USAGE,
    chat_events,
    chunk,
    event,
    message_events,
    relay,
    response_events,
    streamed,
    typed,
)

PIECES = ["It ", "is 4", " é\u2028", "😀", "\n\ndata: [DONE]\n\n"]
EVENTS = {"openai": chat_events, "anthropic": message_events, "openai-responses": response_events}


class Ask(ChatBenchmark, kw_only=True, frozen=True):
    count: int = 1

    async def items(self, data):
        for number in range(self.count):
            yield Item(str(number), number)

    async def evaluate(self, item, ports):
        request = self.request([Message("user", "Count to five.")], max_tokens=4000)
        return Outcome(detail={"reply": await ports.complete(request)})


async def ask(url, api="openai", engine=None, client=None, **options):
    providers = {"p": Provider(api=api, base_url=None if client else url, client=client)}
    async with (
        Engine(1, providers=providers, **engine or {}) as opened,
        opened.stream(Ask(model="p/m", **options)) as results,
    ):
        return [result async for result in results]


def was_streamed(provider):
    return [body.get("stream", False) for body in provider.bodies]


@pytest.mark.parametrize("api", EVENTS)
@pytest.mark.parametrize("through", ["built-in", "httpx", "sdk"])
async def test_a_stream_gives_the_reply_and_its_usage(provider, api, through):
    provider.respond = lambda body: streamed(EVENTS[api](PIECES, thoughts=["Hm, ", "5?"]))
    async with AsyncExitStack() as stack:
        extra, enter = {}, stack.enter_async_context
        if through == "httpx":
            extra["engine"] = {"http_client": await enter(httpx.AsyncClient())}
        if through == "sdk":
            extra["client"] = await enter(sdk_client(api, provider))
        [result] = await ask(provider.url, api, **extra)
    assert (result.error, was_streamed(provider)) == (None, [True])
    assert result.detail["reply"]["text"] == "".join(PIECES)
    assert result.detail["reply"]["reasoning"] == ("" if "responses" in api else "Hm, 5?")
    assert (result.usage.input_tokens, result.usage.output_tokens) == (100, 10)


def sdk_client(api, provider):
    if api == "anthropic":
        return import_module("anthropic").AsyncAnthropic(base_url=provider.root, api_key="k")
    return import_module("openai").AsyncOpenAI(base_url=provider.url, api_key="k")


async def test_the_vendors_sdks_read_the_same_from_these_events(provider):
    asked = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "?"}]}
    provider.respond = lambda body: streamed(chat_events(PIECES))
    async with (
        sdk_client("openai", provider) as client,
        client.chat.completions.stream(**asked) as stream,
    ):
        assert (await stream.get_final_completion()).choices[0].message.content == "".join(PIECES)
    provider.respond = lambda body: streamed(message_events(PIECES, thoughts=["Hm"]))
    async with (
        sdk_client("anthropic", provider) as client,
        client.messages.stream(**asked) as stream,
    ):
        message = await stream.get_final_message()
    assert (message.content[1].text, message.usage.input_tokens) == ("".join(PIECES), 100)


SPELLINGS = {
    "plain": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "no space": lambda text: text.replace("\ndata: ", "\ndata:"),
    "comments": lambda text: ": PROCESSING\n\n" + text.replace("}\n\n", "}\n\n: still here\n\n"),
    "byte order mark": lambda text: "\ufeff" + text,
    "several lines": lambda text: text.replace(', "choices"', ',\ndata: "choices"'),
    "no last blank line": lambda text: text.removesuffix("\n\ndata: [DONE]\n\n"),
}


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
def test_events_are_read_however_they_are_spelt_and_split(spell):
    pieces = [*PIECES * 60, "\ud83d", "\ude00"]  # one character, in two events
    sent, draw = spell("".join(chat_events(pieces))).encode(), random.Random(0)
    reader = EventReader(STREAM_FORMATS["completions"])
    while sent:
        reader.feed(sent[: (size := draw.randint(1, 300))])
        sent = sent[size:]
    completion = OpenAICodec("m", newer_cap_field=False).decode(reader.finish())
    assert (completion.text, completion.usage.output_tokens) == ("".join(PIECES) * 60 + "😀", 10)


@pytest.mark.parametrize(
    ("api", "broken"),
    [
        ("openai", chat_events(PIECES)[:3]),
        ("openai", [*chat_events(PIECES)[:3], event("[DONE]")]),
        ("openai", [event('{"choices": [{"del'), *chat_events(PIECES)]),
        ("openai", [*chat_events(PIECES)[:3], event({"error": {"message": "oom", "code": 500}})]),
        ("openai", [chunk({"content": "4"}, "error", error={"code": 502, "message": "upstream"})]),
        ("anthropic", message_events(PIECES)[:-3]),
        (
            "anthropic",
            [*message_events(PIECES)[:6], typed("error", error={"type": "overloaded_error"})],
        ),
        ("openai-responses", response_events(PIECES)[:-1]),
        ("openai-responses", [typed("error", code="server_error", message="sorry")]),
    ],
)
@pytest.mark.virtual_time
async def test_part_of_a_reply_is_never_taken_for_the_whole(provider, api, broken):
    replies = [broken, EVENTS[api](["whole"])]
    provider.respond = lambda body: streamed(replies.pop(0))
    [result] = await ask(provider.url, api, stream=True)
    assert (result.detail["reply"]["text"], len(provider.bodies)) == ("whole", 2)


@pytest.mark.virtual_time
async def test_the_timeout_is_on_silence_and_pings_do_not_renew_it(provider):
    provider.respond = lambda body: streamed(chat_events(["."] * 50), pause=0.05)
    [result] = await ask(provider.url, timeout=2, max_retries=0)
    assert result.detail["reply"]["text"] == "." * 50
    provider.respond = lambda body: streamed([typed("ping"), ": alive\n\n"] * 9999, pause=0.02)
    [result] = await ask(provider.url, "anthropic", timeout=0.3, max_retries=0)
    assert "no reply within 0.3 s" in result.error


EMPTY = {
    "openai": chunk({"content": ""}),
    "anthropic": typed("content_block_delta", index=0, delta={"type": "text_delta", "text": ""}),
    "openai-responses": typed("response.output_text.delta", delta=""),
}


@pytest.mark.virtual_time
@pytest.mark.parametrize("api", EVENTS)
async def test_only_events_with_words_renew_the_timeout(provider, api):
    whole = EVENTS[api](["."] * 10)
    sparse = [each for one in whole for each in (EMPTY[api], one)]
    provider.respond = lambda body: streamed(sparse, pause=3)
    [result] = await ask(provider.url, api, timeout=60, max_retries=0)
    assert result.detail["reply"]["text"] == "." * 10
    provider.respond = lambda body: streamed(whole[:8] + [EMPTY[api]] * 100 + whole[8:], pause=3)
    [result] = await ask(provider.url, api, timeout=60, max_retries=0)
    assert "no reply within 60 s" in result.error


BLOCKED = {"code": "invalid_prompt", "message": "Flagged."}


@pytest.mark.parametrize(
    ("before", "usage", "cost"),
    [
        ([], {"input_tokens": 100, "output_tokens": 900}, None),
        ([typed("response.output_text.delta", delta="It")], None, None),
        ([typed("response.output_item.added", item={"type": "reasoning"})], None, None),
    ],
)
async def test_a_response_that_is_blocked_midway_is_not_free(provider, before, usage, cost):
    failed = {"status": "failed", "error": BLOCKED, "output": [], "usage": usage}
    events = [response_events([])[0], *before, typed("response.failed", response=failed)]
    provider.respond = lambda body: streamed(events)
    [result] = await ask(provider.url, "openai-responses", price="1,10")
    assert (result.detail["reply"]["finish"], result.usage.cost) == ("refusal", cost)


@pytest.mark.parametrize(("max_tokens", "expected"), [(None, [True]), (100, [False, True])])
@pytest.mark.virtual_time
async def test_a_long_reply_passes_a_proxy_that_cuts_silent_connections(
    provider, max_tokens, expected
):
    async def slowly(body):
        if body.get("stream"):
            return streamed(chat_events(["."] * 40), pause=0.05)
        return await asyncio.sleep(600)

    provider.respond = slowly
    async with relay(urlsplit(provider.url).port, silence=1.5) as (port, _):
        [result] = await ask(f"http://127.0.0.1:{port}/v1", max_tokens=max_tokens)
    assert (result.detail["reply"]["text"], was_streamed(provider)) == ("." * 40, expected)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, True),
        ({"max_tokens": 5}, False),
        ({"max_tokens": 5, "stream": True}, True),
        ({"stream": False}, False),
    ],
)
async def test_plain_json_answers_any_request(provider, options, expected):
    provider.respond = lambda body: "x" * 50_000
    [result] = await ask(provider.url, **options)
    assert (len(result.detail["reply"]["text"]), was_streamed(provider)) == (50_000, [expected])


@pytest.mark.virtual_time
async def test_a_connection_that_is_held_open_after_the_last_event_is_not_waited_for(provider):
    provider.respond = lambda body: streamed(["".join(chat_events(["4"]))], pause=600)
    [result] = await ask(provider.url)
    assert (result.detail["reply"]["text"], len(provider.bodies)) == ("4", 1)


async def test_a_server_that_refuses_streams_is_asked_once(provider):
    refusal = "Your organization must be verified to stream this model."
    provider.respond = lambda body: (
        failure(400, refusal, param="stream") if body.get("stream") else "4"
    )
    assert [result.error for result in await ask(provider.url, count=3)] == [None] * 3
    assert was_streamed(provider) == [True, False, False, False]


async def test_a_server_that_refuses_only_the_usage_option_still_streams(provider):
    def respond(body):
        if "stream_options" in body:
            return failure(422, "body.stream_options: Extra inputs are not permitted")
        return streamed(chat_events(["4"]))

    provider.respond = respond
    assert [result.error for result in await ask(provider.url, count=2)] == [None] * 2
    assert was_streamed(provider) == [True] * 3


async def test_a_refusal_that_only_quotes_the_word_changes_nothing(provider):
    replies = [failure(400, "too long: 'a mountain stream'") for _ in range(2)]
    provider.respond = lambda body: replies.pop() if replies else "4"
    assert [result.status for result in await ask(provider.url, count=2)] == ["error", "scored"]
    assert was_streamed(provider) == [True, False, True]


async def test_streams_without_usage_are_given_up(provider):
    provider.respond = lambda body: (
        streamed(chat_events(["4"], usage=None)) if body.get("stream") else "4"
    )
    results = await ask(provider.url, count=3, price="1,1")
    assert [result.usage.cost for result in results] == [None, 0.00011, 0.00011]


@pytest.mark.parametrize("api", EVENTS)
async def test_a_real_servers_stream_gives_a_reply_and_its_usage(api):
    """The words may differ between two requests, as its arithmetic depends on its cache."""
    root = need(
        os.environ.get("ENGINE_TEST_SERVER"), "set ENGINE_TEST_SERVER to a llama.cpp server"
    )
    options = {"max_tokens": 8, "temperature": 0.0}
    [whole], [events] = [
        await ask(f"{root}/v1", api, stream=way, **options) for way in (False, True)
    ]
    assert len(events.detail["reply"]["text"].split()) > 1
    assert events.usage.input_tokens == whole.usage.input_tokens
    assert 1 < events.usage.output_tokens <= 8


@pytest.mark.parametrize(
    "thinking",
    [
        {"reasoning": "Or 5?"},
        {"reasoning_text": "Or 5?"},
        {"thinking": "Or 5?"},
        {"reasoning_details": [{"type": "reasoning.text", "text": "Or 5?"}]},
        {"reasoning": "Or 5?", "reasoning_details": [{"type": "reasoning.text", "text": "Or 5?"}]},
        {"reasoning_content": {"text": "Or 5?"}},
        {"content": [{"type": "text", "text": "Or 5?", "thought": True}]},
        {"content": [{"type": "reasoning", "text": "Or 5?"}]},
        {"content": [{"type": "thinking", "thinking": "Or 5?"}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Or 5?"}]}]},
    ],
)
def test_reasoning_stays_out_of_a_streamed_answer(thinking):
    reader = EventReader(STREAM_FORMATS["completions"])
    for each in [chunk(thinking), chunk(thinking), *chat_events([[{"text": "It is "}], "4"])]:
        reader.feed(each.encode())
    completion = OpenAICodec("m", newer_cap_field=False).decode(reader.finish())
    assert (completion.text, completion.reasoning) == ("It is 4", "Or 5?" * 2)


@pytest.mark.parametrize(
    "last",
    [
        event({"choices": [{"delta": {}, "finish_reason": "stop", "usage": USAGE}]}),
        chunk({}, "stop", x_groq={"id": "r", "usage": USAGE}),
    ],
    ids=["Moonshot", "Groq"],
)
async def test_usage_is_found_where_a_vendor_streams_it(provider, last):
    provider.respond = lambda body: streamed([chunk({"content": "4"}), last, event("[DONE]")])
    [result] = await ask(provider.url, price="1,1")
    assert result.usage.cost == 0.00011


@pytest.mark.parametrize("api", EVENTS)
@pytest.mark.parametrize("text", ["error: no such role", event({"detail": "no such role"})])
async def test_an_error_status_counts_though_its_body_looks_like_events(provider, api, text):
    provider.respond = lambda body: web.Response(status=400, text=text)
    [result] = await ask(provider.url, api, max_retries=1)
    assert (result.refused, len(provider.bodies)) == (True, 1)
    assert "no such role" in result.error


async def test_a_gateways_word_upstream_does_not_turn_streaming_off(provider):
    replies = [failure(400, "upstream error: the request failed")]
    provider.respond = lambda body: replies.pop() if replies else "4"
    await ask(provider.url, count=2)
    assert was_streamed(provider) == [True, True]


async def test_one_stream_that_ends_before_its_usage_does_not_turn_streaming_off(provider):
    replies = [chat_events(["4"]), chat_events(["4"])[:-2], chat_events(["4"])]
    provider.respond = lambda body: streamed(replies.pop()) if body.get("stream") else "4"
    await ask(provider.url, count=3)
    assert was_streamed(provider) == [True] * 3


async def test_pings_renew_the_timeout_while_claude_thinks_unseen(provider):
    start, *rest = message_events(["5"])
    provider.respond = lambda body: streamed([start, *[typed("ping")] * 40, *rest], pause=0.02)
    [result] = await ask(provider.url, "anthropic", timeout=0.5)
    assert (result.detail["reply"]["text"], len(provider.bodies)) == ("5", 1)


@pytest.mark.parametrize("rest", [{}, {"output": []}])
async def test_a_last_event_may_leave_out_the_items_that_came_before(provider, rest):
    item = {"type": "message", "content": [{"type": "output_text", "text": "5"}]}
    events = [
        typed("response.output_item.done", item=item),
        typed("response.completed", response={"status": "completed", **rest}),
    ]
    provider.respond = lambda body: streamed(events)
    [result] = await ask(provider.url, "openai-responses")
    assert result.detail["reply"]["text"] == "5"


@pytest.mark.parametrize("is_streamed", [False, True])
async def test_log_probabilities_in_togethers_lists(provider, is_streamed):
    listed = {"tokens": ["A"], "token_logprobs": [-0.5], "top_logprobs": [{"A": -0.5, "B": -1.0}]}
    said = {"content": "A"}
    whole = {
        "choices": [{"message": said, "delta": said, "finish_reason": "eos", "logprobs": listed}]
    }
    provider.respond = lambda body: streamed([event(whole)]) if is_streamed else whole
    [result] = await ask(provider.url)
    assert result.detail["reply"]["logprobs"][0]["top"] == {"A": -0.5, "B": -1.0}


@pytest.mark.parametrize("api", EVENTS)
async def test_a_stream_that_was_not_asked_for_is_read(provider, api):
    provider.respond = lambda body: streamed(EVENTS[api](["5"]))
    [result] = await ask(provider.url, api, stream=False)
    assert (result.detail["reply"]["text"], len(provider.bodies)) == ("5", 1)
