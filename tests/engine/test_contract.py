"""Mistakes in a benchmark or a model of the user's own."""

from importlib.metadata import EntryPoint, EntryPoints

import numpy
import pytest

from checkers import RewardBench, RewardBenchGen
from engine import Benchmark, Engine, InputError, Item, Outcome, Sample, Scores, plugins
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


@pytest.mark.parametrize("score", [True, 1, numpy.float32(1), numpy.float64(1), numpy.True_])
async def test_any_kind_of_number_is_recorded_as_a_plain_one(score):
    await Engine().run(evaluating_to(Outcome(score=score, detail={"raw": score})), "run")
    [result] = read_jsonl("run/results.jsonl")
    assert (repr(result["score"]), result["detail"]) == ("1.0", {"raw": 1})


MISTAKES = {
    "has no method `summarize`": but(summarize=Benchmark.summarize),
    "that yields each item": but(items=lambda self, data: (yield Item("1", 1))),
    "evaluate must be an `async def`": but(evaluate=lambda self, item, ports: Outcome()),
    "must yield each Item, not dict": yielding({}),
    "are strings": yielding(Item(1, "data")),
    "must return an Outcome, not float": evaluating_to(1.0),
    "from 0 to 1, not 7": evaluating_to(Outcome(score=7)),
    "from 0 to 1, not '1'": evaluating_to(Outcome(score="1")),
    "from 0 to 1, not nan": evaluating_to(Outcome(reference_score=float("nan"))),
    "status is one of": evaluating_to(Outcome(status="failed")),
    "`detail` is a mapping": evaluating_to(Outcome(detail="ok")),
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
    with pytest.raises(InputError, match="async def score"):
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
