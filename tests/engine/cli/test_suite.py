"""`[suite]`: every run for every model, and the grid that it ends in."""

import io
import json
import re
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import pytest

from engine import Completion, ItemError, plugins
from engine.cli.main import main
from tests.support import read_jsonl, write_jsonl
from tests.support.provider import failure, user_text

SKILL = {"weak": 10, "strong": 38, "same": 37, "next": 20}
"""Each model gets the sums below this number right."""
COLUMNS = """
[[run]]
name = "sums"
benchmark = "math"
dataset = "sums.jsonl"

[[run]]
benchmark = "judge"
model = "lab/judge"
dataset = "sums.jsonl"
template = "{{ response }}={{ answer }}"
choices = ["yes", "no"]
"""
ARENA = '[[run]]\nbenchmark = "arena"\nmodel = "lab/judge"\ndataset = "sums.jsonl"\n'


def respond(body):
    text = user_text(body)
    if body["model"] == "broken":
        return failure(401)
    if body["model"] != "judge":
        number = int(re.match(r"\d+", text)[0])
        return str(number if number < SKILL[body["model"]] else -1)
    if answers := re.findall(r"<answer_.>\n(.*)\n", text):
        a, b = (answer != "-1" for answer in answers)
        return "[[A=B]]" if a == b else "[[A>B]]" if a else "[[B>A]]"
    return f"Verdict: {'no' if text.startswith('-1') else 'yes'}"


@pytest.fixture
def suite(provider, capsys):
    provider.respond = respond
    write_jsonl("sums.jsonl", [{"prompt": f"{n} + 0", "answer": n} for n in range(40)])

    def run(*models, shared="", columns=COLUMNS, flags=(), status=0):
        names = json.dumps([name if "/" in name else f"lab/{name}" for name in models])
        lab = f"[providers.lab]\nbase_url = '{provider.url}'\nprice = '1,1'"
        Path("engine.toml").write_text(f"{lab}\n[suite]\nmodels = {names}\n{shared}\n{columns}")
        provider.bodies.clear()
        capsys.readouterr()
        assert main(["run", *flags]) == status
        return capsys.readouterr()

    return run


def grid(printed):
    return [re.split(r"  +", line.strip()) for line in printed.out.split("\n\n")[0].splitlines()]


def scores():
    assert main(["export", "runs", "--scores", "--out", "scores.jsonl"]) == 0
    return [(row["model"], row["name"], row["value"]) for row in read_jsonl("scores.jsonl")]


def test_models_keep_their_order_and_only_real_changes_are_marked(suite):
    assert grid(suite("weak", "strong", "same", "next")) == [
        ["model", "sums", "judge"],
        ["accuracy", "score"],
        ["lab/weak", "25.0", "25.0"],
        ["lab/strong", "95.0 +", "95.0 +"],
        ["lab/same", "92.5", "92.5"],
        ["lab/next", "50.0 -", "50.0 -"],
    ]
    assert scores()[1:3] == [("lab/weak", "judge", 0.25), ("lab/strong", "sums", 0.95)]
    assert [*read_jsonl("scores.jsonl")[0]] == [
        "model",
        "name",
        "metric",
        "value",
        "low",
        "high",
        "cost",
    ]


def test_tomorrows_checkpoint_pays_for_itself_alone(suite, provider):
    suite("weak", "strong", columns=COLUMNS + ARENA)
    suite("weak", "strong", columns=COLUMNS + ARENA)
    assert provider.bodies == []
    suite("weak", "strong", "next", columns=COLUMNS + ARENA)
    asked = [body["model"] for body in provider.bodies]
    assert {name: asked.count(name) for name in asked} == {"next": 3 * 40, "judge": 40 + 2 * 40}


