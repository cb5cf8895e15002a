"""Each transport over real sockets: framing, faults, TLS and proxies."""

import asyncio
import gzip
import random
import shutil
import socket
import ssl
import subprocess
import sys
import threading
import time
import zlib
from base64 import b64encode
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from urllib.parse import urlsplit

import httpx
import pytest
import trustme
import uvloop
from aiohttp import web

from adapters.transports.dialing import Route
from adapters.transports.http1 import Http1Transport
from adapters.transports.httpx import HttpxTransport
from engine.calls.wire import Fault
from tests.support import engine, need, pairs, write_jsonl
from tests.support.judging import judge_command
from tests.support.provider import Provider
from tests.support.streams import relay

pytestmark = pytest.mark.virtual_time

OK = b"HTTP/1.1 200 OK\r\nX-Mark: 7\r\n"
WHOLE = OK + b"content-length: 2\r\n\r\nhi"


@pytest.fixture(params=["http1", "httpx"])
async def transport(request):
    async with httpx.AsyncClient() as client:
        kinds = {
            "http1": Http1Transport,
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


@pytest.mark.parametrize(
    ("name", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)]
)
async def test_a_compressed_reply_is_read(transport, name, compress):
    body = compress(b"hi" * 999)
    head = OK + f"content-encoding: {name}\r\ncontent-length: {len(body)}\r\n\r\n".encode()
    async with replying(head, body[:9], body[9:], hang_up=False) as (url, _):
        for _ in range(2):
            assert (await transport.post(url, {}, b"{}", 30)).body == b"hi" * 999


async def test_a_reply_that_inflates_past_the_limit_is_refused(transport):
    body = gzip.compress(b"0" * 2**26, 1)
    head = OK + b"content-encoding: gzip\r\ncontent-length: %d\r\n\r\n" % len(body)
    async with replying(head, body) as (url, _):
        with pytest.raises(Fault, match="over the limit"):
            await transport.post(url, {}, b"{}", 30)


@pytest.mark.parametrize(
    ("steps", "outcome"),
    [
        ("", b"hi"),
        ("shut", b"hi"),
        ("wait", b"hi"),
        ("wait shut", b"hi"),
        ("read", "broken"),
        ("read shut", "broken"),
    ],
)
async def test_only_a_request_that_the_server_cannot_have_read_is_sent_again(steps, outcome):
    """The server answers one request on each connection, takes the steps, and closes it."""
    loop = asyncio.get_running_loop()

    async def serve(listener):
        while True:
            with (await loop.sock_accept(listener))[0] as peer:
                await loop.sock_recv(peer, 4096)
                peer.send(WHOLE)
                if "wait" in steps:
                    await asyncio.sleep(0.001)
                if "read" in steps:
                    await loop.sock_recv(peer, 4096)
                if "shut" in steps:
                    peer.shutdown(socket.SHUT_WR)
                    await asyncio.sleep(0.01)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        server = asyncio.create_task(serve(listener))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        async with aclosing(Http1Transport()) as transport:
            await transport.post(url, {}, b"{}", 30)
            try:
                assert (await transport.post(url, {}, b"{}", 30)).body == outcome
            except Fault as fault:
                assert fault.kind == outcome
        server.cancel()
        await asyncio.wait([server])


async def test_waiting_behind_our_own_requests_in_a_servers_queue_is_no_timeout(provider):
    async def one_at_a_time(body):
        async with worker:
            await asyncio.sleep(0.2)
        return "hi"

    provider.respond, worker = one_at_a_time, asyncio.Lock()
    async with aclosing(Http1Transport()) as transport:
        url = f"{provider.url}/chat/completions"
        replies = await asyncio.gather(*(transport.post(url, {}, b"{}", 2) for _ in range(15)))
    assert {reply.status for reply in replies} == {200}


