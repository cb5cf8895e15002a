"""The cap on spending holds while a model's real cost is not known."""

import anyio
import pytest

from engine import RunStopped
from tests.support import pairs
from tests.support.judging import judge
from tests.support.provider import CUT, completion
from tests.support.streams import chat_events, streamed


def thinking(provider, tokens, *, is_counted=True):
    """Think for this many tokens, whatever the cap, at $10 a million. Returns the bill."""
    bill = []

    async def respond(body):
        bill.append(tokens / 1e5)
        await anyio.sleep(0.01)
        usage = {"prompt_tokens": 100, "completion_tokens": 5, "total_tokens": 100 + tokens}
        return completion("[[A]]", usage=usage if is_counted else None)

    provider.respond = respond
    return bill


async def stop_at(cap, provider, **options):
    with pytest.raises(RunStopped, match="budget") as stopped:
        await judge(provider, pairs(200), "m", "run", 64, price="0,10", max_cost=cap, **options)
    return str(stopped.value)


@pytest.mark.parametrize(("max_tokens", "tokens"), [(None, 11_500), (None, 32_000), (500, 1900)])
async def test_thinking_that_no_count_shows_stays_within_the_cap(provider, max_tokens, tokens):
    bill = thinking(provider, tokens, is_counted=False)
    for cap in (20, 20, 30):
        assert "no token counts" in await stop_at(cap, provider, max_tokens=max_tokens)
        assert 0 < sum(bill) <= cap


@pytest.mark.parametrize("cap", [0.1, 0.2, 0.5, 1])
async def test_the_first_replies_do_not_pass_the_cap(provider, cap):
    bill = thinking(provider, 9000)
    await stop_at(cap, provider, max_tokens=50)
    assert 0 < sum(bill) <= cap


async def test_calls_that_were_lost_are_charged_what_later_replies_turn_out_to_cost(provider):
    bill = thinking(provider, 9000)
    answer = provider.respond

    async def lose_ten(body):
        reply = await answer(body)
        return CUT if len(bill) <= 10 else reply

    provider.respond = lose_ten
    await judge(provider, pairs(6), "m", "run", 1, price="0,10", max_tokens=50, max_cost=3,
                max_retries=0)  # fmt: skip
    for _ in range(2):
        await stop_at(3, provider, max_tokens=50)
        assert 1.5 < sum(bill) <= 3


@pytest.mark.parametrize("cap", [0.25, 2])
async def test_a_server_that_leaves_counts_out_of_streams_only_does_not_use_up_the_cap(
    provider, cap
):
    provider.respond = lambda body: (
        streamed(chat_events(["[[A]]"], usage=None)) if body.get("stream") else "[[A]]"
    )
    summary = await judge(provider, pairs(40), n_concurrent=64, price="0,10", max_cost=cap)
    assert summary.counts.scored == 40
