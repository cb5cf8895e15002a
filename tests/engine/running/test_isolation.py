"""One run's rate, hung server, bug or use of descriptors does not harm another."""

import asyncio
import json
import resource
import shutil
import sys
from pathlib import Path

import pytest

from engine import (
    Artefacts,
    ChatBenchmark,
    Engine,
    InputError,
    Item,
    Outcome,
    RunStopped,
    Scores,
)
from engine.cli.main import main
from engine.cli.sweep import plan_sweep
from engine.tasks import gather, task_group
from tests.engine.running.test_resources import judge, until
from tests.support import engine as command
from tests.support import pairs, read_jsonl, write_jsonl
from tests.support.judging import judge_command
from tests.support.probes import Probe, question
from tests.support.provider import Provider, longer_wins


def few_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))


@pytest.mark.virtual_time
async def test_a_run_does_not_wait_in_line_for_another_runs_rate(provider):
    async with Engine() as engine:
        slow = await engine.start(judge(provider, pairs(100), rpm=0.01))
        await until(lambda: slow.progress.done)
        assert (await engine.run(judge(provider, pairs(3)))).complete
        assert slow.progress.done == 1


@pytest.mark.parametrize(
    ("limit", "answers_first", "same_server"), [(8, 0, True), (8, 20, True), (1, 0, False)]
)
@pytest.mark.virtual_time
async def test_a_hung_server_does_not_keep_every_slot(provider, limit, answers_first, same_server):
    async def hang(body):
        if body["model"] == "hung" and len(provider.bodies) > answers_first:
            await asyncio.Event().wait()
        return longer_wins(body)

    provider.respond = hang
    with Provider() as other:
        async with Engine(limit) as engine:
            hung = asyncio.create_task(engine.run(judge(provider, pairs(99), "openai/hung")))
            await until(lambda: len(provider.bodies) == limit + answers_first)
            healthy = judge(provider if same_server else other, pairs(50))
            assert (await engine.run(healthy)).counts.scored == 50
            hung.cancel()
    assert provider.most_in_flight <= limit * 1.5


@pytest.mark.virtual_time
async def test_one_model_never_has_more_than_the_limit_in_flight(provider):
    provider.delay = 1.6
    async with Engine(4) as engine:
        first = await engine.start(judge(provider, pairs(4)))
        await until(lambda: provider.in_flight == 4)
        await engine.run(judge(provider, pairs(1)))
        await first.wait()
    assert provider.most_in_flight == 4


class OwnConcurrency(ChatBenchmark, kw_only=True, frozen=True):
    style: str

    async def items(self, data):
        for number in range(45):
            yield Item(str(number), number)

    async def evaluate(self, item, ports):
        calls = [ports.complete(question(f"{item.id} {n}")) for n in range(2)]
        if self.style == "group":
            async with asyncio.TaskGroup() as group:
                for call in calls:
                    group.create_task(call)
        else:
            await asyncio.gather(*calls, return_exceptions=True)
        return Outcome(score=1.0)

    def summarize(self, results):
        return Scores()


@pytest.mark.parametrize("style", ["group", "swallow"])
async def test_a_spent_budget_stops_a_benchmark_that_runs_its_own_tasks(provider, style):
    options = {"base_url": provider.url, "price": "1000,1000", "max_cost": 0.5}
    async with Engine(2) as engine:
        with pytest.raises(RunStopped, match="budget") as stopped:
            await engine.run(OwnConcurrency(model="openai/m", style=style, **options), "run")
    counts = stopped.value.summary.counts
    assert counts.error == 0
    assert counts.scored <= len(read_jsonl("run/calls.jsonl")) // 2 < 45


@pytest.mark.parametrize(
    "artefacts",
    [
        Artefacts("../out", {"a": b""}),
        Artefacts("logs", {"/etc/a": b""}),
        Artefacts("logs", {"x" * 300: b""}),
        Artefacts("logs", {"a": b"", "a/b": b""}),
        Artefacts("logs", {"a": "text"}),
        Artefacts("summary.json", {"a": b""}),
        Artefacts("a\0", {}),
    ],
)
async def test_a_bad_artefact_fails_its_own_item(artefacts):
    async def body(item, ports):
        return Outcome(score=1.0, artefacts=artefacts if item.id == "1" else None)

    summary = await Engine().run(Probe(body=body), "run")
    assert (summary.counts.scored, summary.counts.error) == (2, 1)


async def test_awaiting_something_cancelled_fails_that_item_alone():
    async def body(item, ports):
        if item.id == "1":
            (future := asyncio.Future()).cancel()
            await future
        return Outcome(score=1.0)

    assert (await Engine().run(Probe(body=body))).errors == {"CancelledError": 1}


@pytest.mark.virtual_time
async def test_a_cancelled_call_does_not_cancel_those_gathered_with_it():
    async def paid(item):
        await asyncio.sleep(0.01)
        finished.append(item.id)

    async def body(item, ports):
        (future := asyncio.Future()).cancel()
        await gather([future, paid(item)])

    finished = []
    assert (await Engine().run(Probe(body=body))).errors == {"CancelledError": 3}
    assert len(finished) == 3


async def test_an_exit_in_a_summary_ends_only_that_run():
    with pytest.raises(RuntimeError, match=r"sys.exit\(0\) was called"):
        await Engine().run(Probe(on=lambda step: step == "summarize" and sys.exit(0)))