def test_a_redirect_is_named_and_not_followed(provider):
    write_jsonl("pairs.jsonl", pairs(3))
    provider.respond = lambda body: web.Response(
        status=307, headers={"location": "/v2/chat?key=s3cret"}
    )
    finished = engine(*judge_command(provider))
    assert finished.returncode == 3
    assert f"redirects to {provider.root}/v2/chat; correct" in finished.stderr


@pytest.fixture
def self_signed(monkeypatch, tmp_path):
    """As `openssl req -x509` makes one: marked as an authority, and used by the server itself."""
    need(shutil.which("openssl"), "install openssl")
    make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout k.pem -out c.pem -subj /CN=localhost"
    subprocess.run(make.split(), check=True, capture_output=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "c.pem"))
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain("c.pem", "k.pem")
    with Provider(lambda body: "hi", ssl=context) as server:
        server.port = urlsplit(server.url).port
        yield server


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize("tunnelled", [False, True])
def test_a_self_signed_server_is_reached_directly_or_by_tunnel(
    self_signed, monkeypatch, run, tunnelled
):
    async def post_twice():
        async with (
            relay(self_signed.port, tunnel=True) as (port, requests),
            aclosing(Http1Transport()) as transport,
        ):
            for case in (str.lower, str.upper):
                monkeypatch.setenv(case("https_proxy"), f"http://me:p%40ss@127.0.0.1:{port}")
                monkeypatch.setenv(case("no_proxy"), "" if tunnelled else "localhost")
            url = f"https://you:pw@localhost:{self_signed.port}/v1/chat/completions"
            assert [(await transport.post(url, {}, b"{}", 30)).status for _ in range(2)] == [
                200
            ] * 2
        return requests

    requests = run(post_twice())
    assert [request.split()[:2] for request in requests] == [
        ["CONNECT", f"localhost:{self_signed.port}"]
    ] * tunnelled
    assert all(f"Basic {b64encode(b'me:p@ss').decode()}" in request for request in requests)
    assert self_signed.headers[0]["authorization"] == f"Basic {b64encode(b'you:pw').decode()}"
    assert "proxy-authorization" not in self_signed.headers[0]


@pytest.fixture
def tls_servers(monkeypatch, tmp_path):
    """Makes a server that runs `serve(secure)` on one connection, in a thread. Gives its URL."""
    authority, threads = trustme.CA(), []
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)

    def start(serve, name="127.0.0.1", version=ssl.TLSVersion.TLSv1_3):
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.maximum_version = version
        authority.issue_cert(name).configure_cert(context)
        listener = socket.create_server(("127.0.0.1", 0))

        def accept():
            with listener, listener.accept()[0] as raw, suppress(OSError):
                serve(raw, partial(context.wrap_socket, raw, server_side=True))

        threads.append(threading.Thread(target=accept, daemon=True))
        url = f"https://127.0.0.1:{listener.getsockname()[1]}/"
        threads[-1].start()
        return url

    yield start
    for thread in threads:
        thread.join()


def post_once(url, body=b"{}", run=asyncio.run):
    async def post():
        async with aclosing(Http1Transport()) as transport:
            return await transport.post(url, {}, body, 30)

    return run(post())


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
@pytest.mark.parametrize("says_goodbye", [False, True])
def test_tls_carries_bodies_of_many_records(tls_servers, run, version, says_goodbye):
    body = random.Random(0).randbytes(2**20).hex().encode() + b"\n"

    def echo(raw, secure):
        with secure() as peer, peer.makefile("rb") as request:
            while request.readline().strip():
                pass
            peer.sendall(OK + b"\r\n" + request.readline())
            if says_goodbye:
                peer.unwrap()

    assert post_once(tls_servers(echo, version=version), body, run).body == body


def damage_a_record(raw, secure):
    with raw.dup() as below, secure() as peer:
        peer.recv(4096)
        below.sendall(b"\x17\3\3\0\x20" + bytes(32))
        peer.recv(1)


