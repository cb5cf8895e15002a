"""Limits, fairness, laziness and cancellation, through the public interface."""

import asyncio
import itertools
import random
from collections import Counter
from pathlib import Path

import anyio
import pytest

from checkers import RewardBench, RewardBenchGen
from engine import Completion, Engine, InputError, Provider, RunStopped
from tests.support import pairs, read_jsonl
from tests.support import provider as loopback


class Meter:
    def __init__(self):
        self.now = self.most = 0


class Model:
    """Answers after a few turns of the loop, so that no test waits on a clock."""

    def __init__(self, meter=None, seed=0, gate=None):
        self.meter, self.draw, self.gate = meter or Meter(), random.Random(seed), gate
        self.answered = 0

    async def complete(self, request):
        self.meter.now += 1
        self.meter.most = max(self.meter.most, self.meter.now)
        try:
            for _ in range(self.draw.randint(1, 6)):
                await anyio.sleep(0)
            if self.gate:
                await self.gate.wait()
        finally:
            self.meter.now -= 1
        self.answered += 1
        return Completion("[[A]]")


def endless(pulled):
    for number in itertools.count():
        pulled.append(number)
        yield pairs(1, number)[0]


@pytest.mark.parametrize("seed", range(25))
async def test_limits_hold_and_every_item_lands_once_under_cancellation(seed):
    draw, meter = random.Random(seed), Meter()
    limit = draw.randint(1, 12)

    async def finish_by_fits(engine, name):
        count, votes = draw.randint(1, 60), draw.choice([1, 3])
        model = Model(meter, seed)
        benchmark = RewardBenchGen(model=model, dataset=pairs(count), votes=votes)
        for _ in range(draw.randint(0, 3)):
            task, moment = asyncio.create_task(engine.run(benchmark, name)), draw.randint(0, count)
            moment += model.answered
            while model.answered < moment and not task.done():
                await anyio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
        assert (await engine.run(benchmark, name)).counts.scored == count
        landed = Counter(result["id"] for result in read_jsonl(f"{name}/results.jsonl"))
        assert landed == Counter(f"s/{n}" for n in range(count))
        assert model.answered == count * votes

    async with Engine(limit) as engine:
        await asyncio.gather(
            *(finish_by_fits(engine, f"run{n}") for n in range(draw.randint(1, 3)))
        )
        assert meter.most <= limit
        # No slot has leaked: a last run can still fill them all.
        gate, meter = anyio.Event(), Meter()
        last = asyncio.create_task(
            engine.run(RewardBenchGen(model=Model(meter, gate=gate), dataset=pairs(30)))
        )
        while meter.now < limit:
            await anyio.sleep(0.001)
        gate.set()
        await last


async def test_a_late_small_run_gets_its_turn_beside_an_endless_ensemble():
    busy, late = Model(), Model()

    async def drain(results):
        async for _ in results:
            pass

    async with (
        Engine(8) as engine,
        engine.stream(RewardBenchGen(model=busy, dataset=endless([]), votes=9)) as big,
    ):
        reader = asyncio.create_task(drain(big))
        async with engine.stream(RewardBenchGen(model=late, dataset=pairs(400))) as small:
            # From its first result to its last: it wants no slot while it opens and closes.
            first, *_, last = [busy.answered async for _ in small]
        assert last - first < 3 * late.answered  # by turns; by queue length it is 9 times
        reader.cancel()


@pytest.mark.virtual_time
async def test_a_hanging_or_throttled_provider_holds_up_no_other(provider):
    with loopback.Provider() as hanging, loopback.Provider(lambda b: loopback.failure(429)) as full:
        hanging.delay = 170
        servers = {"hanging": hanging, "full": full, "well": provider}
        providers = {name: Provider(base_url=server.url) for name, server in servers.items()}
        async with (
            Engine(9, providers=providers) as engine,
            engine.stream(RewardBenchGen(model="full/m", dataset=pairs(99))),
            engine.stream(RewardBenchGen(model="hanging/m", dataset=pairs(99))),
        ):
            summary = await engine.run(RewardBenchGen(model="well/m", dataset=pairs(200)))
        assert summary.counts.scored == 200
        assert hanging.bodies


