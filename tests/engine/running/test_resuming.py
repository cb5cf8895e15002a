"""The journal, under real kills, signals and full disks."""

import json
import random
import resource
import signal
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import pytest

from engine import InputError
from engine.api.records import ItemHeader, failed
from engine.storage import results as stored
from engine.storage.log import Log
from tests.support import (
    engine,
    in_process,
    pairs,
    read_jsonl,
    start_engine,
    wait_until,
    write_jsonl,
)
from tests.support.judging import judge, judge_command
from tests.support.provider import Provider, failure, longer_wins, user_text


def summary():
    return json.loads(Path("run/summary.json").read_text())


def test_kills_at_any_moment_cost_only_the_calls_in_flight(provider):
    write_jsonl("pairs.jsonl", pairs(600))
    provider.delay, draw, kills = 0.02, random.Random(1), 4
    command = judge_command(provider, "--n-concurrent", 8)
    for _ in range(kills):
        moment = len(provider.bodies) + draw.randint(1, 100)
        process = start_engine(*command)
        wait_until(lambda moment=moment: len(provider.bodies) >= moment)
        process.kill()
        process.communicate()
    assert in_process(*command).returncode == 0
    assert summary()["counts"]["scored"] == 600
    assert len(read_jsonl("run/results.jsonl")) == len(read_jsonl("run/calls.jsonl")) == 600
    assert len(provider.bodies) <= 600 + kills * 8


@pytest.mark.parametrize("seed", range(12))
async def test_logs_cut_anywhere_resume_to_every_item_once(provider, seed):
    await judge(provider, pairs(30), out="run")
    draw = random.Random(seed)
    for log in (Path("run/calls.jsonl"), Path("run/results.jsonl")):
        log.write_bytes(log.read_bytes()[: draw.randrange(log.stat().st_size)])
    kept = {
        json.loads(line)["id"]
        for log in ("run/calls.jsonl", "run/results.jsonl")
        for line in Path(log).read_bytes().split(b"\n")[:-1]
    }
    assert (await judge(provider, pairs(30), out="run")).metrics["accuracy"].value == 1
    assert len(provider.bodies) == 30 + 30 - len(kept)
    assert sorted(r["id"] for r in read_jsonl("run/results.jsonl")) == sorted(
        f"s/{n}" for n in range(30)
    )


async def test_a_line_zeroed_by_a_power_cut_is_replayed(provider):
    await judge(provider, pairs(5), out="run")
    lines = Path("run/results.jsonl").read_bytes().splitlines(keepends=True)
    Path("run/results.jsonl").write_bytes(b"".join([lines[0], b"\0" * 50, *lines[2:]]))
    assert (await judge(provider, pairs(5), out="run")).counts.scored == len(provider.bodies) == 5


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_saves_the_calls_in_flight_and_says_how_to_go_on(provider, sent, status):
    write_jsonl("pairs.jsonl", pairs(200))
    provider.delay = 0.3
    process = start_engine(*judge_command(provider, "--n-concurrent", 4))
    wait_until(lambda: len(provider.bodies) >= 6)
    process.send_signal(sent)
    _, said = process.communicate()
    assert process.returncode == status
    assert "Repeat the same command" in said
    assert "Traceback" not in said
    assert summary()["counts"]["scored"] == len(provider.bodies) < 200
    provider.delay = 0
    assert in_process(*judge_command(provider)).returncode == 0
    assert len(provider.bodies) == 200


def test_a_second_writer_is_refused_and_a_reader_is_not(provider):
    write_jsonl("pairs.jsonl", pairs(3))
    provider.delay = 120
    first = start_engine(*judge_command(provider))
    try:
        wait_until(lambda: provider.bodies)
        second = in_process(*judge_command(provider))
        assert (second.returncode, second.stderr) == (2, "engine: another run is writing to run\n")
        assert in_process("show", "run").stdout.count("not_run") == 3
    finally:
        first.kill()
        first.communicate()


def test_a_full_disk_stops_the_run_with_an_intact_journal(provider):
    write_jsonl("pairs.jsonl", pairs(300))

    def fill_early():
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))

    command = judge_command(provider, "--n-concurrent", 4)
    stopped = engine(*command, preexec_fn=fill_early, env={"PYTHONDONTWRITEBYTECODE": "1"})
    assert stopped.returncode == 3
    assert "cannot write run/" in stopped.stderr
    assert 0 < len(read_jsonl("run/results.jsonl")) <= len(read_jsonl("run/calls.jsonl")) < 300
    assert engine(*command).returncode == 0
    assert len(provider.bodies) <= 304


async def test_a_resume_repeats_only_the_call_that_failed(provider):
    models = ["openai/a", "openai/b", "openai/c"]
    provider.respond = lambda body: failure(400) if body["model"] == "b" else longer_wins(body)
    assert (await judge(provider, pairs(2), models, "run")).counts.error == 2
    provider.respond = longer_wins
    finished = await judge(provider, pairs(2), models, "run")
    assert [body["model"] for body in provider.bodies[6:]] == ["b", "b"]
    assert (finished.counts.scored, finished.usage.input_tokens) == (2, 600)


