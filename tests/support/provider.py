"""A provider on loopback that speaks both protocols, records what it is sent and injects faults."""

import asyncio
import inspect
import json
import re
import threading
import time

from aiohttp import web


def longer_wins(body):
    """The reply of a judge that prefers the longer answer, and approves of one that is alone."""
    answers = dict(re.findall(r"<answer_(\w)>\n(.*?)\n</answer_\1>", user_text(body), re.DOTALL))
    if not answers and (alone := re.search(r"\byes\b|from 1 to 10", user_text(body))):
        return "Having read it: [[yes]]" if "yes" in alone[0] else "Having read it: [[7]]"
    return f"Having weighed them: [[{max(answers, key=lambda k: len(answers[k]), default='A')}]]"


def user_text(body):
    return body["messages"][-1]["content"]


def completion(text, finish="stop", **extra):
    return {
        "id": "c",
        "object": "chat.completion",
        "choices": [
            {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": finish}
        ],
        "usage": {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110},
        **extra,
    }


def message(text, stop="end_turn"):
    return {
        "id": "m",
        "type": "message",
        "role": "assistant",
        "content": [{"type": "text", "text": text}],
        "stop_reason": stop,
        "usage": {"input_tokens": 100, "output_tokens": 10},
    }


def failure(status, text="no", headers=None, **fields):
    return web.json_response({"error": {"message": text, **fields}}, status=status, headers=headers)


RESET, CUT = object(), object()


class Provider:
    """`respond(body)`, plain or async, returns a reply's text, a whole JSON body, an aiohttp
    response, `RESET` or `CUT`. The server has a thread of its own, so subprocesses can call it."""

    def __init__(self, respond=longer_wins, ssl=None):
        self.respond = respond
        self.delay = 0.0
        self.bodies, self.headers, self.paths, self.times = [], [], [], []
        self.in_flight = self.most_in_flight = 0
        self.app = web.Application(client_max_size=2**28)
        self.app.router.add_post("/{prefix:.*}chat/completions", self._handle)
        self.app.router.add_post("/{prefix:.*}v1/messages", self._handle)
        self.app.router.add_post("/{prefix:.*}v1/responses", self._handle)
        self._ssl = ssl

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        self.root = f"http{'s' if self._ssl else ''}://127.0.0.1:{self._runner.addresses[0][1]}"
        self.url = f"{self.root}/v1"
        return self

    async def _start(self):
        self._runner = web.AppRunner(self.app, shutdown_timeout=0.05, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=self._ssl, backlog=1024).start()

    async def _stop(self):
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        await self._runner.cleanup()

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _handle(self, request):
        body = await request.json()
        self.bodies.append(body)
        self.headers.append({name.lower(): value for name, value in request.headers.items()})
        self.paths.append(request.raw_path)
        self.times.append(time.monotonic())
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            reply = self.respond(body)
            reply = await reply if inspect.isawaitable(reply) else reply
            await asyncio.sleep(self.delay)
        finally:
            self.in_flight -= 1
        return self._render(request, reply)

    def _render(self, request, reply):
        if reply is RESET or reply is CUT:
            if reply is CUT:
                request.transport.write(b'HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\n{"choi')
            request.transport.close()
            return web.Response()
        if isinstance(reply, str):
            reply = message(reply) if request.path.endswith("/messages") else completion(reply)
        if isinstance(reply, web.StreamResponse):
            return reply
        return web.Response(text=json.dumps(reply), content_type="application/json")