@pytest.mark.parametrize(("model", "status"), [("broken", 3), ("simulated/none", 2)])
def test_a_failing_model_stops_no_other_and_is_passed_over(suite, model, status):
    *_, failed, last = grid(printed := suite("weak", model, "strong", status=status))
    assert "Against lab/weak, lab/strong is better on sums and judge." in printed.out
    assert failed[1:] == ["stopped" if status == 3 else "failed"] * 2
    assert last == ["lab/strong", "95.0 +", "95.0 +"]
    assert [value for *_, value in scores()] == [0.25, 0.25, None, None, 0.95, 0.95]


def test_yesterdays_score_does_not_stand_in_for_a_run_that_cannot_begin(suite):
    suite("weak")
    Path("sums.jsonl").write_text("{")
    assert grid(suite("weak", status=2))[-1] == ["lab/weak", "failed", "failed"]
    assert [value for *_, value in scores()] == [None, None]


@pytest.mark.parametrize(
    ("shared", "expected"), [("", (0, None)), ("temperature = 0.7\ntop_p = 0.9", (0.7, 0.9))]
)
def test_a_model_gets_the_same_sampling_in_every_benchmark(suite, provider, shared, expected):
    rule = {"instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}
    write_jsonl("rules.jsonl", [{"key": 1, "prompt": "1 word", **rule}])
    others = '[[run]]\nbenchmark = "ifeval"\ndataset = "rules.jsonl"\n'
    suite("weak", "next", shared=shared, columns=COLUMNS + ARENA + others)
    sent = {(b["model"], b.get("temperature"), b.get("top_p")) for b in provider.bodies}
    assert sent == {("weak", *expected), ("next", *expected), ("judge", 0, None)}
    caps = {b.get("max_tokens", b.get("max_completion_tokens")) for b in provider.bodies}
    assert len(caps) == 1


def test_a_runs_own_setting_comes_first_and_a_matrix_makes_columns(suite, provider):
    columns = COLUMNS + "generate_temperature = 0.2\n[run.matrix]\nvotes = [1, 3]"
    printed = suite("weak", shared="temperature = 0.7", columns=columns)
    assert grid(printed)[0] == ["model", "sums", "judge votes=1", "judge votes=3"]
    assert {b["temperature"] for b in provider.bodies if b["model"] == "weak"} == {0.7, 0.2}


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("", ["baseline", "85.0 +", "62.5 -"]),
        ('baseline = "lab/strong"', ["15.0", "baseline", "27.5 -"]),
        ('answers = "wrong.jsonl"', ["62.5", "97.5 +", "75.0 -"]),
    ],
)
def test_in_an_arena_each_model_plays_the_baseline(suite, setting, expected):
    write_jsonl("wrong.jsonl", [{"prompt": f"{n} + 0", "response": "-1"} for n in range(40)])
    for flags in (["--dry-run"], [], ["--fresh"]):
        printed = suite("weak", "strong", "next", columns=ARENA + setting, flags=flags)
    assert [row[1] for row in grid(printed)[2:]] == expected


@pytest.mark.parametrize(
    ("shared", "columns", "message"),
    [
        ("temprature = 1", COLUMNS, "did you mean `temperature`"),
        ("", COLUMNS + COLUMNS, "two columns are called `sums`"),
        ("", COLUMNS + "generate = 'lab/weak'", "leave out `generate`"),
        ("", COLUMNS + "race = true", "takes no `race`"),
    ],
)
def test_a_mistake_in_the_file_costs_nothing(suite, provider, shared, columns, message):
    assert message in suite("weak", shared=shared, columns=columns, status=2).err
    assert provider.bodies == []


class OnOneGpu:
    """A plug-in whose models each take a GPU, and which notes who holds it."""

    in_hand = 8

    def __init__(self, name, events):
        self.name, self._events = name, events

    async def complete(self, request):
        text = request.messages[-1].content
        if (self.name, text) == ("next", "39 + 0"):
            raise ItemError("too long")
        return Completion(
            respond({"model": self.name, "messages": [{"role": "user", "content": text}]})
        )

    @asynccontextmanager
    async def loaded(self, lease):
        async with lease:
            self._events.append(self.name)
            await anyio.sleep(0.2)
            if self.name == "huge":
                raise MemoryError("out of memory")
            yield self


