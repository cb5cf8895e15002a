"""An engine outlives its runs, a run outlives its threads, and what is opened once is shared."""

import asyncio
import json
import os
import random
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import anyio
import pytest

from checkers import RewardBenchGen
from engine import Engine, EngineError, InputError, ItemError, Needs, Outcome, RunStopped
from engine.calls.billing import BudgetReached
from engine.scheduling.gpus import GpuPool
from tests.support import pairs, read_jsonl, write_jsonl
from tests.support.judging import first
from tests.support.probes import Probe, Weights
from tests.support.provider import failure

STEPS = ["needs", "items", "evaluate", "summarize", "write_files"]


@pytest.fixture
def weights(monkeypatch):
    return Weights(monkeypatch)


async def until(condition):
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.002)


def judge(provider, rows, model="openai/m", **options):
    return RewardBenchGen(model=model, base_url=provider.url, dataset=rows, **options)


def open_files():
    return len(os.listdir("/dev/fd"))  # noqa: PTH208


async def test_a_hundred_runs_at_once_end_and_take_none_of_the_hosts_threads(provider):
    write_jsonl("pairs.jsonl", pairs(4))
    hosts = anyio.to_thread.current_default_thread_limiter()
    hosts.total_tokens = 1
    async with hosts, Engine() as engine:
        runs = [engine.run(judge(provider, "pairs.jsonl", seed=n), f"{n}") for n in range(100)]
        summaries = await asyncio.gather(*runs)
    assert [summary.counts.scored for summary in summaries] == [4] * 100


async def end_by(how, engine, benchmark, out, moment):
    if how == "stop":
        run = await engine.start(benchmark, out)
        await moment.wait()
        run.stop()
        await run.wait()
        return
    scope, timeout = anyio.CancelScope(), asyncio.timeout(None)

    async def work():
        with scope, suppress(TimeoutError):
            async with timeout:
                await engine.run(benchmark, out)

    task = asyncio.create_task(work())
    await moment.wait()
    if how == "scope":
        scope.cancel()
    elif how == "timeout" and not task.done():
        timeout.reschedule(0)
    while how in ("once", "repeatedly") and task.cancel() and how == "repeatedly":
        await asyncio.sleep(0.001)
    await asyncio.wait([task])
    assert task.cancelled() or task.result() is None


@pytest.mark.parametrize("seed", range(2))
async def test_cancelling_at_any_point_leaves_no_thread_lock_or_false_summary(seed):
    loop, inside, reached = asyncio.get_running_loop(), Counter(), Counter()

    async def cancel_then_resume(engine, number):
        draw, moment, out = random.Random(f"{seed} {number}"), asyncio.Event(), Path(f"{number}")
        step, count, lag = draw.choice(STEPS), draw.randint(1, 9), draw.random() / 200
        how = draw.choice(["once", "repeatedly", "scope", "timeout", "stop"])

        def on(now):
            if now == step:
                reached[step] += 1
                # The lag reaches the steps that have no hook, such as opening the folder.
                loop.call_soon_threadsafe(loop.call_later, lag, moment.set)
                if now not in ("items", "evaluate"):
                    inside[number] += 1
                    time.sleep(0.01)
                    inside[number] -= 1

        await end_by(how, engine, Probe(count=count, on=on), out, moment)
        assert not inside[number]
        if (out / "summary.json").exists():
            counts = json.loads((out / "summary.json").read_text())["counts"]
            assert counts["planned"] == count
            assert counts["scored"] == len(read_jsonl(out / "results.jsonl"))
        assert (await engine.run(Probe(count=count), out)).counts.scored == count
        assert len(read_jsonl(out / "results.jsonl")) == count

    before, tasks = open_files(), asyncio.all_tasks()
    async with Engine() as engine:
        await asyncio.gather(*(cancel_then_resume(engine, number) for number in range(250)))
    assert reached.keys() == set(STEPS)
    assert open_files() <= before
    assert asyncio.all_tasks() <= tasks