async def test_repeated_votes_are_separate_calls(provider):
    await judge(provider, pairs(1), out="run", votes=3)
    assert len({call["key"] for call in read_jsonl("run/calls.jsonl")}) == len(provider.bodies) == 3


@pytest.mark.parametrize("change", [{"model": "openai/other"}, {"seed": 1}, {"temperature": 0.5}])
async def test_another_run_in_the_same_folder_is_refused_by_name(provider, change):
    await judge(provider, pairs(2), out="run")
    before = {path: path.read_bytes() for path in Path("run").glob("*.json*")}
    with pytest.raises(InputError, match=f"`{next(iter(change))}`"):
        await judge(provider, pairs(3), out="run", **change)
    assert before == {path: path.read_bytes() for path in Path("run").glob("*.json*")}


async def test_only_an_item_whose_input_changed_is_evaluated_again(provider):
    rows = pairs(4)
    await judge(provider, rows, out="run")
    rows[2]["rejected"] = "Now by far the longer of the two."
    assert (await judge(provider, rows, out="run")).metrics["accuracy"].value == 0.75
    assert ["Question 2" in user_text(body) for body in provider.bodies[4:]] == [True]
    assert (await judge(provider, pairs(4), out="run")).metrics["accuracy"].value == 1
    assert len(provider.bodies) == 5


async def test_the_limit_may_change_and_the_summary_follows_it(provider):
    for limit in (3, 8, 2):
        counts = (await judge(provider, pairs(10), out="run", limit=limit)).counts
        assert counts.scored == counts.planned == limit
    assert len(provider.bodies) == 8


async def test_a_server_that_moved_is_noted(provider):
    await judge(provider, pairs(2), out="run")
    with Provider() as moved:
        notes = (await judge(moved, pairs(3), out="run")).notes
    assert len(moved.bodies) == 1
    assert any("several addresses" in note for note in notes)


async def test_a_folder_of_other_files_or_a_later_format_is_left_alone(provider):
    Path("run").mkdir()
    Path("run/results.jsonl").write_text("mine")
    with pytest.raises(InputError, match="would overwrite"):
        await judge(provider, pairs(1), out="run")
    Path("run/run.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="format 99"):
        await judge(provider, pairs(1), out="run")
    assert Path("run/results.jsonl").read_text() == "mine"


def test_real_pairs_survive_a_kill(provider, shared_data):
    command = judge_command(
        provider, "--n-concurrent", 16, dataset=shared_data / "rewardbench/v1_llmbar.jsonl"
    )
    provider.delay = 0.05
    process = start_engine(*command)
    wait_until(lambda: len(provider.bodies) > 150)
    process.kill()
    process.communicate()
    assert in_process(*command).returncode == 0
    assert summary()["counts"]["scored"] == 419
    assert len(provider.bodies) <= 419 + 16


@pytest.mark.parametrize("most_early", [3, 2048])
def test_results_in_any_order_are_read_as_through_an_index(monkeypatch, most_early):
    monkeypatch.setattr(stored, "_MOST_EARLY", most_early)
    draw, heads = random.Random(0), [ItemHeader(f"{n}", 1, "x", None, None) for n in range(200)]
    with (
        closing(Log.temporary()) as selection,
        closing(Log.temporary()) as results,
        closing(stored.Results(selection, results)) as in_one_pass,
    ):
        selection.extend(heads[20:])
        results.extend([failed(head, head.id) for head in draw.sample(heads, 150)])
        with closing(stored.Results(selection, results)) as indexed:
            assert (fresh := list(in_one_pass.in_order())) == list(indexed)
    assert {result.status for result in fresh} == {"error", "not_run"}


@pytest.mark.parametrize("zeroed", [0, 1, 300, 200_000])
def test_a_power_cut_loses_only_the_lines_that_it_damaged(zeroed):
    lines = [
        json.dumps({"number": number, "text": "x" * (150_000 if number % 97 == 0 else number)})
        for number in range(400)
    ]
    content = bytearray("".join(f"{line}\n" for line in lines).encode())
    content[150_500 : 150_500 + zeroed] = bytes(zeroed)
    Path("log").write_bytes(content)
    whole = [json.loads(line) for line in content.splitlines() if b"\0" not in line]

    with closing(Log.for_appending(Path("log"))) as log:
        assert list(log.records(dict)) == whole
        assert [record for record, _, _ in log.scan(dict)] == whole
    assert (len(whole) < len(lines)) == bool(zeroed)


def test_a_log_is_read_in_few_calls_as_many_would_stall_the_event_loop(monkeypatch):
    Path("log").write_text(f"{json.dumps({'text': 'x' * 1000})}\n" * 3000)
    with closing(Log.for_appending(Path("log"))) as log:
        monkeypatch.setattr(log, "read", read := Mock(wraps=log.read))
        assert sum(1 for _ in log.records(dict)) == 3000
    assert read.call_count == 3
