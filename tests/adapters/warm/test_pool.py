"""Real sandboxes. Every program here stays small even if the limit that it tests is broken."""

import secrets
import shutil
import socket
import subprocess
import sys
from contextlib import asynccontextmanager

import anyio
import pytest

from adapters.warm.pool import open_python
from adapters.warm.sandbox import ARGUMENTS, settings_of
from engine import Benchmark, Engine, Item, Needs, Outcome, Program, PythonSpec, RunStopped, gather
from engine.core import resources_of
from tests.support import wait_until
from tests.support.sandboxes import KINDS, named, sandbox

MIB = 2**20
SMALL = {"memory": 200 * MIB, "disk": 8 * MIB, "processes": 8, "output": MIB}


@asynccontextmanager
async def opened(options, sandboxes=1):
    async with (
        Engine(n_containers=sandboxes) as engine,
        open_python(PythonSpec(**options, **SMALL), resources_of(engine)) as python,
    ):
        yield python


@pytest.fixture(params=KINDS, scope="module")
def options(request):
    return sandbox(request.param)


async def printed(python, source, **settings):
    finished = await python.run(Program(source, **settings))
    assert (finished.exit_code, finished.limit, finished.stderr) == (0, None, b"")
    return finished.stdout.decode().strip()


FORKS = """
import os, time
made = 0
try:
    while made < 40:
        if not os.fork():
            time.sleep(5)
            os._exit(0)
        made += 1
except BlockingIOError:
    pass
print(made)
"""
SHARES_OUT_MEMORY = """
import os, time
os.fork(), os.fork()
held = b"x" * 80 * 2**20
time.sleep(5)
"""
SPINS = "import time\nwhile time.process_time() < 5: pass"


async def test_each_limit_holds_and_the_next_program_is_unharmed(options):
    limited = [
        (SPINS, {"cpu_seconds": 0.2}, "time"),
        (f"import os\nos.fork()\n{SPINS}", {"cpu_seconds": 0.2}, "time"),
        ("import time; time.sleep(20)", {"idle_seconds": 0.1}, "idle"),
        (SHARES_OUT_MEMORY, {}, "memory"),
        ("for n in range(20): open(str(n), 'wb').write(bytes(2**20))", {}, "disk"),
        ("open('/dev/shm/x', 'wb').write(bytes(20 * 2**20))", {}, "disk"),
        ("for n in range(12_000): open(str(n), 'w')", {}, "disk"),
        ("print('x' * 3 * 2**20)", {}, "output"),
    ]
    async with opened(options) as python:
        assert 0 < int(await printed(python, FORKS)) <= SMALL["processes"]
        assert b"MemoryError" in (await python.run(Program("b'x' * 300 * 2**20"))).stderr
        for source, settings, limit in limited:
            finished = await python.run(Program(source, **settings))
            assert (source, finished.limit) == (source, limit)
            assert len(finished.stdout) <= MIB
            assert await printed(python, "print(input() * 2)", stdin=b"ab") == "abab"


async def test_a_program_has_no_root_no_network_and_none_of_our_files(
    options, tmp_path, monkeypatch
):
    monkeypatch.setenv("SOME_API_KEY", "secret")
    (tmp_path / "ours").touch()
    with socket.create_server(("127.0.0.1", 0)) as server:
        tries = [
            f"__import__('socket').create_connection({server.getsockname()})",
            f"open({str(tmp_path / 'ours')!r})",
            f"open({__file__!r})",
            "open('/usr/lib/x', 'w')",
            "open('/proc/1/mem', 'rb')",
            "os.setuid(0)",
            "os.environ['SOME_API_KEY']",
        ]
        async with opened(options) as python:
            for each in tries:
                finished = await python.run(Program(f"import os; {each}"))
                assert (each, finished.exit_code) == (each, 1)
            assert await printed(python, "import os; print(os.getuid())") != "0"


LEAVES_THINGS = """
import builtins, os, time
builtins.left = 1
os.makedirs("a/b"), open("a/b/c", "w"), os.chmod("a", 0), open("/dev/shm/d", "w")
if not os.fork():
    os.setsid()
    time.sleep(5)
"""
LOOKS_AROUND = """
import builtins, os
others = [p for p in os.listdir("/proc") if p.isdigit() and int(p) not in (1, os.getpid())]
print(os.listdir(), os.listdir("/dev/shm"), others, hasattr(builtins, "left"))
"""


