import asyncio
import functools
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import anyio
import pytest

from engine import ItemError, OverLimit
from engine.scheduling.turns import Turns
from engine.tasks import gather
from tests.engine.running.test_resources import until
from tests.support import ROOT, wait_until
from tests.support.cpu import open_cpu_pool

LARGE = 100_000


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


async def test_a_small_run_starts_no_process_and_stays_off_the_loop():
    async with open_cpu_pool(10) as pool:
        assert await pool.compute(os.getpid) == os.getpid()
        assert await pool.compute(threading.get_ident) != threading.get_ident()


@pytest.mark.parametrize("planned", [10, LARGE])
async def test_each_call_gets_its_own_value_or_its_own_error(planned):
    async def inverse(number):
        try:
            return await pool.compute(lambda n: print(n) or 1 / n if n < 2 else 1 / n, number)
        except ZeroDivisionError:
            return None

    async with open_cpu_pool(planned) as pool:
        found = await gather([inverse(number % 100) for number in range(1000)])
    assert found == [1 / (n % 100) if n % 100 else None for n in range(1000)]


async def test_a_large_run_uses_every_core_and_leaves_no_process():
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    async with open_cpu_pool(LARGE) as pool:
        pids = set(await gather([pool.compute(os.getpid) for _ in range(pool.in_hand)]))
    assert len(pids - {os.getpid()}) == cores
    assert not any(map(is_running, pids))


async def test_a_run_of_unknown_size_moves_to_processes_once_it_proves_heavy():
    def burn():
        until = time.thread_time() + 1.05
        while time.thread_time() < until:
            pass
        return os.getpid()

    async with open_cpu_pool(None) as pool:
        assert await pool.compute(burn) == os.getpid()
        assert await pool.compute(os.getpid) != os.getpid()


async def test_a_call_that_kills_its_process_fails_alone():
    async def attempt(number):
        try:
            return await pool.compute(lambda n: os._exit(7) if n == 40 else n, number)
        except ItemError as error:
            return str(error)

    async with open_cpu_pool(LARGE) as pool:
        found = await gather([attempt(number) for number in range(60)])
    assert found == [*range(40), "a scoring process died with status 7", *range(41, 60)]


@pytest.mark.parametrize("planned", [10, LARGE])
async def test_a_call_that_exits_fails_alone(planned):
    async with open_cpu_pool(planned) as pool:
        with pytest.raises(ItemError, match=r"called sys.exit\(0\)"):
            await pool.compute(sys.exit, 0)
        assert await pool.compute(abs, -1) == 1


async def test_a_call_cannot_read_or_close_the_workers_requests():
    async with open_cpu_pool(LARGE) as pool:
        with anyio.fail_after(60):
            assert await pool.compute(lambda: (sys.stdin.read(), sys.stdin.close())) == ("", None)
        assert await pool.compute(abs, -1) == 1


async def test_a_worker_that_is_killed_while_idle_fails_no_call():
    async with open_cpu_pool(LARGE) as pool:
        os.kill(await pool.compute(os.getpid), signal.SIGKILL)
        await until(lambda: pool._processes.workers[-1]._process.returncode is not None)
        assert await pool.compute(abs, -1) == 1


@pytest.mark.parametrize("travels", ["there", "back"])
async def test_what_cannot_travel_is_computed_here(travels):
    lock = threading.Lock()
    function = (lambda: lock) if travels == "there" else (lambda: threading.Lock())
    async with open_cpu_pool(LARGE) as pool:
        assert not (await pool.compute(function)).locked()


async def test_without_an_interpreter_to_start_the_work_is_still_done(monkeypatch):
    monkeypatch.setattr(sys, "executable", "./no-such-python")
    async with open_cpu_pool(LARGE) as pool:
        assert await pool.compute(os.getpid) == os.getpid()


async def test_cancelling_ends_a_worker_in_the_middle_of_a_call(tmp_path):
    note = tmp_path / "pid"

    async def work():
        async with open_cpu_pool(LARGE) as pool:
            await pool.compute(lambda: (note.write_text(str(os.getpid())), time.sleep(600)))

    task = asyncio.create_task(work())
    await anyio.to_thread.run_sync(wait_until, lambda: note.exists() and note.read_text())
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert not is_running(note.read_text())


