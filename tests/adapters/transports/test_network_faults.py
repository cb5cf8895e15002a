"""What stands between the engine and a server, when it refuses or breaks."""

import asyncio
import socket
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

import openai
import pytest

from adapters.transports.http1 import Http1Transport
from checkers import RewardBenchGen
from engine import Engine, InputError, Provider, RunStopped
from engine.calls.wire import Fault
from tests.support import pairs
from tests.support.provider import CUT, RESET, failure, longer_wins

pytestmark = pytest.mark.virtual_time


@asynccontextmanager
async def answering(reply):
    """A server that says this to whatever it hears first, and hangs up. Yields HOST:PORT."""

    async def serve(reader, writer):
        await reader.read(2**16)
        writer.write(reply)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"


async def fault_of(url):
    async with aclosing(Http1Transport()) as transport:
        with pytest.raises(Fault) as raised:
            await transport.post(url, {}, b"{}", 30)
    return raised.value


def set_proxy(monkeypatch, url):
    for case in (str.lower, str.upper):
        monkeypatch.setenv(case("https_proxy"), url)
        monkeypatch.setenv(case("no_proxy"), "")


@pytest.mark.parametrize(
    ("scheme", "reply", "cause"),
    [
        ("http", b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n", "it answered 407"),
        ("http", b"HTTP/1.1 200 OK\r\n\r\n", "proxy"),
        ("http", b"", "proxy"),
        ("socks5", b"\5\xff", "proxy"),
    ],
    ids=["login", "no handshake", "hangs up", "socks"],
)
async def test_a_proxy_that_refuses_is_named_without_its_password(
    monkeypatch, scheme, reply, cause
):
    async with answering(reply) as proxy:
        set_proxy(monkeypatch, f"{scheme}://me:SECRET@{proxy}")
        fault = await fault_of(f"https://{proxy}/v1")
    assert fault.kind == "unreachable"
    assert cause in str(fault) and "SECRET" not in str(fault)


async def test_a_proxy_variable_that_cannot_be_read(monkeypatch, provider):
    set_proxy(monkeypatch, "http://127.0.0.1:SECRET")
    fault = await fault_of(provider.url.replace("http", "https"))
    assert (fault.kind, str(fault)) == (
        "fatal",
        "a proxy variable is not of the form http://HOST:PORT",
    )


async def test_a_file_of_certificates_that_cannot_be_read(monkeypatch, provider):
    Path("ca.pem").write_text("not a certificate")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", "ca.pem")
    fault = await fault_of(provider.url.replace("http", "https"))
    assert fault.kind == "fatal" and "ca.pem cannot be read" in str(fault)


async def test_a_compression_that_was_not_asked_for():
    reply = b"HTTP/1.1 200 OK\r\ncontent-encoding: br\r\ncontent-length: 2\r\n\r\nhi"
    async with answering(reply) as server:
        fault = await fault_of(f"http://{server}/")
    assert fault.kind == "fatal" and "with br, unasked" in str(fault)


async def judge_through(client, **options):
    async with Engine(providers={"sdk": Provider(client=client)}) as engine:
        return await engine.run(RewardBenchGen(model="sdk/m", dataset=pairs(1), **options))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fault", ["reset", "cut", "hung", "busy"])
async def test_a_callers_sdk_client_is_retried_like_our_own(provider, fault, stream):
    async def respond(body):
        if len(provider.bodies) > 1:
            return longer_wins(body)
        if fault == "hung":
            await asyncio.Event().wait()
        return {"reset": RESET, "cut": CUT, "busy": failure(503)}[fault]

    provider.respond = respond
    async with openai.AsyncOpenAI(base_url=provider.url, api_key="key") as client:
        summary = await judge_through(client, stream=stream, timeout=60)
    assert (summary.metrics["accuracy"].value, len(provider.bodies)) == (1, 2)


async def test_a_callers_sdk_client_that_reaches_no_server_stops_the_run():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/v1"
        async with openai.AsyncOpenAI(base_url=url, api_key="key") as client:
            with pytest.raises(RunStopped, match="Connect"):
                await judge_through(client)


async def test_a_client_that_blocks_is_refused(provider):
    with (
        openai.OpenAI(base_url=provider.url, api_key="key") as client,
        pytest.raises(InputError, match="an async openai or anthropic client"),
    ):
        await judge_through(client)
