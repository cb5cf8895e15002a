"""Runs a benchmark that grades responses, and reads what it found."""

import gzip
import json

from engine import Completion, Engine


class Says:
    """A model that gives these replies in turn. One may be a function of the last message."""

    name = "says"

    def __init__(self, *replies):
        self.replies, self.requests = list(replies), []

    async def complete(self, request):
        self.requests.append(request)
        if isinstance(reply := self.replies.pop(0), Exception):
            raise reply
        reply = reply(request.messages[-1].content) if callable(reply) else reply
        return reply if isinstance(reply, Completion) else Completion(reply)


async def run(benchmark, out=None):
    async with Engine() as engine:
        return await engine.run(benchmark, out=out)


async def score(benchmark, rows):
    async with Engine() as engine, engine.scorer(benchmark) as scorer:
        return await scorer.score(rows)


def values(summary):
    return {name: round(each.value, 4) for name, each in summary.metrics.items()}


def read_gzipped(path):
    return list(map(json.loads, gzip.decompress(path.read_bytes()).splitlines()))
