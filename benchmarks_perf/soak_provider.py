"""The soak's provider: two replicas that fail in every way, and keep one ledger.

It bills as a provider does, for each request that it begins to answer, whether or not the reply
arrives. Each folder asks for a model of its own, which is the account that is billed.
"""

import asyncio
import json
import logging
import multiprocessing
import random
import re
import socket
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from aiohttp import web

MAX_TOKENS = 200
PRICE_IN, PRICE_OUT = 1.0, 10.0  # dollars per million tokens
OVERRUNS = "overruns"
"""A model with this in its name thinks for up to three times its cap."""
LATE, LATE_FROM, LATE_TOKENS = "late", 300, 20_000
"""One with this in its name keeps to its cap at first, and from that row on thinks at length."""

FAULTS = {
    "500": 3,
    "529": 3,
    "429": 5,
    "error in a 200": 2,
    "reset before billing": 2,
    "reset after billing": 2,
    "cut": 2,
    "error midway": 1,
    "no counts": 1,
    "hang": 0.2,
    "outage": 0.2,
    "account blocked": 0.1,
    "none": 80,
}
FATES = {"firewall": 7, "too dear": 57, "too large": 107, "flagged": 207}  # rows that never pass
_BATCH_TAKES = 0.3

Json = dict[str, Any]


class Provider:
    def __init__(self, seed: int) -> None:
        self._draw = random.Random(seed)
        self._bills: defaultdict[str, float] = defaultdict(float)
        self._faults = Counter[str]()
        self._away_until: defaultdict[str, float] = defaultdict(float)
        self._asked: defaultdict[str, list[str]] = defaultdict(list)
        self._files: dict[str, bytes] = {}
        self._batches: dict[str, Json] = {}
        self._answered_in_batches = Counter[tuple[str, str]]()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/v1/ledger", self._ledger),
            web.post("/v1/chat/completions", self._chat),
            web.post("/v1/files", self._upload),
            web.get("/v1/files/{id}/content", self._download),
            web.post("/v1/batches", self._create_batch),
            web.get("/v1/batches", self._list_batches),
            web.get("/v1/batches/{id}", self._get_batch),
        ]

    async def _ledger(self, request: web.Request) -> web.Response:
        answered = self._answered_in_batches
        return web.json_response(
            {
                "bills": self._bills,
                "faults": self._faults,
                "asked": self._asked.pop(request.query.get("model", ""), []),
                "batches": len(self._batches),
                "paid twice": answered.total() - len(answered),
            }
        )

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        self._asked[body["model"]].append(str(_row(body)))
        fault = self._fault(request.host, body["model"])
        if refusal := _refusal(fault, _row(body)):
            return web.json_response(refusal[1], status=refusal[0])
        if fault == "reset before billing":
            return _hang_up(request)
        reply = self._bill(body, has_counts=fault != "no counts")
        await asyncio.sleep(self._draw.uniform(0, 0.02))
        if fault == "reset after billing":
            return _hang_up(request)
        return await (_stream if body.get("stream") else _whole)(request, reply, fault)

    async def _upload(self, request: web.Request) -> web.Response:
        file = (await request.post())["file"]
        assert isinstance(file, web.FileField)
        self._files[name := f"file{len(self._files)}"] = file.file.read()
        return web.json_response({"id": name})

    async def _download(self, request: web.Request) -> web.Response:
        content = self._files[request.match_info["id"]]
        if self._draw.random() < 0.2:
            return _hang_up(request, _head(content) + content[: len(content) // 2])
        return web.Response(body=content)

    async def _create_batch(self, request: web.Request) -> web.Response:
        asked, name = await request.json(), f"batch{len(self._batches)}"
        lines = map(json.loads, self._files[asked["input_file_id"]].splitlines())
        self._files[name] = "".join(json.dumps(self._line(line)) + "\n" for line in lines).encode()
        self._batches[name] = {"id": name, "created_at": time.time(), "metadata": asked["metadata"]}
        await asyncio.sleep(0.1)  # for a kill to fall between the batch and its id
        is_lost = self._draw.random() < 0.2
        return _hang_up(request) if is_lost else web.json_response(self._batches[name])

    async def _list_batches(self, request: web.Request) -> web.Response:
        return web.json_response({"data": [*reversed(self._batches.values())], "has_more": False})

    async def _get_batch(self, request: web.Request) -> web.Response:
        batch = self._batches[request.match_info["id"]]
        if self._draw.random() < 0.1:
            return web.json_response(_error("try again"), status=500)
        if time.time() < batch["created_at"] + _BATCH_TAKES:
            return web.json_response({**batch, "status": "in_progress"})
        return web.json_response({**batch, "status": "completed", "output_file_id": batch["id"]})

    def _line(self, line: Json) -> Json:
        body, key = line["body"], line["custom_id"]
        self._asked[body["model"]].append(key)
        [fault] = self._draw.choices(["500", "expired", "no counts", "none"], [2, 2, 1, 95])
        self._faults[fault] += 1
        if fault == "expired":
            return {"custom_id": key, "error": {"code": "batch_expired", "message": "too late"}}
        if not (outcome := _refusal(fault, _row(body))):
            outcome = 200, self._bill(body, has_counts=fault != "no counts")
            self._answered_in_batches[body["model"], key] += 1
        return {"custom_id": key, "response": {"status_code": outcome[0], "body": outcome[1]}}

    def _fault(self, host: str, model: str) -> str:
        [fault] = self._draw.choices(list(FAULTS), list(FAULTS.values()))
        for lasting, where in (("outage", host), ("account blocked", model)):
            if fault == lasting:
                self._away_until[where] = time.monotonic() + 0.3
            fault = lasting if time.monotonic() < self._away_until[where] else fault
        self._faults[fault] += 1
        return fault

    def _bill(self, body: Json, *, has_counts: bool) -> Json:
        """The judge is always right. Its thinking shows only in the total of tokens."""
        prompt = body["messages"][-1]["content"]
        tokens_in = sum(len(message["content"]) for message in body["messages"]) // 4
        most = MAX_TOKENS * (3 if OVERRUNS in body["model"] else 1)
        tokens_out = self._draw.randint(MAX_TOKENS // 2, most)
        if LATE in body["model"] and _row(body) >= LATE_FROM:
            tokens_out = LATE_TOKENS
        elif OVERRUNS not in body["model"]:
            tokens_out = min(tokens_out, body["max_tokens"])
        self._bills[body["model"]] += (tokens_in * PRICE_IN + tokens_out * PRICE_OUT) / 1e6
        verdict = "[[A]]" if prompt.find("GOOD") < prompt.find("BAD") else "[[B]]"
        # A part of this text has the wrong verdict.
        text = f"Not {'[[B]]' if 'A' in verdict else '[[A]]'}. My verdict: {verdict}"
        choice = {"index": 0, "message": {"content": text}, "finish_reason": "stop"}
        usage = {"prompt_tokens": tokens_in, "completion_tokens": 5}
        usage["total_tokens"] = tokens_in + tokens_out
        return {"choices": [choice], "usage": usage if has_counts else None}


async def _whole(request: web.Request, reply: Json, fault: str) -> web.Response:
    content = json.dumps(reply).encode()
    if fault == "hang":
        await asyncio.sleep(2)
    if fault == "error midway":
        return web.json_response({**_error("the upstream failed"), "usage": reply["usage"]})
    if fault == "cut":
        return _hang_up(request, _head(content) + content[:40])
    return web.Response(body=content, content_type="application/json")


async def _stream(request: web.Request, reply: Json, fault: str) -> web.StreamResponse:
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)

    async def send(delta: Json, finish: str | None = None, **more: object) -> None:
        event = {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}], **more}
        await response.write(f"data: {json.dumps(event)}\n\n".encode())

    start, _, end = reply["choices"][0]["message"]["content"].partition(".")
    await send({"content": f"{start}."})
    while fault == "hang":  # until the client leaves
        await asyncio.sleep(0.1)
        await send({"content": ""})
    if fault == "error midway":
        await send({}, **_error("the upstream failed", code="502"))
    elif fault != "cut":
        await send({"content": end})
        await send({}, "stop", usage=reply["usage"])
        await response.write(b"data: [DONE]\n\n")
    return response


