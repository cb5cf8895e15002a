"""Opens a connection to a server: its address, any proxy, and TLS."""

import asyncio
import os
import socket
import ssl
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any
from urllib.parse import SplitResult, quote, urlsplit

import anyio
from msgspec import Struct

from adapters.transports.tls import TlsLayer
from engine.calls.wire import CONNECT_TIMEOUT, USER_AGENT, Fault
from engine.text import login_header
from engine.threads import in_thread

_HANDSHAKE_TIMEOUT = 20.0  # thousands of them may be waiting for a core
_MOST_HANDSHAKE_THREADS = 4
_BEGUN_AT_ONCE = 16
_ADDRESSES_LAST = 30.0
_NEXT_ADDRESS_AFTER = 0.25
_KEEPALIVE_AFTER = 30  # seconds; a NAT forgets a silent connection while a model thinks
_PORTS = {"http": 80, "https": 443}


class Route(Struct, frozen=True):
    """How requests to one URL travel."""

    server: SplitResult
    proxy: SplitResult | None

    @classmethod
    def to(cls, url: str) -> "Route":
        server = urlsplit(url)
        return cls(server, _proxy_for(server))

    @property
    def is_forwarded(self) -> bool:
        """The proxy reads each request and passes it on, where otherwise it only relays bytes."""
        return bool(self.proxy and self.proxy.scheme in _PORTS and self.server.scheme == "http")

    def head(self, headers: dict[str, str]) -> bytes:
        """The request line and the headers, but for the length of the body."""
        server = self.server
        target = quote(
            server._replace(scheme="", netloc="", fragment="").geturl() or "/", "%/?&=:@+,;"
        )
        fields = {
            "host": _authority(server),
            "user-agent": USER_AGENT,
            "accept-encoding": "identity",
        }
        fields |= login_header(server) | headers
        if self.proxy and self.is_forwarded:
            target = f"http://{fields['host']}{target}"
            fields |= login_header(self.proxy, "proxy-authorization")
        return _head(f"POST {target}", fields)


class Dialer:
    def __init__(self) -> None:
        self._tls: ssl.SSLContext | None = None
        self._addresses: dict[tuple[str, int], tuple[float, list[Any]]] = {}
        self._loading = anyio.Lock(fast_acquire=True)
        self._resolving: dict[tuple[str, int], anyio.Lock] = {}
        spare_cores = min(max((os.cpu_count() or 1) - 1, 1), _MOST_HANDSHAKE_THREADS)
        self._handshakes = ThreadPoolExecutor(spare_cores, "engine-tls")
        # So that handshakes end, and requests start, without waiting for all the others to begin.
        self._beginning = anyio.Semaphore(_BEGUN_AT_ONCE, fast_acquire=True)

    def close(self) -> None:
        """It waits only for the steps of handshakes that have begun, which take milliseconds."""
        self._handshakes.shutdown(cancel_futures=True)

    async def connect(self, route: Route, protocol: asyncio.Protocol) -> None:
        """Raises `Fault`. Nothing has been sent to the server by then."""
        server, proxy = route.server, route.proxy
        try:
            if proxy is None or route.is_forwarded:
                await self._attach(protocol, proxy or server, self._socket)
            elif proxy.scheme in _PORTS:
                await self._tunnel(protocol, proxy, server)
            else:
                await self._attach(protocol, server, partial(_socks_socket, proxy))
        except (OSError, UnicodeError) as error:
            way = f" through the proxy {_authority(proxy)}" if proxy else ""
            reason = str(error) or (
                "timed out" if isinstance(error, TimeoutError) else "it hung up"
            )
            if isinstance(error, ssl.SSLCertVerificationError):
                reason = (
                    f"its certificate is not trusted ({error.verify_message}); see SSL_CERT_FILE"
                )
            raise Fault(
                "unreachable", f"cannot connect to {_authority(server)}{way}: {reason}"
            ) from None

    async def _socket(self, address: SplitResult) -> socket.socket:
        from aiohappyeyeballs import start_connection

        addresses = await self._resolve(address.hostname or "", _port(address))
        with anyio.fail_after(CONNECT_TIMEOUT):
            opened = await start_connection(addresses, happy_eyeballs_delay=_NEXT_ADDRESS_AFTER)
        opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        with suppress(AttributeError):  # only Linux has the name
            opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_AFTER)
        return opened

    async def _resolve(self, host: str, port: int) -> list[Any]:
        """One look-up serves all the connections that a run opens together."""
        async with self._resolving.setdefault((host, port), anyio.Lock(fast_acquire=True)):
            expires, addresses = self._addresses.get((host, port), (0.0, []))
            if expires < monotonic():
                look_up = (socket.getaddrinfo, host, port, 0, socket.SOCK_STREAM)
                addresses = await in_thread(*look_up, abandon_after=0)
                self._addresses[host, port] = (monotonic() + _ADDRESSES_LAST, addresses)
            return addresses

    async def _attach(
        self,
        protocol: asyncio.Protocol,
        address: SplitResult,
        open_socket: Callable[[SplitResult], Awaitable[socket.socket]],
    ) -> asyncio.Transport:
        tls = await self._tls_layer(address) if address.scheme == "https" else None
        loop, opened = asyncio.get_running_loop(), await open_socket(address)
        transport, _ = await loop.create_connection(lambda: tls or protocol, sock=opened)
        if tls:
            await _secure(tls, protocol)
        return tls or transport

    async def _tunnel(
        self, protocol: asyncio.Protocol, proxy: SplitResult, server: SplitResult
    ) -> None:
        tls, target = await self._tls_layer(server), _authority(server, with_port=True)
        tunnel = _Tunnel()
        transport = await self._attach(tunnel, proxy, self._socket)
        try:
            fields = {"host": target, **login_header(proxy, "proxy-authorization")}
            transport.write(_head(f"CONNECT {target}", fields) + b"\r\n")
            with anyio.fail_after(_HANDSHAKE_TIMEOUT):
                await tunnel.wait_until_open()
        except BaseException:
            transport.abort()
            raise
        transport.set_protocol(tls)
        tls.connection_made(transport)
        await _secure(tls, protocol)

    async def _tls_layer(self, address: SplitResult) -> TlsLayer:
        async with self._loading:
            self._tls = self._tls or await in_thread(_tls_context)
        layer = TlsLayer(self._tls, address.hostname, self._handshakes)
        async with self._beginning:
            await layer.prepare()
        return layer


