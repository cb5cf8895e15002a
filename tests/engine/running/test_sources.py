"""A run reads its data once if the items fit in memory, and has the same results if they do not."""

from collections import Counter
from pathlib import Path

import pytest

import engine
from checkers import RewardBenchGen
from engine.running import resources
from tests.support import pairs, write_jsonl

readings = Counter()


class Talks(engine.Benchmark, kw_only=True, frozen=True):
    """Adds a turn to each item's data, as a benchmark may."""

    name: str
    size: int

    async def items(self, data):
        readings[self.name] += 1
        for number in range(10):
            yield engine.Item(str(number), ["x" * self.size])

    async def evaluate(self, item, ports):
        item.data.append("a reply")
        return engine.Outcome(score=1.0, detail={"readings": readings[self.name]})

    def summarize(self, results):
        return engine.Scores(detail={"readings": [r.detail["readings"] for r in results]})

    def write_files(self, run):
        assert [item.data for item in run.items()] == [["x" * self.size]] * 10


async def test_data_is_read_once_and_memory_given_back_whether_or_not_a_run_fits(monkeypatch):
    monkeypatch.setattr(resources, "_HELD_ITEMS_BYTES", 100_000)
    async with engine.Engine() as shared:
        for name, size in [("a", 7000), ("b", 12_000), ("c", 7000)]:
            summary = await shared.run(Talks(name=name, size=size))
            assert summary.detail["readings"] == [1] * 10
            assert shared._resources.item_memory.left == 100_000


@pytest.mark.parametrize("name", ["eval-set-scores/judge.json", "items.jsonl"])
async def test_the_files_are_the_same_either_way(provider, monkeypatch, name):
    write_jsonl("pairs.jsonl", [{**row, "subset": "hep-go"} for row in pairs(20)])
    benchmark = RewardBenchGen(model="judge", base_url=provider.url, dataset="pairs.jsonl")
    for out, allowed in [("held", 2**20), ("read", 5000)]:
        monkeypatch.setattr(resources, "_HELD_ITEMS_BYTES", allowed)
        await engine.Engine().run(benchmark, out=out)
    assert Path("held", name).read_text() == Path("read", name).read_text()