@pytest.fixture
def events(monkeypatch):
    events, load = [], plugins.load

    def plugin(spec):
        return OnOneGpu(spec.name, events).loaded(spec.gpus.lease(1))

    monkeypatch.setattr(
        plugins, "load", lambda *key: plugin if key == ("chat_models", "hf") else load(*key)
    )
    return events


def test_a_checkpoint_is_loaded_once_though_its_arena_waits_for_the_baseline(suite, events):
    suite("hf/weak", "hf/strong", "hf/same", columns=COLUMNS + ARENA, flags=["--gpu-ids", "0"])
    assert sorted(events) == ["same", "strong", "weak"]


def test_two_checkpoints_can_be_each_others_baseline(suite, events):
    columns = f'{ARENA}{ARENA}name = "back"\nbaseline = "hf/strong"'
    printed = suite("hf/weak", "hf/strong", columns=columns, flags=["--gpu-ids", "0"])
    assert grid(printed)[-2] == ["hf/weak", "baseline", "15.0"]


def test_a_checkpoint_that_cannot_be_loaded_fails_its_cells_with_the_reason(suite, events):
    printed = suite("hf/huge", "hf/weak", flags=["--gpu-ids", "0"], status=2)
    assert grid(printed)[-2:] == [["hf/huge", "failed", "stopped"], ["hf/weak", "25.0", "25.0"]]
    assert "judge: stopped: the model could not be loaded: MemoryError" in printed.err


def test_checkpoints_and_their_judge_take_turns_on_one_gpu(suite, events):
    options = {"columns": COLUMNS.replace("lab/", "hf/"), "flags": ["--gpu-ids", "0"], "status": 3}
    printed = suite("hf/weak", "hf/strong", "hf/next", **options)
    assert (sorted(events[:3]), events[3:]) == (["next", "strong", "weak"], ["judge"])
    assert grid(printed)[-2:] == [
        ["hf/strong", "95.0 +", "95.0 +"],
        ["hf/next", "50.0 -", "has errors"],
    ]
    assert "hf/next on judge: 1 item(s) failed: too long" in printed.err
    events.clear()
    suite("hf/weak", "hf/strong", "hf/next", **options)
    assert events == ["next", "judge"]


@pytest.mark.parametrize("other", [f'{ARENA}orders = "one"', '[[run]]\nbenchmark = "generate"'])
def test_one_columns_limit_does_not_cut_the_baseline_of_another(suite, other):
    rows = 'dataset = "sums.jsonl"' * ("dataset" not in other)
    columns = f'{ARENA}{other}\n{rows}\nname = "few"\nlimit = 5'
    assert grid(suite("weak", "strong", columns=columns))[-1][:2] == ["lab/strong", "85.0 +"]
    assert "4 run(s) that had already finished" in suite("weak", "strong", columns=columns).out


def test_a_baseline_is_asked_as_its_challengers_are_however_a_key_is_spelt(suite, provider):
    suite("weak", "strong", columns=f"{ARENA}generate-temperature = 0.5")
    assert {body["temperature"] for body in provider.bodies if body["model"] != "judge"} == {0.5}


def test_a_baselines_failed_answer_holds_back_only_its_own_games(suite, provider):
    def fails_once(body):
        return failure(400) if (body["model"], user_text(body)) == ("weak", "3 + 0") else None

    provider.respond = lambda body: fails_once(body) or respond(body)
    printed = suite("weak", "strong", columns=ARENA, status=3)
    assert grid(printed)[-1] == ["lab/strong", "has errors"]
    provider.respond = respond
    assert grid(suite("weak", "strong", columns=ARENA))[-1] == ["lab/strong", "85.0 +"]
    assert len(provider.bodies) <= 4


def test_a_name_that_the_terminal_cannot_show_does_not_lose_the_grid(suite, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "ascii"))
    suite("weak", columns=COLUMNS.replace('"sums"', r'"caf\u00e9"'))
    assert rb"caf\xe9" in printed.getvalue()
