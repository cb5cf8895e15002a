"""The scripts that stand in for chat models."""

import pytest

from checkers import Judge, RewardBench2Gen, RewardBenchGen
from engine import Engine, InputError, RunStopped
from tests.support import pairs

SUMS = [
    {"id": n, "prompt": f"What is {n} minus 50?", "chosen": f"{n - 50}", "rejected": "It is 999."}
    for n in range(100)
]


async def run(benchmark):
    async with Engine() as engine:
        return await engine.run(benchmark)


async def test_a_careless_judge_goes_by_length():
    careful, careless = [
        (await run(RewardBenchGen(model=f"simulated/{name}", dataset=SUMS))).metrics["accuracy"]
        for name in ("large", "small")
    ]
    assert careless.high < 0.5 < 0.85 < careful.low


async def test_it_picks_among_four_answers():
    rows = [
        {**row, "subset": "Math", "chosen": [row["chosen"]], "rejected": ["997", "998", "999"]}
        for row in SUMS
    ]
    summary = await run(RewardBench2Gen(model="simulated/large", dataset=rows))
    assert summary.subsets["Math"].low > 0.85


@pytest.mark.parametrize("verdict", [{"choices": ["good", "so-so", "bad"]}, {"scale": (0, 5)}])
async def test_it_grades_a_response_in_the_rubrics_own_terms(verdict):
    for column, share in (("chosen", 1), ("rejected", 0)):
        template = f"{{{{ prompt }}}} {{{{ {column} }}}}"
        summary = await run(
            Judge(model="simulated/large", dataset=SUMS, template=template, **verdict)
        )
        assert summary.counts.scored == 100
        assert summary.metrics["score"].value == pytest.approx(share, abs=0.1)


async def test_it_gives_no_verdict_on_anything_but_arithmetic():
    summary = await run(RewardBenchGen(model="simulated/large", dataset=pairs(3)))
    assert summary.counts.unreadable == 3


async def test_a_budget_holds_against_its_price():
    with pytest.raises(RunStopped, match="budget") as stopped:
        await run(RewardBenchGen(model="simulated/large", dataset=SUMS, max_cost=0.15))
    assert 0 < stopped.value.summary.usage.cost <= 0.15


async def test_an_address_is_refused_and_not_ignored(provider):
    with pytest.raises(InputError, match="has no address"):
        await run(RewardBenchGen(model="simulated/large", dataset=SUMS, base_url=provider.url))
