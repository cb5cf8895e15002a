"""The FastAPI example, under uvicorn."""

import asyncio
import json
import os
import socket
import subprocess
import sys

import httpx
import pytest

from tests.support import ROOT, pairs


@pytest.fixture
async def service(provider):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [
            sys.executable,
            "-m",
            "uvicorn",
            "examples.service:app",
            "--fd",
            str(listener.fileno()),
        ]
        variables = {**os.environ, "JUDGE": "openai/m", "OPENAI_BASE_URL": provider.url}
        server = subprocess.Popen(
            command,
            cwd=ROOT,
            env=variables,
            pass_fds=[listener.fileno()],
            stderr=subprocess.PIPE,
            text=True,
        )
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with httpx.AsyncClient(base_url=address, timeout=120) as client:
            yield client
        server.terminate()
        assert "Traceback" not in server.communicate()[1]


async def test_concurrent_clients_share_one_limit_and_get_their_own_results(service, provider):
    provider.delay = 0.05
    replies = await asyncio.gather(
        *(service.post("/judge", json=pairs(30, 100 * n)) for n in range(5))
    )
    for n, reply in enumerate(replies):
        ids = sorted(json.loads(line)["id"] for line in reply.text.splitlines())
        assert ids == sorted(f"s/{100 * n + k}" for k in range(30))
    assert provider.most_in_flight <= 16
    assert {headers["x-service"] for headers in provider.headers} == {"judging"}
    refused = await service.post("/judge", json=[{"prompt": "?"}])
    assert (refused.status_code, "`chosen`" in refused.text) == (422, True)


async def test_a_client_that_leaves_ends_its_run_and_no_other(service, provider):
    provider.delay = 0.1
    async with service.stream("POST", "/judge", json=pairs(5000)) as reply:
        await anext(reply.aiter_lines())
    assert len((await service.post("/judge", json=pairs(60))).text.splitlines()) == 60
    sent = len(provider.bodies)
    assert len((await service.post("/judge", json=pairs(20))).text.splitlines()) == 20
    assert len(provider.bodies) == sent + 20 < 5000
