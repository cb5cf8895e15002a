"""Serves the report on loopback, to its own page and to nothing else."""

import hmac
import secrets
import threading
from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

import msgspec

from engine.analysis.document import content_policy, page
from engine.analysis.following import Follower, Outdated
from engine.errors import EngineError

_SECONDS_TO_FINISH = 1.0


class ReportServer(ThreadingHTTPServer):
    """Serves runs only to requests that have the secret in `url`. No request names a file."""

    def __init__(self, paths: Sequence[Path], port: int) -> None:
        self._follower = Follower(paths)
        self._lock = threading.Lock()
        self.secret = secrets.token_urlsafe(16)
        super().__init__(("127.0.0.1", port), _Handler)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_port}/{self.secret}/"

    def answer(self, question: str, query: dict[str, list[str]]) -> bytes:
        with self._lock:
            return msgspec.json.encode(self._follower.answer(question, query))

    def server_close(self) -> None:
        super().server_close()
        if self._lock.acquire(timeout=_SECONDS_TO_FINISH):
            self._follower.close()


class _Handler(BaseHTTPRequestHandler):
    server: ReportServer
    timeout = 60

    def do_GET(self) -> None:
        address = urlsplit(self.path)
        secret, slash, question = address.path.removeprefix("/").partition("/")
        knows_secret = slash and hmac.compare_digest(secret.encode(), self.server.secret.encode())
        if not (knows_secret and self._is_own_page(is_for_data=bool(question))):
            self._send(HTTPStatus.FORBIDDEN, b"Open the address that `engine view` printed.")
        elif question:
            self._answer(question, parse_qs(address.query))
        else:
            self._send(HTTPStatus.OK, page(), "text/html")

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, as every path holds the secret."""

    def _is_own_page(self, *, is_for_data: bool) -> bool:
        """Whether the request comes from our page, by its host and origin.

        Another site can point its name at loopback. Any port will do, as a tunnel may change it.
        """
        host = self.headers.get("Host", "")
        is_loopback = host.partition(":")[0] in ("127.0.0.1", "localhost")
        is_same_origin = self.headers.get("Origin") in (None, f"http://{host}")
        is_same_site = self.headers.get("Sec-Fetch-Site") in (None, "same-origin", "none")
        return is_loopback and is_same_origin and (is_same_site or not is_for_data)

    def _answer(self, question: str, query: dict[str, list[str]]) -> None:
        try:
            body = self.server.answer(question, query)
        except Outdated:
            self._send(HTTPStatus.RESET_CONTENT, b"")
        except (EngineError, OSError, msgspec.DecodeError) as error:  # a folder has changed
            self._send(HTTPStatus.INTERNAL_SERVER_ERROR, str(error).encode(errors="replace"))
        except (LookupError, ValueError):
            self._send(HTTPStatus.NOT_FOUND, b"There is no such page.")
        else:
            self._send(HTTPStatus.OK, body, "application/json")

    def _send(self, status: HTTPStatus, body: bytes, kind: str = "text/plain") -> None:
        headers = {
            "Content-Type": f"{kind}; charset=utf-8",
            "Content-Length": str(len(body)),
            "Content-Security-Policy": f"{content_policy(is_served=True)}; frame-ancestors 'none'",
            "Cache-Control": "no-store",
            "Cross-Origin-Resource-Policy": "same-origin",
            "Referrer-Policy": "no-referrer",
            "X-Content-Type-Options": "nosniff",
        }
        with suppress(ConnectionError):  # the tab was closed
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)