def test_a_loop_that_shuts_down_waits_for_the_summary():
    entered, steps = threading.Event(), []

    def on(step):
        if step == "summarize":
            entered.set()
            time.sleep(0.2)
            steps.append(step)

    async def leave_it_running():
        await Engine().start(Probe(count=50, on=on), "run")
        await until(entered.is_set)

    asyncio.run(leave_it_running())
    assert steps == ["summarize"]
    assert json.loads(Path("run/summary.json").read_text())["counts"]["scored"] == 50


def test_an_engine_without_a_block_works_on_one_loop_after_another(provider):
    engine = Engine(2)
    for _ in range(4):
        summary = asyncio.run(engine.run(judge(provider, pairs(5), rpm=60_000)))
        assert (summary.counts.scored, summary.metrics["accuracy"].value) == (5, 1.0)


async def test_an_open_engine_refuses_a_second_loop():
    async with Engine() as engine:
        with pytest.raises(EngineError, match="another event loop"):
            await asyncio.to_thread(asyncio.run, engine.run(Probe()))
        assert (await engine.run(Probe())).complete


@pytest.mark.virtual_time
async def test_leaving_the_engine_ends_its_runs_and_keeps_their_calls(provider):
    provider.delay = 0.05
    async with Engine(2) as engine:
        task = asyncio.create_task(engine.run(judge(provider, pairs(1000)), "run"))
        await until(lambda: len(provider.bodies) > 2)
    sent = len(provider.bodies)
    with pytest.raises(RunStopped, match="the engine was closed") as stopped:
        await task
    assert len(provider.bodies) == sent == len(read_jsonl("run/calls.jsonl"))
    assert stopped.value.summary.counts.not_run


async def test_leaving_the_engine_does_not_wait_for_a_stream_that_nobody_reads():
    async def hold_a_stream():
        async with engine.stream(Probe()) as results:
            opened.set()
            await closed.wait()
            return [result async for result in results]

    opened, closed = asyncio.Event(), asyncio.Event()
    async with Engine() as engine:
        task = asyncio.create_task(hold_a_stream())
        await opened.wait()
    closed.set()
    with pytest.raises(RunStopped, match="the engine was closed"):
        await task


@pytest.mark.virtual_time
async def test_a_handle_shows_progress_and_stops_as_ctrl_c_does(provider):
    provider.respond, provider.delay = first(failure(429), failure(500)), 0.02
    async with Engine(4) as engine:
        run = await engine.start(judge(provider, pairs(5000), price="1,1"), "run")
        assert run.progress.planned == 5000
        await until(lambda: run.progress.done > 8 and run.progress.in_flight == 4)
        with anyio.move_on_after(0):
            await run.wait()  # which leaves the run going
        run.stop()
        summary, progress = await run.wait(), run.progress
    assert not summary.complete
    assert (progress.done, progress.errors, progress.in_flight) == (summary.counts.scored, 0, 0)
    assert (progress.retries, progress.throttled) == (2, 1)
    assert progress.cost == pytest.approx(summary.usage.cost)
    assert len(read_jsonl("run/calls.jsonl")) == len(provider.bodies) - 2


async def test_start_raises_for_bad_input(provider):
    async with Engine() as engine:
        with pytest.raises(InputError, match="row 2"):
            await engine.start(judge(provider, [*pairs(1), {"prompt": "?"}]))
    assert not provider.bodies


async def test_a_run_stopped_before_the_end_of_its_rows_is_not_complete(provider):
    async def rows():
        yield pairs(1)[0]
        await anyio.sleep_forever()

    async with Engine() as engine:
        run = await engine.start(judge(provider, rows()))
        await until(lambda: run.progress.done)
        run.stop()
        summary = await run.wait()
    assert (summary.counts.scored, summary.rows_left, summary.complete) == (1, True, False)