@pytest.mark.parametrize(
    ("serve", "name", "kind", "words"),
    [
        (lambda raw, secure: secure().close(), "other.invalid", "unreachable", "not trusted"),
        (lambda raw, secure: raw.recv(4096), "127.0.0.1", "unreachable", "hung up"),
        (lambda raw, _: raw.recv(4096) and raw.send(WHOLE), "127.0.0.1", "unreachable", "SSL"),
        (damage_a_record, "127.0.0.1", "broken", "SSL"),
    ],
    ids=["another's name", "hangs up", "plain HTTP", "damaged"],
)
def test_a_fault_of_tls_is_named(tls_servers, serve, name, kind, words):
    with pytest.raises(Fault, match=words) as raised:
        post_once(tls_servers(serve, name))
    assert raised.value.kind == kind


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_a_request_that_was_read_over_tls_and_dropped_is_not_sent_again(tls_servers, run):
    def drop_the_second(raw, secure):
        time.sleep(0.3)  # a slow handshake is not taken for a long way to the server
        with secure() as peer:
            peer.recv(4096)
            peer.send(WHOLE)
            peer.recv(4096)
            time.sleep(0.1)

    async def post_twice(url):
        async with aclosing(Http1Transport()) as transport:
            for _ in range(2):
                await transport.post(url, {}, b"{}", 30)

    with pytest.raises(Fault) as raised:
        run(post_twice(tls_servers(drop_the_second)))
    assert raised.value.kind == "broken"


def test_tls_works_in_a_thread_that_outlives_the_main_one(tls_servers):
    def answer(raw, secure):
        with secure() as peer:
            peer.recv(4096)
            peer.send(WHOLE)

    script = f"""
import asyncio, threading
from adapters.transports.http1 import Http1Transport
def post():
    threading.main_thread().join()
    print(asyncio.run(Http1Transport().post({tls_servers(answer)!r}, {{}}, b"", 30)).body)
threading.Thread(target=post).start()
"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ran.stdout == "b'hi'\n", ran.stderr


def test_a_cancelled_handshake_leaves_no_socket_or_thread(tls_servers):
    began, closed = threading.Event(), threading.Event()

    def keep_silent(raw, secure):
        with suppress(ConnectionError):
            while raw.recv(4096):
                began.set()
        closed.set()

    async def cancel():
        async with aclosing(Http1Transport()) as transport:
            post = asyncio.create_task(transport.post(tls_servers(keep_silent), {}, b"{}", 30))
            await asyncio.to_thread(began.wait)
            post.cancel()
            assert await asyncio.to_thread(closed.wait, 30)

    before = set(threading.enumerate())
    asyncio.run(cancel())
    assert not [t for t in set(threading.enumerate()) - before if t.name.startswith("engine-tls")]


async def test_a_socks_proxy_is_used(provider, monkeypatch):
    async def socks5(reader, writer):
        await reader.readexactly((await reader.readexactly(2))[1])
        writer.write(b"\5\0")
        asked.append(int.from_bytes((await reader.readexactly(10))[8:]))
        writer.write(b"\5\0\0\1" + bytes(6))
        await reader.readuntil(b"{}")
        writer.write(WHOLE)
        writer.close()

    asked, proxy = [], await asyncio.start_server(socks5, "127.0.0.1", 0)
    for case in (str.lower, str.upper):
        monkeypatch.setenv(
            case("http_proxy"), f"socks5://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        )
        monkeypatch.setenv(case("no_proxy"), "")
    async with aclosing(Http1Transport()) as transport:
        assert (await transport.post(provider.url, {}, b"{}", 30)).body == b"hi"
    proxy.close()
    assert asked == [urlsplit(provider.url).port]


@pytest.mark.parametrize(
    ("listed", "is_direct"), [("127.0.0.0/8", True), ("10.0.0.0/8", False), ("*", True)]
)
def test_no_proxy_may_list_networks(monkeypatch, listed, is_direct):
    for case in (str.lower, str.upper):
        monkeypatch.setenv(case("http_proxy"), "127.0.0.1:9")
        monkeypatch.setenv(case("no_proxy"), listed)
    assert (Route.to("http://127.0.0.1:8000/v1").proxy is None) == is_direct
