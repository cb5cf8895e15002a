from collections import Counter

import anyio
import anyio.lowlevel
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine import ItemError
from engine.scheduling.gpus import GpuPool, visible_gpus

STEPS = st.integers(0, 8)


@st.composite
def workloads(draw):
    """GPUs, holders for each, and jobs: (GPUs wanted, start, length, when it is cancelled)."""
    size = draw(st.integers(1, 5))
    job = st.tuples(st.integers(1, size), STEPS, STEPS, st.none() | st.integers(0, 30))
    return size, draw(st.integers(1, 3)), draw(st.lists(job, max_size=14))


async def pause(steps):
    for _ in range(steps):
        await anyio.lowlevel.checkpoint()


async def play(size, holders, jobs):
    pool, load = GpuPool([str(n) for n in range(size)], holders), Counter()
    asked, granted = [], []

    async def work(number, count, start, length, scope):
        with scope:
            await pause(start)
            asked.append(number)
            async with pool.lease(count) as gpus:
                granted.append(number)
                load.update(gpus)
                try:
                    assert len(set(gpus)) == count
                    assert max(load.values()) <= holders
                    await pause(length)
                finally:
                    load.subtract(gpus)

    async def cancel(scope, when):
        await pause(when)
        scope.cancel()

    with anyio.fail_after(60):
        async with anyio.create_task_group() as group:
            for number, (*job, cancelled) in enumerate(jobs):
                group.start_soon(work, number, *job, scope := anyio.CancelScope())
                if cancelled is not None:
                    group.start_soon(cancel, scope, cancelled)
        await take_everything(pool, size, holders)
    return asked, granted


async def take_everything(pool, size, holders):
    if holders:
        async with pool.lease(size):
            await take_everything(pool, size, holders - 1)


@settings(deadline=None, max_examples=200)
@given(workloads())
def test_leases_are_whole_in_order_within_the_limit_and_all_given_back(workload):
    asked, granted = anyio.run(play, *workload)
    assert granted == [number for number in asked if number in granted]
    assert {number for number, job in enumerate(workload[2]) if job[-1] is None} <= set(granted)


async def test_a_large_request_is_not_starved_by_a_stream_of_small_ones():
    pool = GpuPool(["0", "1"])

    async def small_ones():
        while True:
            async with pool.lease(1):
                await pause(3)

    async with anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(small_ones)
        await pause(10)
        async with pool.lease(2) as gpus:
            assert set(gpus) == {"0", "1"}
        group.cancel_scope.cancel()


async def test_shared_gpus_are_filled_evenly():
    pool = GpuPool(["0", "1", "0"], holders_per_gpu=2)
    async with pool.lease(1) as a, pool.lease(1) as b, pool.lease(1) as c:
        assert (a, b, c) == (("0",), ("1",), ("0",))


async def test_impossible_and_empty_requests_do_not_wait():
    pool = GpuPool(["0"])
    async with pool.lease(1), pool.lease(0) as none:
        assert none == ()
        with pytest.raises(ItemError, match="--gpu-ids"):
            async with pool.lease(2):
                pass


@pytest.mark.parametrize(
    ("variable", "ids"),
    [("2, 0", ("2", "0")), ("", ()), ("-1", ()), ("0,-1,1", ("0",)), ("GPU-8f", ("GPU-8f",))],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(monkeypatch, variable, ids):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    assert visible_gpus() == ids


def test_without_it_nvidia_smi_is_asked(monkeypatch, tmp_path):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert visible_gpus() == ()
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 0; echo 1\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert visible_gpus() == ("0", "1")