async def test_runs_share_a_loaded_model_until_the_engine_closes(weights):
    async with Engine() as engine:
        await asyncio.gather(*(engine.run(weights.benchmark("a")) for _ in range(3)))
        await engine.run(weights.benchmark("a"))
        assert (weights.loads, weights.loaded) == ({"a": 1}, ["a"])
        await engine.run(weights.benchmark("a", dtype="float16"))
        assert weights.loads == {"a": 2}
    assert not weights.loaded


async def test_without_a_block_a_model_is_freed_with_its_run(weights):
    await Engine().run(weights.benchmark("a"))
    assert (weights.loads, weights.loaded) == ({"a": 1}, [])


async def test_unused_models_do_not_pile_up_in_memory(weights):
    async with Engine() as engine:
        for name in "abcde":
            await engine.run(weights.benchmark(name))
        assert weights.loaded == ["d", "e"]


async def test_an_unused_model_gives_up_its_gpu_only_when_it_is_needed(weights):
    async with Engine(gpu_ids=[0, 1]) as engine:
        for name in "aba":
            await engine.run(weights.benchmark(name, gpus=1))
        await engine.run(weights.benchmark("c", gpus=1))
        assert (weights.loads["a"], weights.loaded) == (1, ["a", "c"])
        runs = [
            weights.benchmark(name, gpus=count)
            for name, count in zip("defg", [2, 1] * 2, strict=True)
        ]
        assert all(summary.complete for summary in await asyncio.gather(*map(engine.run, runs)))


async def test_a_checkpoint_that_is_saved_again_is_loaded_again(weights):
    (file := Path("checkpoint/model.bin")).parent.mkdir()
    file.touch()
    async with Engine() as engine:
        for saved_at in (1, 1, 2):
            os.utime(file, (saved_at, saved_at))
            await engine.run(weights.benchmark("./checkpoint"))
    assert weights.loads == {"./checkpoint": 2}


async def test_a_model_that_died_is_not_given_to_the_next_run(weights):
    async with Engine() as engine:
        weights.failure = RunStopped("its process ended")
        with pytest.raises(RunStopped, match="its process ended"):
            await engine.run(weights.benchmark("a"))
        weights.failure = None
        assert (await engine.run(weights.benchmark("a"))).complete
    assert weights.loads == {"a": 2}


async def test_a_spent_budget_leaves_the_model_loaded(weights):
    async def body(item, ports):
        raise BudgetReached("the budget is spent")

    async with Engine() as engine:
        with pytest.raises(BudgetReached):
            await engine.run(weights.benchmark("a", body))
        await engine.run(weights.benchmark("a"))
    assert weights.loads == {"a": 1}


async def test_runs_share_the_worker_processes():
    pids = []

    async def note_process(item, ports):
        pids.append(await ports.compute(os.getpid))
        return Outcome()

    async with Engine() as engine:
        for _ in range(3):
            await engine.run(Probe(count=2000, wants=Needs(compute=True), body=note_process))
    assert 0 < len(set(pids) - {os.getpid()}) <= os.cpu_count()
    for pid in set(pids) - {os.getpid()}:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


async def test_a_container_is_refused_the_gpu_that_its_own_runs_model_holds():
    pool = GpuPool(["0"])
    async with pool.lease(1) as of_model:
        with pytest.raises(InputError, match="the run's own model holds 1 of the 1"):
            pool.check(1, of_model)


async def test_two_runs_whose_models_hold_the_gpus_do_not_wait_for_each_other():
    pool, failures = GpuPool(["0", "1"]), []
    both_loaded = asyncio.Barrier(2)

    async def run():
        async with pool.lease(1) as of_model:
            await both_loaded.wait()
            try:
                async with pool.lease(1, of_model):
                    pass
            except ItemError as error:
                failures.append(error)

    await asyncio.gather(run(), run())
    assert len(failures) == 1
