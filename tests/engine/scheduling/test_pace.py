"""The adaptive pace against simulated servers, in virtual time."""

import heapq
import random

import pytest

from engine.calls.faults import seconds_until
from engine.scheduling.adaptive_rate import AdaptiveRate
from engine.scheduling.concurrency import ConcurrencyLimit


def bucket(rate, burst):
    level, last = burst, 0.0

    def admits(now):
        nonlocal level, last
        level, last = min(burst, level + (now - last) * rate), now
        admitted = level >= 1
        level -= admitted
        return admitted

    return admits


def windows(rate, length):
    used = {}

    def admits(now):
        window = int(now / length)
        used[window] = used.get(window, 0) + 1
        return used[window] <= rate * length

    return admits


def simulate(admits, seconds, fastest=2000, lag=0.0):
    """A client that always has work, and hears of a refusal about `lag` seconds after sending.

    Returns how many requests were accepted and refused.
    """
    pace, now, accepted, refused = AdaptiveRate(), 0.0, 0, 0
    on_their_way, draw = [], random.Random(0)
    while (turn := max(now + 1 / fastest, pace.ready_at)) < seconds:
        if on_their_way and on_their_way[0][0] <= turn:
            pace.refused(*heapq.heappop(on_their_way))
            continue
        pace.take(now := turn)
        if admits(now):
            accepted += 1
            pace.answered()
        else:
            refused += 1
            heapq.heappush(on_their_way, (now + lag * draw.uniform(0.7, 1.3), pace.sent, now))
    return accepted, refused


@pytest.mark.parametrize(("rate", "lag"), [(5, 0), (20, 0), (200, 0), (20, 0.04), (200, 0.04)])
@pytest.mark.parametrize(
    "server",
    [
        lambda rate: bucket(rate, rate),
        lambda rate: bucket(rate, 2 + rate / 10),
        lambda rate: bucket(rate, rate * 20),
        lambda rate: windows(rate, 1),
        lambda rate: windows(rate, 10),
        lambda rate: windows(rate, 60),
    ],
    ids=["bucket", "small bucket", "large bucket", "1 s", "10 s", "60 s"],
)
def test_a_hidden_quota_is_used_and_rarely_exceeded(server, rate, lag):
    accepted, refused = simulate(server(rate), 240, 500 if lag else 2000, lag)
    assert accepted >= 0.9 * rate * 240
    assert refused <= 0.1 * (accepted + refused)


@pytest.mark.parametrize("lag", [0, 0.04])
@pytest.mark.parametrize("share", [0.01, 0.05, 0.25, 0.5, 0.7, 0.8])
def test_refusals_that_have_nothing_to_do_with_pace_do_not_collapse_it(share, lag):
    draws = map(random.Random, range(10))
    sent = [sum(simulate(lambda now, d=d: d.random() > share, 120, 100, lag)) for d in draws]
    assert sum(sent) >= 0.7 * 10 * 100 * 120


@pytest.mark.parametrize(
    "is_shut",
    [
        lambda now: now < 20,
        lambda now: 0.2 < now < 20,
        lambda now: 10 < now < 30,
        lambda now: now < 10 or 15 < now < 30,
    ],
    ids=["at once", "nearly at once", "midway", "twice"],
)
def test_the_pace_recovers_from_a_time_in_which_everything_was_refused(is_shut):
    accepted, refused = simulate(lambda now: not is_shut(now), 150, fastest=100)
    assert accepted >= 50 * 100
    assert refused <= 60


def test_the_pace_follows_a_quota_that_falls():
    wide, tight = bucket(200, 200), bucket(50, 50)
    accepted, refused = simulate(lambda now: wide(now) if now < 30 else tight(now), 90, 500)
    assert accepted >= 0.9 * (200 * 30 + 50 * 60)
    assert refused <= 0.1 * (accepted + refused)


def serve(workers, seconds_each, timeout, seconds, wanted=500):
    """Returns the replies a second, and the longest wait, in the second half of the time."""
    limit, free, flying, now, waits = ConcurrencyLimit(), [0.0] * workers, [], 0.0, []
    while now < seconds:
        while len(flying) < min(wanted, limit.limit):
            heapq.heappush(free, done := max(heapq.heappop(free), now) + seconds_each())
            heapq.heappush(flying, (done, now))
        now, sent_at = flying[0]
        limit.answered(now - sent_at, now, len(flying), timeout)
        heapq.heappop(flying)
        waits += [now - sent_at] * (now > seconds / 2)
    return len(waits) / (seconds / 2), max(waits)


@pytest.mark.parametrize(
    ("workers", "each", "timeout"), [(8, 0.25, 10), (8, 2, 10), (1, 30, 600), (64, 3, 10)]
)
def test_a_server_that_queues_is_kept_busy_and_within_the_timeout(workers, each, timeout):
    draw = random.Random(0)
    rate, longest = serve(workers, lambda: each * draw.uniform(0.5, 1.5), timeout, 100 * timeout)
    assert rate >= 0.95 * workers / each
    assert longest < timeout


@pytest.mark.parametrize(("spread", "timeout"), [(0.0, 600), (0.95, 600), (0.95, 100)])
def test_a_server_that_is_only_slow_keeps_its_load(spread, timeout):
    """A streamed reply may take longer than the timeout."""
    draw = random.Random(0)
    rate, _ = serve(500, lambda: 300 * draw.uniform(1 - spread, 1 + spread), timeout, 12_000)
    assert rate >= 0.95 * 500 / 300


def test_the_pace_recovers_when_the_quota_is_lifted():
    tight = bucket(10, 10)
    accepted, _ = simulate(lambda now: now > 30 or tight(now), 60, fastest=500)
    assert accepted > 10 * 500


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("1.5", 1.5),
        ("12ms", 0.012),
        ("6m0s", 360),
        ("Wed, 21 Oct 2015 07:28:00 GMT", 0),
        ("2015-10-21T07:28:00Z", 0),
        ("1445412480", 0),
        ("soon", None),
        ("nan", None),
        ("", None),
    ],
)
def test_each_way_of_writing_a_wait(text, seconds):
    assert seconds_until(text) == seconds
