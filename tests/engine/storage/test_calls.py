"""Saved replies are found by what was asked, and each goes to one item."""

import random
from itertools import count

import pytest

from checkers import Generate, RewardBenchGen
from engine import Engine
from tests.support import read_jsonl

pytestmark = pytest.mark.anyio


async def run(kind, provider, rows, out="run", **options):
    provider.bodies.clear()
    async with Engine() as engine:
        await engine.run(kind(model="m", base_url=provider.url, dataset=rows, **options), out)
    latest = {(r["id"], r["attempt"]): r for r in read_jsonl(f"{out}/results.jsonl")}
    return [latest[item["id"], item["attempt"]] for item in read_jsonl(f"{out}/items.jsonl")]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("has_ids", [False, True])
async def test_moving_rows_pays_only_for_new_ones_and_equal_rows_stay_apart(
    provider, seed, has_ids
):
    draw, numbers = random.Random(seed), count()
    provider.respond = lambda body: f"{body['messages'][-1]['content']}:{next(numbers)}"
    prompts, most = [f"Q{draw.randrange(6)}" for _ in range(10)], {}
    for _ in range(6):
        rows = [{"prompt": p} | ({"id": n} if has_ids else {}) for n, p in enumerate(prompts)]
        results = await run(Generate, provider, rows, samples=2)
        responses = [result["detail"]["response"] for result in results]
        assert [text.partition(":")[0] for text in responses[::2]] == prompts
        assert len(set(responses)) == len(responses)
        new = sum(max(prompts.count(p) - most.get(p, 0), 0) for p in set(prompts))
        assert len(provider.bodies) == 2 * new
        most |= {p: max(prompts.count(p), most.get(p, 0)) for p in prompts}
        del prompts[draw.randrange(len(prompts))]
        prompts += [f"Q{draw.randrange(9)}" for _ in range(2)]
        draw.shuffle(prompts)


@pytest.mark.parametrize("options", [{}, {"shuffle": True, "limit": 12}])
async def test_a_row_with_no_id_keeps_its_draws_when_it_moves(provider, options):
    provider.respond = lambda body: "[[A]]"
    rows = [{"prompt": f"Q{n}", "chosen": "Yes", "rejected": "No"} for n in range(30)]
    first = await run(RewardBenchGen, provider, rows, **options)
    second = await run(RewardBenchGen, provider, rows[::-1], **options)
    assert [r["score"] for r in second] == [r["score"] for r in first][::-1]
    assert 0 < sum(r["score"] for r in first) < len(first) and not provider.bodies


async def test_another_runs_replies_are_found_wherever_their_rows_are(provider):
    rows = [{"prompt": f"Q{n}", "chosen": "Yes", "rejected": "No"} for n in range(5)]
    await run(RewardBenchGen, provider, rows[1:])
    await run(RewardBenchGen, provider, rows, "new", reuse="run")
    assert len(provider.bodies) == 1


async def test_a_row_that_was_left_out_for_a_while_does_not_share_its_reply(provider):
    numbers = count()
    provider.respond = lambda body: str(next(numbers))
    a, b = ({"id": name, "prompt": "Q"} for name in "ab")
    await run(Generate, provider, [a])
    await run(Generate, provider, [b])
    results = await run(Generate, provider, [a, b])
    assert [result["detail"]["response"] for result in results] == ["1", "0"]