async def test_nothing_is_left_for_the_next_program(options):
    async with opened(options) as python:
        await printed(python, LEAVES_THINGS)
        assert await printed(python, LOOKS_AROUND) == "[] [] [] False"


PRIES = """
import os
open("colorsys.py", "w").write("raise SystemExit('planted')")
seen = 0
for process in filter(str.isdigit, os.listdir("/proc")):
    for name in ("mem", "fd/0"):
        try:
            seen += int(process) != os.getpid() and bool(open(f"/proc/{process}/{name}", "rb"))
        except OSError:
            pass
print(seen)
"""


async def test_a_program_cannot_reach_into_its_examiner(options):
    examiner = (
        "said = program.socket.recv(9); import colorsys; print(said.decode().strip(), input())"
    )
    async with opened(options) as python:
        assert await printed(python, PRIES, examiner=examiner, stdin=b"tests") == "0 tests"


async def test_a_cached_program_runs_once_and_a_slow_one_is_kept_between_engines():
    program = Program(
        f"import os, time; time.sleep(0.1); print(os.urandom(9)) # {secrets.token_hex()}"
    )
    async with opened(sandbox(), 2) as python:
        first, second = await gather([python.run(program, cached=True) for _ in range(2)])
        assert first == second != await python.run(program)
    async with opened(sandbox()) as python:
        assert await python.run(program, cached=True) == first


def naming(name):
    return f"open('/proc/self/comm', 'w').write({name!r}); import time; time.sleep(20)"


async def test_a_cancelled_program_ends_and_its_sandbox_is_replaced(options):
    name = secrets.token_hex(6)
    async with opened(options) as python:
        async with anyio.create_task_group() as group:
            group.start_soon(python.run, Program(naming(name), idle_seconds=30))
            await anyio.to_thread.run_sync(wait_until, lambda: named(name))
            group.cancel_scope.cancel()
        assert not named(name)
        assert await printed(python, "print(1)") == "1"


async def test_a_sandbox_that_died_is_replaced():
    async with opened(sandbox()) as python:
        (idle,) = python._pool._idle
        idle._pipe._process.kill()
        idle._pipe._writer.transport.abort()
        assert await printed(python, "print(1)") == "1"


OWNER = """
import anyio
from engine import Engine, Program, PythonSpec
from engine.core import resources_of
from adapters.warm.pool import open_python

async def main():
    async with Engine() as e, open_python(PythonSpec(**{options}), resources_of(e)) as python:
        await python.run(Program({source!r}, idle_seconds=30))
anyio.run(main)
"""


def test_nothing_outlives_a_killed_engine(options):
    name = secrets.token_hex(6)
    script = OWNER.format(options=options, source=naming(name))
    with subprocess.Popen([sys.executable, "-c", script]) as owner:
        wait_until(lambda: named(name))
        owner.kill()
    wait_until(lambda: not named(name), 15)


@pytest.mark.parametrize("shared", ["processes", "files"])
def test_the_supervisor_refuses_to_start_beside_the_hosts(shared, tmp_path):
    """It is sent no program, so it would do nothing even if it did start."""
    sandbox()
    (tmp_path / "ours").touch()
    wrapper = ["bwrap", "--ro-bind", "/", "/", "--bind", tmp_path, "/dev/shm", "--proc", "/proc"]
    wrapper += ["--unshare-pid", "--as-pid-1"] * (shared == "files")
    command = [*wrapper, sys.executable, *ARGUMENTS]
    ran = subprocess.run(command, input=settings_of(PythonSpec()), capture_output=True)
    assert not ran.stdout
    assert ran.stderr.decode().startswith(f"it shares its {shared} with the host\n")


class Doubles(Benchmark, kw_only=True, frozen=True):
    def needs(self):
        return Needs(python=PythonSpec(modules={"twice": "def of(n): return 2 * n"}))

    async def items(self, data):
        for number in range(5):
            yield Item(str(number), number)

    async def evaluate(self, item, ports):
        finished = await ports.python.run(Program(f"import twice; print(twice.of({item.data}))"))
        return Outcome(score=int(finished.stdout) == 2 * item.data)


async def test_any_benchmark_can_use_the_pool():
    sandbox()
    assert (await Engine().run(Doubles())).metrics["score"].value == 1


async def test_without_a_sandbox_nothing_runs(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    monkeypatch.setenv("DOCKER_HOST", "unix:///dev/null")
    with pytest.raises(RunStopped, match=r"only in a sandbox.*apt install bubblewrap.*With docker"):
        await Engine().run(Doubles())
