"""Every benchmark goes through every mode, as all get their ports from one place.

The Ray tests take the same commands to a cluster.
"""

import asyncio
import json
import shutil
from importlib.metadata import entry_points
from pathlib import Path

import pytest
from msgspec import to_builtins

from benchmarks_perf.featurebench_tasks import CORRECT, edit, task, write_files
from engine import Engine, plugins
from engine.api import options
from engine.cli import flags
from engine.cli.main import build_parser, main
from tests.support import ROOT, afresh, read_jsonl, write_jsonl
from tests.support.batches import BatchProvider
from tests.support.docker import image
from tests.support.provider import longer_wins, user_text
from tests.support.sandboxes import sandbox

JUDGE = "--model openai/judge --base-url {url} --price 1,2"
COMMANDS = {
    "rewardbench": "--model baseline/length --dataset pairs.jsonl",
    "rewardbench2": "--model baseline/length --dataset best_of.jsonl",
    "rewardbench-gen": f"{JUDGE} --dataset pairs.jsonl",
    "rewardbench2-gen": f"{JUDGE} --dataset best_of.jsonl",
    "judge": f"{JUDGE} --dataset pairs.jsonl --template rubric.j2 --scale 1 10",
    "generate": f"{JUDGE} --dataset pairs.jsonl",
    "arena": f"{JUDGE} --answers chosen.jsonl rejected.jsonl",
    "ifeval": f"{JUDGE} --dataset prompts.jsonl",
    "math": f"{JUDGE} --dataset problems.jsonl",
    "multiple-choice": f"{JUDGE} --dataset problems.jsonl",
    "code": f"{JUDGE} --dataset problems.jsonl",
    "check": f"{JUDGE} --dataset problems.jsonl --function rules.py:right",
    "featurebench": "-p predictions.jsonl --dataset tasks.jsonl",
}
NO_SCORER = {"arena", "featurebench"}  # an item needs more than one row
PROBLEMS = [
    {"id": n, "prompt": f"Give {n}.", "answer": n, "choices": [0, 1], "test": f"assert f() == {n}"}
    for n in (0, 1)
]


def respond(body):
    """Of the problems, it solves only the last."""
    if user_text(body).startswith(("Give 0.", "Give 1.")):
        return "The answer is 1.\n```\ndef f(): return 1\n```"
    return longer_wins(body)


def test_every_built_in_benchmark_is_listed():
    points = entry_points(group="async_eval_engine.benchmarks")
    assert COMMANDS.keys() == {p.name for p in points if p.value.startswith("checkers.")}


def lay_out_data(name):
    for file in (ROOT / "tests/format_1").glob("*.*"):
        shutil.copy(file, ".")
    for side in ("chosen", "rejected"):
        answers = [{**row, "response": row[side]} for row in read_jsonl("pairs.jsonl")]
        write_jsonl(f"{side}.jsonl", answers)
    write_jsonl("problems.jsonl", PROBLEMS)
    Path("rules.py").write_text("def right(response, answer): return f'is {answer}' in response")
    if name == "code":
        sandbox()
    if name == "featurebench":
        written = write_files(Path("agent"), [(task(image("TASK"), "a"), edit(CORRECT))])
        for file, place in zip(written, ["tasks.jsonl", "predictions.jsonl"], strict=True):
            shutil.copy(file, place)


def words(name, url):
    return ["run", name, *COMMANDS[name].format(url=url).split()]


def options_of(typed):
    return flags.given(build_parser(typed).parse_args(typed))


def benchmark_of(typed, *without):
    given = options_of(typed)
    kept = {option: value for option, value in given.items() if option not in without}
    return options.build(plugins.load("benchmarks", typed[1]), kept)


def outcomes(results):
    return {(each["id"], each["attempt"]): (each["status"], each["score"]) for each in results}


async def streamed(typed):
    async with Engine() as engine, engine.stream(benchmark_of(typed)) as results:
        return [to_builtins(result) async for result in results]


async def scored(typed):
    rows = read_jsonl(typed[typed.index("--dataset") + 1])
    async with Engine() as engine, engine.scorer(benchmark_of(typed, "dataset")) as scorer:
        return to_builtins(await scorer.score(rows))


@pytest.mark.parametrize("name", COMMANDS)
def test_every_mode_gives_the_same_results(name, capsys):
    def command(*arguments):
        assert main([*arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    lay_out_data(name)
    with BatchProvider() as provider:
        typed = words(name, provider.url)
        provider.respond = provider.respond_in_batch = respond
        rescore = "rescore", "live", "--code", "rules.py:right"
        forecast = command(*typed, "--dry-run")
        assert not provider.bodies
        summary = command(*typed, "--out", "live")
        assert (forecast["items"], forecast["requests"]) == (
            summary["counts"]["planned"],
            len(provider.bodies),
        )
        expected = outcomes(read_jsonl("live/results.jsonl"))
        if "problems.jsonl" in typed:
            assert expected == {("0", 1): ("scored", 0), ("1", 1): ("scored", 1)}
        assert afresh(command(*typed, "--out", "live")) == summary
        assert command(*typed, "--out", "live", "--dry-run")["items"] == 0
        if name != "featurebench":  # it has no replies to score again
            assert afresh(command(*rescore)) == summary
        if forecast["requests"]:
            command(*typed, "--out", "reused", "--reuse", "live")
            assert len(provider.bodies) == forecast["requests"]
            command(*typed, "--out", "batched", "--batch")
            for folder in ("reused", "batched"):
                assert outcomes(read_jsonl(f"{folder}/results.jsonl")) == expected
        assert outcomes(asyncio.run(streamed(typed))) == expected
        if name not in NO_SCORER:
            assert outcomes(asyncio.run(scored(typed))) == expected
        if name != "featurebench":
            files = {path: path.read_bytes() for path in Path("live").rglob("*.json*")}
            for data in Path().glob("*.jsonl"):
                data.unlink()
            Path("live/results.jsonl").write_text("")
            assert afresh(command(*rescore)) == summary
            assert outcomes(read_jsonl("live/results.jsonl")) == expected
            del files[Path("live/results.jsonl")], files[Path("live/summary.json")]
            assert files == {path: path.read_bytes() for path in files}