def _row(body: Json) -> int:
    """The engine's test of whether the account is blocked belongs to no row."""
    found = re.search(r"Question (\d+)", body["messages"][-1]["content"])
    return int(found[1]) if found else -1


def _refusal(fault: str, row: int) -> tuple[int, Json] | None:
    """The replies that cost nothing."""
    if fault == "outage":
        return 503, _error("no healthy upstream")
    if fault == "account blocked":
        return 400, _error("This request cannot be served.", code="cyber_policy")
    if row == FATES["firewall"]:
        return 403, _error("Blocked")
    if row == FATES["too dear"]:
        return 402, _error("This request requires more credits, or fewer max_tokens.")
    if row == FATES["too large"]:
        return 429, _error("Request too large on tokens per min: Limit 30000, Requested 41000.")
    if row == FATES["flagged"]:
        return 400, _error("Invalid prompt: it was flagged.", code="invalid_prompt")
    if fault == "error in a 200":
        return 200, _error("the upstream failed", code="502")
    return (int(fault), _error("try again")) if fault.isdecimal() else None


def _error(message: str, **fields: str) -> Json:
    return {"error": {"message": message, **fields}}


def _head(content: bytes) -> bytes:
    return b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % len(content)


def _hang_up(request: web.Request, after: bytes = b"") -> web.Response:
    if request.transport:
        request.transport.write(after)
        request.transport.close()
    return web.Response()


def _serve(seed: int, listeners: list[socket.socket]) -> None:
    logging.disable()  # of the requests that a killed client left half sent
    app = web.Application(client_max_size=2**26)
    app.add_routes(Provider(seed).routes())
    web.run_app(app, sock=listeners, print=None)


@contextmanager
def serving(seed: int) -> Iterator[list[str]]:
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        server = multiprocessing.get_context("fork").Process(target=_serve, args=(seed, [a, b]))
        server.start()
        try:
            yield [f"http://127.0.0.1:{each.getsockname()[1]}/v1" for each in (a, b)]
        finally:
            server.kill()
            server.join()
