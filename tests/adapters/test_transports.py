"""Each transport over real sockets: framing, faults, TLS and proxies."""

import asyncio
import ssl
from contextlib import asynccontextmanager

import httpx
import pytest
import trustme

from adapters.transports.httpx import HttpxTransport
from adapters.transports.plain import PlainTransport
from adapters.transports.pyreqwest import PyreqwestTransport
from engine.calls.wire import Fault
from tests.support import engine, pairs, write_jsonl
from tests.support.judging import judge_command
from tests.support.provider import Provider

OK = b"HTTP/1.1 200 OK\r\nX-Mark: 7\r\n"
WHOLE = OK + b"content-length: 2\r\n\r\nhi"


@pytest.fixture(params=["plain", "pyreqwest", "httpx"])
async def transport(request):
    async with httpx.AsyncClient() as client:
        kinds = {
            "plain": PlainTransport,
            "pyreqwest": PyreqwestTransport,
            "httpx": lambda: HttpxTransport(client),
        }
        yield (opened := kinds[request.param]())
        await opened.aclose()


@asynccontextmanager
async def replying(*pieces, hang_up=True):
    """A server that answers each request with these bytes. Yields its URL and its connections."""
    connections = []

    async def serve(reader, writer):
        connections.append(writer)
        try:
            while await reader.readuntil(b"{}"):
                for piece in pieces:
                    writer.write(piece)
                    await writer.drain()
                    await asyncio.sleep(0.002)
                if hang_up:
                    break
        except (asyncio.IncompleteReadError, OSError):
            pass
        finally:
            writer.close()

    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/", connections
    server.close()


@pytest.mark.parametrize(
    "pieces",
    [
        [WHOLE],
        [bytes([byte]) for byte in WHOLE],
        [OK + b"transfer-encoding: chunked\r\n\r\n", b"1\r\nh\r\n", b"1\r\ni\r\n0\r\n\r\n"],
        [OK + b"connection: close\r\n\r\n", b"h", b"i"],
        [b"HTTP/1.1 100 Continue\r\n\r\n", WHOLE],
    ],
    ids=["whole", "byte by byte", "chunked", "until closed", "interim"],
)
async def test_every_framing_is_read(transport, pieces):
    async with replying(*pieces) as (url, _):
        for _ in range(2):
            reply = await transport.post(url, {}, b"{}", 30)
            assert (reply.status, reply.header("x-mark"), reply.body) == (200, "7", b"hi")
            await asyncio.sleep(0.1)


async def test_a_connection_is_kept(transport):
    async with replying(WHOLE, hang_up=False) as (url, connections):
        for _ in range(3):
            await transport.post(url, {}, b"{}", 30)
            await asyncio.sleep(0.05)
    assert len(connections) == 1


@pytest.mark.parametrize(
    ("pieces", "kind"),
    [
        ([], "broken"),
        ([WHOLE[:-1]], "broken"),
        ([OK + b"transfer-encoding: chunked\r\n\r\n1\r\nh\r\n"], "broken"),
        ([b"SSH-2.0-x\r\n\r\n"], "broken"),
        ([OK + b"content-length: 9999999999\r\n\r\n", *[b"x" * 2**20] * 40], "unusable"),
    ],
    ids=["nothing", "cut", "cut chunks", "not HTTP", "endless"],
)
async def test_a_reply_that_is_not_whole_is_a_fault(transport, pieces, kind):
    async with replying(*pieces) as (url, _):
        with pytest.raises(Fault) as raised:
            await transport.post(url, {}, b"{}", 30)
    assert raised.value.kind == kind


async def test_silence_times_out_and_a_closed_port_is_unreachable(transport):
    async with replying(WHOLE[:-1], hang_up=False) as (url, _):
        with pytest.raises(Fault, match="no reply within 1 s"):
            await transport.post(url, {}, b"{}", 1)
    with pytest.raises(Fault) as raised:
        await transport.post(url, {}, b"{}", 30)
    assert raised.value.kind == "unreachable"


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", None])
def test_tls_trusts_only_what_the_ca_variables_name(monkeypatch, tmp_path, variable):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path("ca.pem")
    if variable:
        monkeypatch.setenv(variable, str(tmp_path / "ca.pem"))
    write_jsonl("pairs.jsonl", pairs(3))
    with Provider(ssl=context) as server:
        finished = engine(*judge_command(server))
    assert (finished.returncode, len(server.bodies)) == ((0, 3) if variable else (3, 0))
    assert variable or "certificate" in finished.stderr


@pytest.mark.parametrize("bypassed", [False, True])
def test_the_proxy_variables_are_honoured(provider, monkeypatch, bypassed):
    write_jsonl("pairs.jsonl", pairs(2))
    with Provider() as proxy:
        for case in (str.lower, str.upper):
            monkeypatch.setenv(case("http_proxy"), proxy.root)
            monkeypatch.setenv(case("no_proxy"), "127.0.0.1" if bypassed else "example.invalid")
        assert engine(*judge_command(provider)).returncode == 0
    assert proxy.paths == ([] if bypassed else [f"{provider.url}/chat/completions"] * 2)
    assert len(provider.bodies) == (2 if bypassed else 0)


async def test_each_exchange_on_a_kept_connection_has_its_own_deadline(transport, provider):
    url = f"{provider.url}/chat/completions"
    provider.respond = lambda body: "hi"
    await transport.post(url, {}, b"{}", 2)
    provider.delay = 2.2  # past the first exchange's deadline
    assert (await transport.post(url, {}, b"{}", 600)).status == 200
    with pytest.raises(Fault, match=r"no reply within 0.1 s"):
        await transport.post(url, {}, b"{}", 0.1)