async def test_every_failure_of_a_group_is_kept_and_the_gravest_is_raised():
    async def fail(error):
        raise error

    with pytest.raises(RunStopped) as raised:
        async with task_group() as group:
            for error in (KeyError("one"), RunStopped("two"), OSError("three")):
                group.start_soon(fail, error)
    notes = "".join(raised.value.__notes__)
    assert "KeyError: 'one'" in notes and "OSError: three" in notes


BUGS = """
from tests.support.probes import Probe

class InSummary(Probe, kw_only=True, frozen=True):
    def summarize(self, results):
        return {}["no such figure"]

class InEvaluate(Probe, kw_only=True, frozen=True):
    async def evaluate(self, item, ports):
        return 1 / 0
"""


def test_a_bug_shows_its_traceback_and_the_other_runs_go_on(provider, capsys):
    provider.delay = 0.05
    Path("bugs.py").write_text(BUGS)
    write_jsonl("pairs.jsonl", pairs(100))
    Path("engine.toml").write_text(
        '[[run]]\nbenchmark = "bugs.py:InSummary"\n[[run]]\nbenchmark = "bugs.py:InEvaluate"\n'
        '[[run]]\nbenchmark = "rewardbench-gen"\nmodel = "openai/m"\ndataset = "pairs.jsonl"\n'
        f'base_url = "{provider.url}"\n'
    )
    assert main(["run", "--json"]) == 2
    out, err = capsys.readouterr()
    assert json.loads(out)[2]["summary"]["counts"]["scored"] == 100
    assert err.count('return {}["no such figure"]') == err.count("return 1 / 0") == 1


def test_more_runs_than_descriptors_finish_and_repeat_for_nothing(provider):
    write_jsonl("pairs.jsonl", pairs(1))
    Path("engine.toml").write_text(
        'max_cost = 100\n[[run]]\nbenchmark = "rewardbench-gen"\nmodel = "openai/m"\nout = "r"\n'
        f'dataset = "pairs.jsonl"\nbase_url = "{provider.url}"\nprice = "1,1"\n'
        f"[run.matrix]\nseed = {list(range(260))}\n"
    )
    for _ in range(2):
        ran = command("run", "--json", preexec_fn=few_files)
        assert ran.returncode == 0, ran.stderr[-2000:]
        assert [run["summary"]["counts"]["scored"] for run in json.loads(ran.stdout)] == [1] * 260
        assert len(provider.bodies) == 260


def test_more_requests_than_descriptors_go_fewer_at_a_time(provider):
    provider.delay = 0.3
    write_jsonl("pairs.jsonl", pairs(400))
    ran = command(*judge_command(provider, "--n-concurrent", "2000"), preexec_fn=few_files)
    assert ran.returncode == 0, ran.stderr
    assert "ulimit -n" in ran.stderr
    assert len(provider.bodies) == 400


async def test_a_run_that_waits_for_descriptors_is_checked_and_can_be_stopped(monkeypatch):
    monkeypatch.setattr("engine.running.resources._free_descriptors", lambda: 2)
    release = asyncio.Event()

    async def start_another(item, ports):
        await release.wait()
        return Outcome(score=float((await engine.run(Probe())).complete))

    await Engine().run(Probe(seed=1), "other")
    async with Engine() as engine:
        holders = [await engine.start(Probe(body=start_another)) for _ in range(2)]
        with pytest.raises(InputError, match="`seed` is 1"):
            await engine.start(Probe(), "other")
        waiting, stopped = [await engine.start(Probe(), out) for out in "ab"]
        stopped.stop()
        assert (await stopped.wait()).counts.not_run == 3
        assert (waiting.progress.planned, waiting.progress.done) == (3, 0)
        release.set()
        for run in (*holders, waiting):
            assert (await run.wait()).metrics["score"].value == 1


async def test_a_resumed_stream_marks_the_results_that_cost_nothing(provider):
    async def stream(count):
        async with Engine().stream(judge(provider, pairs(count)), "run") as results:
            return {result.id: result.resumed async for result in results}

    assert await stream(1) == {"s/0": False}
    assert await stream(2) == {"s/0": True, "s/1": False}


MATRIX = {"template": ["a.j2", "b.j2"]}


def planned_folders(**table):
    run = {"benchmark": "judge", "model": "openai/m", "dataset": "rows.jsonl", "scale": "1 5"}
    return [each.out for each in plan_sweep({"run": [run | table]}, {}).runs]


@pytest.fixture
def project(monkeypatch):
    Path("here").mkdir()
    for name in ("a.j2", "b.j2", "rows.jsonl"):
        Path("here", name).write_text("{{ id }}")
    shutil.copytree("here", "there")
    monkeypatch.chdir("here")


@pytest.mark.parametrize("table", [{}, {"out": "runs/x"}])
def test_a_moved_matrix_of_templates_keeps_its_folders(project, monkeypatch, table):
    before = planned_folders(matrix=MATRIX, **table)
    monkeypatch.chdir("../there")
    assert planned_folders(matrix=MATRIX, **table) == before


@pytest.mark.virtual_time
async def test_slow_servers_together_stay_within_the_limit(provider):
    provider.respond = lambda body: asyncio.sleep(float(body["model"]), "[[A]]")
    async with Engine(16) as engine:
        await gather(engine.run(judge(provider, pairs(30), f"openai/{s}")) for s in (0.3, 1, 3, 5))
    assert provider.most_in_flight == 16