async def _secure(tls: TlsLayer, protocol: asyncio.Protocol) -> None:
    try:
        with anyio.fail_after(_HANDSHAKE_TIMEOUT):
            await tls.handshake(protocol)
    except BaseException:
        tls.abort()
        raise


class _Tunnel(asyncio.Protocol):
    """Reads a proxy's answer to CONNECT."""

    def __init__(self) -> None:
        self._received = b""
        self._ended = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self._received += data
        if b"\r\n\r\n" in self._received or len(self._received) > 2**16:
            self._ended.set()

    def connection_lost(self, error: Exception | None) -> None:
        self._ended.set()

    async def wait_until_open(self) -> None:
        await self._ended.wait()
        status = self._received.partition(b"\r\n")[0].partition(b" ")[2].decode("latin-1")
        if not status.startswith("2"):
            raise ConnectionError(status and f"it answered {status[:80]}")


async def _socks_socket(proxy: SplitResult, server: SplitResult) -> socket.socket:
    from python_socks import ProxyError
    from python_socks.async_.asyncio import Proxy

    url = proxy._replace(scheme=proxy.scheme.rstrip("ha")).geturl()
    try:
        dialer = Proxy.from_url(url, rdns=proxy.scheme.endswith(("h", "a")))
        opened: socket.socket = await dialer.connect(
            server.hostname or "", _port(server), CONNECT_TIMEOUT
        )
    except (ProxyError, ValueError) as error:
        raise ConnectionError(str(error)) from None
    return opened


def _tls_context() -> ssl.SSLContext:
    """Trusts what curl would. OpenSSL itself reads SSL_CERT_FILE and SSL_CERT_DIR."""
    context = ssl.create_default_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # it refuses many self-signed certificates
    context.set_alpn_protocols(["http/1.1"])
    bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
    if not (bundle or context.cert_store_stats()["x509"]):  # as with python.org's build for macOS
        import certifi

        bundle = certifi.where()
    try:
        if bundle:
            context.load_verify_locations(bundle)
    except OSError as error:
        raise Fault("fatal", f"the certificates in {bundle} cannot be read: {error}") from None
    return context


def _proxy_for(server: SplitResult) -> SplitResult | None:
    if not any(name.lower().endswith("_proxy") for name in os.environ):
        return None  # which spares a slow import
    from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

    proxies = getproxies_environment()
    url = proxies.get(server.scheme) or proxies.get("all")
    if (
        not url
        or proxy_bypass_environment(_authority(server))
        or _is_in_listed_network(server, proxies)
    ):
        return None
    try:
        proxy = urlsplit(url if "://" in url else f"http://{url}")
        _port(proxy)
    except ValueError:
        raise Fault("fatal", "a proxy variable is not of the form http://HOST:PORT") from None
    return proxy


def _is_in_listed_network(server: SplitResult, proxies: dict[str, str]) -> bool:
    """Clusters list their own addresses in NO_PROXY as 10.0.0.0/8, which urllib cannot read."""
    from ipaddress import ip_address, ip_network

    for entry in proxies.get("no", "").split(","):
        with suppress(ValueError):
            if ip_address(server.hostname or "") in ip_network(entry.strip(), strict=False):
                return True
    return False


def _port(address: SplitResult) -> int:
    return address.port or _PORTS.get(address.scheme, 1080)


def _authority(address: SplitResult, *, with_port: bool = False) -> str:
    """The host and port, without a login."""
    authority = address.netloc.rpartition("@")[2]
    if not authority.isascii():
        authority = authority.encode("idna").decode()
    return f"{authority}:{_port(address)}" if with_port and not address.port else authority


def _head(request: str, fields: dict[str, str]) -> bytes:
    lines = [f"{request} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items()), ""]
    return "\r\n".join(lines).encode()
