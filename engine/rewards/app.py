"""The routes of `engine serve`."""

import asyncio
import base64
import binascii
import hmac
import logging
from codecs import BOM_UTF8
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from time import monotonic
from typing import TypeVar

import msgspec
import prometheus_client
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp

from engine.datasets.nesting import TOO_DEEP
from engine.errors import InputError, RunStopped, unknown
from engine.rewards import openrlhf, protocol
from engine.rewards.job import NOT_FOR_THE_ROW, Reward, Rewarded, Source, reason_of
from engine.rewards.metrics import Metrics
from engine.rewards.mix import PARTS, Mix
from engine.rewards.protocol import TOKEN_VARIABLE
from engine.rewards.requests import Body, Capacity, JsonResponse, Refused, unless_client_leaves
from engine.running.scorer import Fields

T = TypeVar("T")

Handler = Callable[[Request, str, bytes], Awaitable[object]]

log = logging.getLogger("engine")

_SHUTTING_DOWN = "the server is shutting down; try again"
_CLIENT_LEFT = 499
_LARGEST_BODIES_HELD = 16
_SECONDS_BETWEEN_WARNINGS = 10.0


class RewardService:
    """`max_body` is in bytes, and `max_queue` in rows that are being scored or wait to be."""

    def __init__(
        self,
        rewards: Mapping[str, Reward],
        mixes: Mapping[str, Mix],
        *,
        token: str | None,
        max_body: int,
        max_queue: int,
    ) -> None:
        self._scorers = rewards
        self._rewards: Mapping[str, Source] = {**rewards, **mixes}
        self._token = token and token.encode()
        self._max_body = max_body
        self._bytes = Capacity(_LARGEST_BODIES_HELD * max_body, "bytes")
        self._rows = Capacity(max_queue, "rows")
        self._metrics = Metrics(
            {name: each.job.control.progress for name, each in rewards.items()},
            lambda: self._rows.used,
        )
        self._warned_at: dict[str, float] = {}

    def app(self) -> Router:
        def posted(path: str, handle: Handler) -> Route:
            return Route(path, partial(self._answer, handle), methods=["POST"])

        return Router(
            routes=[
                posted("/rewards/{name}", self._native),
                posted("/rewards/{name}/openrlhf", self._openrlhf),
                Route("/health", self._health),
                Route("/metrics", self._show_metrics),
            ]
        )

    async def _health(self, request: Request) -> Response:
        if any(each.job.task.is_done for each in self._scorers.values()):
            return JsonResponse({"status": "failed"}, 503)
        if any(each.is_out_of_budget for each in self._scorers.values()):
            return JsonResponse({"status": "budget reached"}, 503)
        return JsonResponse({"status": "ok"})

    async def _show_metrics(self, request: Request) -> Response:
        try:
            self._check_caller(request)
        except Refused as refused:
            return refused.response()
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _native(self, request: Request, name: str, body: bytes) -> object:
        asked = _decoded(body, protocol.Request)
        return protocol.Response(*await self._score(name, asked.rows, asked.deadline))

    async def _openrlhf(self, request: Request, name: str, body: bytes) -> object:
        on_failure, deadline = _number(request, "on_failure"), _number(request, "deadline")
        if deadline is not None and deadline <= 0:
            raise InputError("`deadline` in the address must be a positive number of seconds")
        rows = _decoded(body, openrlhf.Request).rows()
        rewards, results = await self._score(name, rows, deadline)
        if on_failure is None and None in rewards:
            result = results[rewards.index(None)]
            raise Refused(
                "unscored",
                f"{reason_of(result)}; OpenRLHF takes no null, so "
                "add ?on_failure=NUMBER to the address to say what such a sample earns",
            )
        return openrlhf.reply(rewards, on_failure)

    async def _answer(self, handle: Handler, request: Request) -> ASGIApp:
        began, name = monotonic(), request.path_params["name"]
        with (body := Body(request, self._max_body, self._bytes)):
            response = await self._respond(handle, request, name, body)
        # Only known names become labels, or callers could make the metrics grow without end.
        self._metrics.requests[name if name in self._rewards else "", response.status_code] += 1
        if response.status_code == 200:
            self._metrics.latency[name].observe(monotonic() - began)
        return response if body.is_whole else lambda _, __, send: body.refuse(response, send)

    async def _respond(self, handle: Handler, request: Request, name: str, body: Body) -> Response:
        try:
            self._check_caller(request)
            if name not in self._rewards:
                raise Refused("not_found", str(unknown("reward", name[:80], self._rewards)))
            work = handle(request, name, await body.read())
            return JsonResponse(await unless_client_leaves(request, work))
        except ClientDisconnect:
            return Response(status_code=_CLIENT_LEFT)
        except asyncio.CancelledError:  # from uvicorn, which would answer 500 and log a traceback
            return Refused("busy", _SHUTTING_DOWN).response()
        except InputError as error:
            return Refused("bad_input", str(error)).response()
        except RunStopped as error:
            if any(each.job.is_closed for each in self._scorers.values()):
                return Refused("busy", _SHUTTING_DOWN).response()
            self._warn(name, f"stopped: {error}")
            return Refused("stopped", str(error)).response()
        except Refused as refused:
            return refused.response()

    def _check_caller(self, request: Request) -> None:
        headers = dict(request.headers.raw)
        if self._token:
            given = _token_in(headers.get(b"authorization", b""))
            if not hmac.compare_digest(given, self._token):
                raise Refused("unauthorized", f"send the server's token: set {TOKEN_VARIABLE}")
        elif b"origin" in headers:  # any page that the user opens can reach loopback
            raise Refused("unauthorized", f"web pages need a token: set {TOKEN_VARIABLE}")

    async def _score(self, name: str, rows: Sequence[Fields], deadline: float | None) -> Rewarded:
        if len(rows) > (most := self._rows.limit):
            raise Refused("too_large", f"a request has at most {most:,} rows (--max-queue)")
        self._rows.take(len(rows))
        try:
            source = self._rewards[name]
            rewarded = await source.rewards_of(await source.read(rows), deadline)
        finally:
            self._rows.release(len(rows))
        self._count(name, rewarded)
        return rewarded

    def _count(self, name: str, rewarded: Rewarded) -> None:
        for reward, result in zip(*rewarded, strict=True):
            outcome = "unscored" if reward is None else "repeated" if result.resumed else "scored"
            self._metrics.rows[name, outcome] += 1
            for part, value in (("", reward), *result.detail.get(PARTS, {}).items()):
                if value is not None:
                    self._metrics.values[name, part].add(value)
            if reward is None and (reason := reason_of(result)) != NOT_FOR_THE_ROW:
                self._warn(name, f"no reward: {reason}")

    def _warn(self, name: str, message: str) -> None:
        if (now := monotonic()) >= self._warned_at.get(name, 0.0) + _SECONDS_BETWEEN_WARNINGS:
            self._warned_at[name] = now
            log.warning("%s: %s", name, message)


def _token_in(authorization: bytes) -> bytes:
    """A bearer token, or the password of an address: OpenRLHF can send no header of its own."""
    scheme, _, value = authorization.partition(b" ")
    if scheme.lower() != b"basic":
        return value.strip() if scheme.lower() == b"bearer" else b""
    try:
        return base64.b64decode(value).partition(b":")[2]
    except binascii.Error:
        return b""


def _number(request: Request, name: str) -> float | None:
    try:
        written = request.query_params.get(name)
        return None if written is None else msgspec.json.decode(written, type=float)
    except msgspec.DecodeError:
        raise InputError(f"`{name}` in the address must be a number, such as 0.5") from None


def _decoded(body: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(body.removeprefix(BOM_UTF8), type=kind)
    except RecursionError:
        raise InputError(f"a row {TOO_DEEP}") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        fields = ", ".join(f"`{name}`" for name in kind.__struct_fields__)  # type: ignore[attr-defined]
        raise InputError(f"the body must be a JSON object with {fields}: {error}") from None
