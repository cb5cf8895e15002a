"""Mistakes in a benchmark or a model of the user's own."""

import asyncio
import math
from importlib.metadata import EntryPoint, EntryPoints

import numpy
import pytest

from checkers import RewardBench, RewardBenchGen
from engine import (
    Benchmark,
    Completion,
    Engine,
    Estimate,
    InputError,
    Item,
    Outcome,
    Sample,
    Scores,
    Usage,
    plugins,
)
from tests.support import pairs, read_jsonl


class Sound(Benchmark, kw_only=True, frozen=True):
    async def items(self, data):
        yield Item("1", "data")

    async def evaluate(self, item, ports):
        return Outcome(score=1.0)

    def summarize(self, results):
        scores = Sample()
        for result in results:
            scores.add(result.score)
        return Scores(metrics={"accuracy": scores.estimate()})


def but(**methods):
    return type(Sound)("Sound", (Sound,), methods)()


def evaluating_to(outcome):
    async def evaluate(self, item, ports):
        return outcome

    return but(evaluate=evaluate)


def yielding(item):
    async def items(self, data):
        yield item

    return but(items=items)


def out_of_range(self, results):
    scores = Sample()
    scores.add(7)
    return Scores(metrics={"mean": scores.estimate()})


@pytest.mark.parametrize(
    "score", [True, 1, 1 + 2e-16, numpy.float32(1), numpy.float64(1), numpy.True_]
)
async def test_any_kind_of_number_is_recorded_as_a_plain_one(score):
    await Engine().run(evaluating_to(Outcome(score=score, detail={"raw": score})), "run")
    [result] = read_jsonl("run/results.jsonl")
    assert (repr(result["score"]), result["detail"]) == ("1.0", {"raw": score})


MISTAKES = {
    "has no method `evaluate`": but(evaluate=Benchmark.evaluate),
    "that yields each item": but(items=lambda self, data: (yield Item("1", 1))),
    "`evaluate` must be an `async def`": but(evaluate=lambda self, item, ports: Outcome()),
    "must yield each Item, not dict": yielding({}),
    "are strings": yielding(Item(1, "data")),
    "must return an Outcome, not float": evaluating_to(1.0),
    "from 0 to 1, not 7": evaluating_to(Outcome(score=7)),
    "from 0 to 1, not '1'": evaluating_to(Outcome(score="1")),
    "from 0 to 1, not nan": evaluating_to(Outcome(reference_score=float("nan"))),
    "status is one of": evaluating_to(Outcome(status="failed")),
    "`detail` is a mapping": evaluating_to(Outcome(detail="ok")),
    "are strings, unlike .'1', 0": yielding(Item("1", "data", subset=0)),
    "`error` is a message": evaluating_to(Outcome(status="error", error=ValueError())),
    "cannot be written as JSON": evaluating_to(Outcome(detail={(1, 2): 3})),
    "Needs.compute=True": but(evaluate=lambda self, item, ports: ports.compute(len, "")),
    "no values": but(summarize=lambda self, results: Sample().estimate()),
    "finite": but(summarize=lambda self, results: Scores(metrics={"a": Estimate(math.nan, 0, 1)})),
    "must return Scores, not dict": but(summarize=lambda self, results: {}),
    "is an Estimate": but(summarize=lambda self, results: Scores(metrics={"accuracy": 0.5})),
    "their mean is 7": but(summarize=out_of_range),
}


@pytest.mark.parametrize("message", MISTAKES)
async def test_a_mistake_is_named_and_the_folder_serves_once_it_is_mended(message):
    with pytest.raises(InputError, match=message):
        await Engine().run(MISTAKES[message], "run")
    assert (await Engine().run(Sound(), "run")).metrics["accuracy"].value == 1


class NotAsync:
    def score(self, messages):
        return 1.0


class BareText:
    async def complete(self, request):
        return "[[A]]"


async def test_a_mistake_in_a_model_is_named():
    with pytest.raises(InputError, match="`score` must be an `async def`"):
        await Engine().run(RewardBench(model=NotAsync(), dataset=pairs(1)))
    with pytest.raises(InputError, match="must return a Completion, not str"):
        await Engine().run(RewardBenchGen(model=BareText(), dataset=pairs(1)))


def test_a_provider_must_be_one():
    with pytest.raises(InputError, match="must be a Provider"):
        Engine(providers={"lab": {"base_url": "http://127.0.0.1:1"}})


@pytest.mark.parametrize("value", ["no_such_module:Sums", "engine:Sums"])
def test_an_entry_point_that_leads_nowhere_is_named(monkeypatch, value):
    point = EntryPoint("sums", value, "async_eval_engine.typos")
    monkeypatch.setattr(plugins, "_installed", lambda: EntryPoints([point]))
    with pytest.raises(InputError, match=f"sums = {value} cannot be loaded"):
        plugins.load("typos", "sums")


async def test_any_awaitable_will_do_for_a_score():
    class InAThread:
        def score(self, messages):
            return asyncio.get_running_loop().run_in_executor(None, len, messages[-1].content)

    summary = await Engine().run(RewardBench(model=InAThread(), dataset=pairs(2)))
    assert summary.metrics["accuracy"].value == 1


class Replies:
    def __init__(self, reply):
        self.reply = reply

    async def complete(self, request):
        return self.reply


@pytest.mark.parametrize("fields", [{"finish": "end_turn"}, {"usage": Usage(3, 1, None)}])
async def test_a_reply_that_could_not_be_read_back_never_reaches_the_folder(fields):
    def judged_by(reply):
        return Engine().run(RewardBenchGen(model=Replies(reply), dataset=pairs(2)), "run")

    with pytest.raises(InputError, match="Completion that is not valid"):
        await judged_by(Completion("[[A]]", **fields))
    assert (await judged_by(Completion("\ud83d [[A]]"))).counts.scored == 2
    assert {call["reply"]["text"] for call in read_jsonl("run/calls.jsonl")} == {"? [[A]]"}


async def test_a_model_with_no_name_is_not_taken_for_the_last_one_in_silence(caplog):
    for warned in (False, True):
        model = Replies(Completion("[[A]]"))
        await Engine().run(RewardBenchGen(model=model, dataset=pairs(1)), "run")
        assert ("earlier <Replies>" in caplog.text) == warned


async def test_an_identity_is_compared_as_it_is_saved():
    benchmark = but(identity=lambda self: {"stops": ("a", "b")})
    for _ in range(2):
        await Engine().run(benchmark, "run")
    assert len(read_jsonl("run/results.jsonl")) == 1