@pytest.mark.virtual_time
async def test_a_providers_own_limit_holds_across_runs(provider):
    provider.delay = 0.01
    providers = {"mine": Provider(base_url=provider.url, n_concurrent=3)}
    async with Engine(providers=providers) as engine:
        runs = [RewardBenchGen(model=f"mine/{name}", dataset=pairs(30)) for name in "ab"]
        await asyncio.gather(*map(engine.run, runs))
    assert provider.most_in_flight == 3


@pytest.mark.virtual_time
async def test_a_slow_reader_slows_intake_and_leaving_ends_the_run():
    pulled, model = [], Model()
    async with Engine(4) as engine:
        async with engine.stream(RewardBenchGen(model=model, dataset=endless(pulled))) as results:
            for _ in range(10):
                await anext(results)
            await anyio.sleep(0.2)
            assert len(pulled) <= 10 + 3 * 4
        answered = model.answered
        await anyio.sleep(0.05)
    assert (model.answered, model.meter.now) == (answered, 0)
    assert not list(Path().iterdir())


async def test_results_flow_while_an_async_source_is_waiting():
    queue = asyncio.Queue()

    async def rows():
        while row := await queue.get():
            yield row

    async with (
        Engine() as engine,
        engine.stream(RewardBenchGen(model=Model(), dataset=rows())) as results,
    ):
        for row in pairs(3):
            queue.put_nowait(row)
            assert (await anext(results)).id == f"s/{row['id']}"


async def test_a_bad_row_in_a_stream_is_raised_after_the_results_before_it():
    rows, seen = iter([*pairs(3), {"prompt": "?"}]), []
    async with (
        Engine() as engine,
        engine.stream(RewardBenchGen(model=Model(), dataset=rows)) as results,
    ):
        with pytest.raises(InputError, match=r"row 4: .*`chosen`"):
            async for result in results:
                seen.append(result.id)
    assert sorted(seen) == ["s/0", "s/1", "s/2"]


async def test_the_readers_own_exception_comes_out_as_itself():
    with pytest.raises(KeyError):
        async with (
            Engine() as engine,
            engine.stream(RewardBenchGen(model=Model(), dataset=pairs(99))),
        ):
            raise KeyError


async def test_a_stream_with_a_folder_gives_earlier_results_too():
    model = Model()
    async with Engine() as engine:
        await engine.run(RewardBenchGen(model=model, dataset=pairs(3)), "run")
        async with engine.stream(RewardBenchGen(model=model, dataset=pairs(5)), "run") as results:
            assert len([result async for result in results]) == model.answered == 5


async def test_one_runs_stop_leaves_the_others_going(provider):
    provider.respond = lambda b: loopback.failure(404) if b["model"] == "gone" else "[[A]]"
    async with Engine() as engine:
        runs = [
            RewardBenchGen(model=f"openai/{m}", dataset=pairs(200), base_url=provider.url)
            for m in ("gone", "m")
        ]
        stopped, done = await asyncio.gather(*map(engine.run, runs), return_exceptions=True)
    assert isinstance(stopped, RunStopped)
    assert done.counts.scored == 200


async def test_a_callers_reward_model_that_fails_costs_only_that_item():
    class Fragile:
        async def score(self, messages):
            if messages[0].content == "Question 1?":
                raise ZeroDivisionError("oops")
            return (
                float("nan") if messages[0].content == "Question 2?" else len(messages[-1].content)
            )

    async with Engine() as engine:
        summary = await engine.run(RewardBench(model=Fragile(), dataset=iter(pairs(5))))
    assert (summary.counts.scored, summary.counts.error) == (3, 2)
    assert "ZeroDivisionError: oops" in summary.errors
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"limit": 0}, "`limit` cannot be 0"),
        ({"model": ["openai/a", "openai/b"]}, "odd number"),
        ({"model": "opnai/gpt"}, "did you mean `openai/gpt`"),
        ({"model": "openai/m"}, "set OPENAI_API_KEY"),
        ({"model": object()}, "async def complete"),
        ({"model": "openai/m", "base_url": "localhost:8000"}, "http://HOST"),
        ({"dataset": []}, "no rows"),
    ],
)
async def test_bad_arguments_are_refused_before_a_folder_is_made(options, message):
    with pytest.raises(InputError, match=message):
        await Engine().run(
            RewardBenchGen(**{"model": Model(), "dataset": pairs(1), **options}), "run"
        )
    assert not Path("run").exists()
