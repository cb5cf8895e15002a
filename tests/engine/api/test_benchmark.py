"""A stranger's benchmark gets what the built-in ones get."""

import json
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import astuple

from engine import Benchmark, ChatRequest, Engine, Item, Message, Outcome
from engine.api.stats import wilson
from engine.digests import digest
from tests.support import engine, read_jsonl

SOURCE = '''
import beside
import engine
from beside import WORDS


def length(text):
    return len(text)


class Words(engine.ChatBenchmark, kw_only=True, frozen=True):
    """Asks twice about each word."""

    repeat: int = 1

    def needs(self):
        return engine.Needs(chat=self.members, compute=True)

    async def items(self, data):
        for word in WORDS:
            yield engine.Item(word, word, metadata={"initial": word[0]})

    async def evaluate(self, item, ports):
        if item.id == "broken":
            raise engine.ItemError("no")
        request = self.request([engine.Message("user", item.data)], max_tokens=9)
        replies = await engine.gather(ports.complete(request) for _ in range(2))
        return engine.Outcome(score=float(await ports.compute(length, replies[0].text) > 0))

    def summarize(self, results):
        return engine.Scores(detail={"initials": [r.metadata["initial"] for r in results]})

    def write_files(self, run):
        (run.folder / "words.txt").write_text(" ".join(item.data for item in run.items()))
'''


@pytest.fixture
def source():
    Path("mine").mkdir()
    Path("mine/words.py").write_text(SOURCE)
    Path("mine/beside.py").write_text('WORDS = ["apple", "broken", "cherry"]\nevaluate = len')


def test_a_benchmark_in_a_file_runs_resumes_and_is_rescored(source, provider):
    command = ["run", "mine/words.py:Words", "--model", "openai/m", "--base-url", provider.url]
    assert json.loads(engine(*command, "--dry-run", "--json").stdout)["requests"] == 4
    for _ in range(2):
        summary = json.loads(engine(*command, "--repeat", "2", "--json").stdout)
    assert len(provider.bodies) == 4
    assert (summary["benchmark"], summary["detail"]) == ("Words", {"initials": ["a", "b", "c"]})
    [folder] = Path("runs").glob("Words-*")
    assert (folder / "words.txt").read_text() == "apple broken cherry"
    rescored = engine("rescore", folder, "--json", "--code", "mine/words.py:Words")
    assert json.loads(rescored.stdout)["metrics"] == summary["metrics"]
    assert read_jsonl(folder / "items.jsonl")[0]["metadata"] == {"initial": "a"}


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("mine/words.py", "it has: Words"),
        ("mine/words.py:Word", "it has: Words"),
        ("mine/words.py:length", "it has: Words"),
        ("words.py:Words", "words.py: no such file"),
        ("bad.py:A", "bad.py:2: NameError"),
    ],
)
def test_a_wrong_reference_is_named(source, reference, message):
    Path("bad.py").write_text("\nnothing")
    ran = engine("run", reference)
    assert ran.returncode == 2
    assert message in ran.stderr


@pytest.mark.parametrize(
    ("kind", "values", "released"),
    [
        (Message, ("user", "?"), {"role": "user", "content": "?"}),
        (ChatRequest, ([], 5), {"messages": [], "max_tokens": 5}),
    ],
)
def test_a_new_field_leaves_the_keys_of_recorded_calls_alone(kind, values, released):
    class Later(kind, frozen=True):
        added: str | None = None

    assert digest(Later(*values)) == digest(kind(*values))
    assert msgspec.to_builtins(kind(*values)) == released


class Plain(Benchmark, kw_only=True, frozen=True):
    async def items(self, data):
        for n in range(40):
            for attempt in (1, 2):
                yield Item(str(n), n, attempt, subset="low" if n < 10 else "high")

    async def evaluate(self, item, ports):
        return Outcome(score=float(item.data < 10))


@pytest.mark.anyio
async def test_with_no_summarize_it_gets_its_mean_and_subsets_clustered_by_item():
    async with Engine() as shared:
        summary = await shared.run(Plain())
    assert astuple(summary.metrics["score"]) == pytest.approx(astuple(wilson(0.25, 40)))
    assert {name: each.value for name, each in summary.subsets.items()} == {"high": 0, "low": 1}


@pytest.mark.parametrize(
    "line",
    [
        'precision: str = "bf16"',
        "shuffle: bool = False",
        "columns: int = 3",
        "needs: int = 1",
        "def keep_inputs(self): pass",
        "n_concurrent: int = 2",
        'out: str = "x"',
    ],
)
def test_a_name_of_the_engines_gets_one_clear_error(line):
    Path("mine.py").write_text(
        f"import engine\nclass Mine(engine.Benchmark, kw_only=True, frozen=True):\n    {line}"
    )
    finished = engine("run", "mine.py:Mine")
    name = line.removeprefix("def ").partition("(")[0].partition(":")[0]
    assert finished.returncode == 2 and f"Mine.{name} has the name of" in finished.stderr
