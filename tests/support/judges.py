"""Judges whose replies a test decides."""

import json
import re
from pathlib import Path

from engine import Completion, Engine
from tests.support import read_jsonl


class Scripted:
    """`reply` is a text, a whole completion, or a function of the user message that gives one."""

    def __init__(self, reply, name="scripted"):
        self.name, self.requests, self._reply = name, [], reply

    async def complete(self, request):
        self.requests.append(request)
        reply = self._reply(request.messages[-1].content) if callable(self._reply) else self._reply
        return Completion(reply) if isinstance(reply, str) else reply


def block(tag, text):
    return re.search(f"<{tag}>\n(.*?)\n</{tag}>", text, re.DOTALL)[1]


def echo(text):
    """The reply of a rater who says whatever the answer does."""
    return block("answer", text)


async def run(benchmark, out="run"):
    """The summary, and the results in the order of the rows."""
    async with Engine() as engine:
        summary = await engine.run(benchmark, out)
    results = {result["id"]: result for result in read_jsonl(f"{out}/results.jsonl")}
    return summary, [results[item["id"]] for item in read_jsonl(f"{out}/items.jsonl")]


def best_of(name, chosen, rejected, subset="Math", prompt="Which?"):
    return {"id": name, "subset": subset, "prompt": prompt, "chosen": chosen, "rejected": rejected}


def read_json(path):
    return json.loads(Path(path).read_bytes())
