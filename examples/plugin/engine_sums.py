"""After `pip install examples/plugin`: engine run sums --model calculator/exact --count 50"""

import random
import re
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Annotated

import engine


class Sums(engine.ChatBenchmark, kw_only=True, frozen=True):
    """Can a model add two numbers?"""

    count: Annotated[int, engine.Option("How many sums to ask.", "input")] = 20

    async def items(self, data: engine.Data) -> AsyncIterator[engine.Item[list[int]]]:
        draw = random.Random(self.seed)
        for number in range(self.count):
            yield engine.Item(str(number), draw.sample(range(1000), 2))

    async def evaluate(self, item: engine.Item[list[int]], ports: engine.Ports) -> engine.Outcome:
        question = engine.Message("user", "What is {} plus {}?".format(*item.data))
        reply = await ports.complete(self.request([question], temperature=0.0, max_tokens=256))
        if not (numbers := re.findall(r"\d+", reply.answer)):
            return engine.Outcome(status="unreadable", detail={"reply": reply.text})
        is_right = numbers[-1] == str(sum(item.data))
        return engine.Outcome(score=float(is_right), detail={"reply": reply.text})

    def summarize(self, results: Iterable[engine.Result]) -> engine.Scores:
        scores = engine.Sample()
        for result in results:
            scores.add(result.score)
        return engine.Scores(metrics={"accuracy": scores.estimate()})


class Calculator:
    async def complete(self, request: engine.ChatRequest) -> engine.Completion:
        numbers = re.findall(r"\d+", request.messages[-1].content)
        return engine.Completion(str(sum(map(int, numbers))))


@asynccontextmanager
async def open_calculator(spec: engine.ModelSpec) -> AsyncIterator[engine.ChatModel]:
    yield Calculator()