async def test_a_call_past_its_limits_fails_alone_and_its_process_is_replaced():
    def work(kind):
        signal.alarm(0)  # as Math-Verify does
        if kind == "spin":
            re.match("(a+)+b", "a" * 99)
        if kind == "sleep":
            with subprocess.Popen(["sleep", "600"]) as child:
                Path(note).write_text(str(child.pid))
        if kind == "crash":
            os._exit(1)
        return len(bytearray(5 * 2**30)) if kind == "memory" else kind

    async def attempt(kind):
        try:
            return await pool.compute(work, kind, timeout=1)
        except ItemError as error:
            return isinstance(error, OverLimit), str(error)

    note = Path("child").absolute()
    async with open_cpu_pool(1) as pool:
        found = await gather(map(attempt, ["spin", "sleep", 1, "memory", "crash", 2]))
    assert found == [
        *[(True, "it took over 1 s")] * 2,
        1,
        (True, "it ran out of memory (the limit is 4 GiB)"),
        (False, "a scoring process died with status 1"),
        2,
    ]
    wait_until(lambda: not is_running(note.read_text()))


async def test_a_limit_leaves_out_the_queue_the_loading_and_a_busy_loop():
    class SlowToLoad:
        def __reduce__(self):
            return lambda: time.sleep(1.1) or time.sleep, ()

    async def block():
        await anyio.sleep(0.05)
        time.sleep(1.1)

    nap = SlowToLoad()
    async with open_cpu_pool(1) as pool:
        calls = [pool.compute(nap, 0.1, timeout=1) for _ in range(4 * len(pool._processes.workers))]
        assert set(await gather(calls)) == {None}
        assert await gather([pool.compute(nap, 0.1, timeout=1), block()]) == [None, None]


async def test_a_function_with_a_limit_stays_warm_in_its_process():
    @functools.lru_cache
    def first_pid():
        return os.getpid()

    def count():
        seen.append(first_pid())
        return seen

    seen = []
    async with open_cpu_pool(1) as pool:
        [pid] = await pool.compute(count, timeout=60)
        assert pid != os.getpid()
        assert await pool.compute(count, timeout=60) == [pid, pid]
        for number in range(70):  # more than are kept
            assert await pool.compute(lambda n=number: n, timeout=60) == number
        with pytest.raises(ItemError, match="cannot leave its scoring process"):
            await pool.compute(lambda: threading.Lock(), timeout=60)


async def test_calls_on_one_topic_follow_each_other_and_a_cancelled_one_loses_no_turn():
    async def work(topic):
        async with turns.take(topic):
            order.append(topic)
            await anyio.sleep(0)

    turns, order = Turns(1), []
    calls = [asyncio.create_task(work(topic)) for topic in "abcab"]
    await anyio.sleep(0)
    calls[2].cancel()
    await asyncio.wait(calls)
    await work("d")
    assert "".join(order) == "aabbd"


async def test_a_limit_holds_for_a_function_that_cannot_travel(caplog):
    released = threading.Event()
    async with open_cpu_pool(1) as pool:
        with pytest.raises(OverLimit):
            await pool.compute(lambda: released.wait(), timeout=0.1)
        assert await pool.compute(lambda: released.set() or 1, timeout=60) == 1
    assert caplog.text.count("cannot be killed") == 1


STUCK = """
import asyncio, os, pathlib, re, signal
from tests.support.cpu import open_cpu_pool

def stuck():
    pathlib.Path("pid").write_text(str(os.getpid()))
    re.match("(a+)+b", "a" * 99)  # never lets go of the interpreter

async def main():
    async with open_cpu_pool(100_000) as pool:
        await pool.compute(stuck)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
try:
    asyncio.run(main())
except KeyboardInterrupt:
    pass
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a worker first ends its call")
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_its_owner(how):
    note, command = Path("pid"), [sys.executable, "-c", STUCK]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        start_new_session=True,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
    ) as owner:
        try:
            wait_until(lambda: note.exists() and note.read_text())
        finally:
            os.killpg(owner.pid, how)  # as a terminal does
        wait_until(lambda: not is_running(note.read_text()))
        assert owner.stderr.read() == b""


@pytest.mark.parametrize("trouble", ["hangs", "is slow", "exits", "raises"])
async def test_one_call_in_a_bunch_of_quick_ones_ends_as_it_would_alone(trouble):
    def work(number, shared):
        shared.append(number)
        if number == 700:
            time.sleep({"hangs": 99, "is slow": 0.7}.get(trouble, 0))
            return os._exit(1) if trouble == "exits" else 1 / (trouble != "raises")
        return len(shared)

    async def call(number):
        try:
            return await pool.compute(work, number, shared, timeout=1.5)
        except (ItemError, ZeroDivisionError) as error:
            return type(error).__name__

    shared = []
    async with open_cpu_pool(LARGE) as pool:
        found = await gather(map(call, range(500))) + await gather(map(call, range(500, 900)))
    ended = {
        "hangs": "OverLimit",
        "is slow": 1,
        "exits": "WorkerDied",
        "raises": "ZeroDivisionError",
    }
    assert found == [*[1] * 700, ended[trouble], *[1] * 199]
