import json
import logging
import os

import anyio
import pytest

from adapters.docker import sandbox as sandbox_module
from adapters.docker.config import Host, container_config
from adapters.docker.shell import PROGRAM
from engine import ItemError
from engine.api.sandbox import ContainerSpec, Ran
from tests.support.docker import containers_of, docker

SLEEPERS = "grep -las '^sleep.777' /proc/[0-9]*/cmdline | wc -l"


@pytest.fixture
async def container(opened, base):
    async with opened() as sandbox, sandbox.container(ContainerSpec(image=base)) as container:
        yield container


async def sh(container, script, timeout=60, **more):
    return await container.run(["bash", "-c", script], phase="testing", timeout=timeout, **more)


async def test_a_command_gives_its_status_and_merged_output(container):
    assert await sh(container, "echo a; echo b >&2; printf c; exit 3") == Ran(3, b"a\nb\nc")
    assert await sh(container, "cat") == Ran(0, b"")
    assert (await container.run(["no-such"], phase="", timeout=60)).exit_code == 127

    words = ["$(touch /x)", "a b", "'", "\n", "é", ""]
    ran = await container.run(["printf", "%s|", *words], phase="", timeout=60)
    assert ran.output.decode() == "|".join(words) + "|"

    assert (await sh(container, "grep SigIgn /proc/self/status")).output.split()[1] == b"0" * 16


async def test_files_go_in_and_come_out_unchanged(container):
    content = bytes(range(256)) * 5000
    await container.write("/new folder/it's $HOME", content)
    assert await container.read("/new folder/it's $HOME", len(content)) == content
    assert await container.read("/new folder/it's $HOME", len(content) - 1) is None
    assert await container.read("/missing") is None
    assert await container.read("/dev/zero") is None

    with pytest.raises(ItemError, match="while writing /etc"):
        await container.write("/etc", b"touch /obeyed\0")
    await container.write("empty", b"")
    assert await container.read("/empty") == b""
    assert await container.read("/obeyed") is None

    await container.renew()
    assert await container.read("/empty") is None


async def test_a_failed_write_never_leaves_its_content_to_be_obeyed(container):
    with pytest.raises(ItemError, match="No space left"):
        await container.write("/dev/full", b"touch /obeyed\0" * 20_000)
    assert await container.read("/obeyed") is None


async def test_no_process_outlives_its_command(container):
    stubborn = "trap '' TERM; setsid sleep 777 & sleep 777 & echo started"
    assert await sh(container, f"{stubborn}; wait", timeout=3) == Ran(None, b"started\n")
    assert (await sh(container, SLEEPERS)).output == b"0\n"
    assert await sh(container, stubborn) == Ran(0, b"started\n")
    assert (await sh(container, SLEEPERS)).output == b"0\n"


async def test_a_command_that_signals_everything_leaves_the_container_usable(container):
    assert (await sh(container, "kill -TERM 0")).exit_code == 143
    assert (await sh(container, "kill -KILL -- -1 1; exit 7", timeout=1)).exit_code != 0
    assert await sh(container, "echo still here") == Ran(0, b"still here\n")


async def test_the_shell_takes_no_orders_among_processes_that_are_not_its_own(container):
    nested = ["bash", "-c", """printf 'echo obeyed\\0' | bash -c "$0" sandbox 60""", PROGRAM]
    assert await container.run(nested, phase="testing", timeout=10) == Ran(1, b"")


async def test_a_flood_keeps_its_head_and_tail(container):
    ran = await sh(container, "printf head; head -c 30000000 /dev/zero; printf tail", max_output=8)
    assert ran == Ran(0, b"head\n[30,000,000 bytes left out]\ntail", truncated=True)
    endless = await sh(container, "yes", timeout=0.5, max_output=1000)
    assert endless.exit_code is None
    assert len(endless.output) < 1100


async def test_caps_hold(opened, base):
    spec = ContainerSpec(image=base, memory=64 * 2**20, processes=20, cpus=1.5, shared_memory=2**20)
    async with opened() as sandbox, sandbox.container(spec) as container:
        assert (await sh(container, "python3 -c 'b\"x\" * 2**28'")).exit_code == 137
        forks = "import os, time\nfor _ in range(30): os.fork() or time.sleep(99)"
        ran = await container.run(["python3", "-c", forks], phase="", timeout=60)
        assert b"BlockingIOError" in ran.output
        assert (await sh(container, "head -c 2000000 /dev/zero >/dev/shm/x")).exit_code == 1
        config = json.loads(docker("inspect", *containers_of(os.getpid())))[0]["HostConfig"]
        assert (config["NanoCpus"], config["NetworkMode"]) == (1_500_000_000, "none")


async def test_there_is_a_network_only_if_the_spec_asks():
    host = Host(memory=2**30, cpus=1, gateway="")
    specs = ContainerSpec(image="any"), ContainerSpec(image="any", network=True)
    modes = [container_config(spec, host, (), {})["HostConfig"]["NetworkMode"] for spec in specs]
    assert modes == ["none", "bridge"]


async def test_the_environment_and_the_proxy(opened, base):
    spec = ContainerSpec(image=base, workdir="/var", environment={"A": "b c"}, proxy_port=7890)
    async with opened() as sandbox, sandbox.container(spec) as container:
        ran = await sh(container, "echo $PWD $A $HTTPS_PROXY $http_proxy $NO_PROXY")
    proxy = "http://172.17.0.1:7890"
    assert ran.output.decode() == f"/var b c {proxy} {proxy} localhost,127.0.0.1,172.17.0.1\n"


async def test_a_long_phase_is_named(opened, base, caplog, monkeypatch):
    monkeypatch.setattr(sandbox_module, "_NOTICE_EVERY", 0.05)
    caplog.set_level(logging.INFO, "engine")
    spec = ContainerSpec(image=base, title="Task 7")
    async with opened() as sandbox, sandbox.container(spec) as container:
        async with anyio.create_task_group() as group:
            group.start_soon(sh, container, "sleep 777")
            while "Task 7 has been testing for" not in caplog.text:
                await anyio.sleep(0.01)
            group.cancel_scope.cancel()
        with pytest.raises(ItemError, match="cancelled"):
            await sh(container, "true")
