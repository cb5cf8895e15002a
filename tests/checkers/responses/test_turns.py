"""Rows of several turns, through `generate`, `judge` and `arena`."""

import csv
import json
import re
from pathlib import Path

import anyio
import pytest

from checkers import Arena, Generate, Judge
from engine import Completion, InputError, ItemError
from engine.cli.main import main
from tests.support import read_jsonl, write_jsonl
from tests.support.judges import Scripted, block, run

ROWS = [
    {"question_id": 1, "category": "a", "turns": ["q1", "q2", "q3"], "reference": ["x", "y", "z"]},
    {"question_id": 2, "category": "b", "turns": ["q1", "other"], "reference": ["x", "w"]},
]
TEMPLATE = "<asked>\n{{ prompt }}\n</asked>\n<answer>\n{{ response }}\n</answer> {{ reference }}"


def writer(name="writer", **replies):
    def reply(question):
        if isinstance(special := replies.get(question), Exception):
            raise special
        return special or f"<think>Hm.</think>{name} on {question}"

    return Scripted(reply, name)


def judge_of(good="on q1"):
    return Scripted(lambda text: f"Verdict: {'yes' if good in block('answer', text) else 'no'}")


def judged(judge, **options):
    return Judge(
        **{"dataset": ROWS} | options, model=judge, template=TEMPLATE, choices=["yes", "no"]
    )


def asked(model):
    return sorted([message.content for message in request.messages] for request in model.requests)


def figures(found):
    return {name: round(each.value, 3) for name, each in found.items()}


def saved(name, *turns):
    rows = [{"question_id": n, "choices": [{"turns": each}]} for n, each in enumerate(turns, 1)]
    write_jsonl(f"{name}.jsonl", rows)
    return f"{name}.jsonl"


async def test_each_turn_is_asked_with_the_answers_so_far():
    await run(Generate(model=(model := writer()), dataset=ROWS[:1], system="Be brief."))
    assert asked(model)[-1] == ["Be brief.", "q1", "writer on q1", "q2", "writer on q2", "q3"]
    assert len(model.requests) == 3


@pytest.mark.parametrize("way", ["generate", "responses", "folder", "file", "own", "csv"])
async def test_each_turn_is_judged_after_what_came_before_it_by_every_way(way):
    await run(Generate(model=writer(), dataset=ROWS), "answers")
    answers = [[f"writer on {turn}" for turn in row["turns"]] for row in ROWS]
    own = [row | {"response": each} for row, each in zip(ROWS, answers, strict=True)]
    with Path("own.csv").open("w") as file:
        csv.writer(file).writerows([own[0], *(row.values() for row in own)])
    options = {
        "generate": {"generate": writer()},
        "responses": {"responses": "answers"},
        "folder": {"dataset": "answers"},
        "file": {"responses": saved("file", *answers)},
        "own": {"dataset": own},
        "csv": {"dataset": "own.csv"},
    }
    summary, _ = await run(judged(judge := judge_of(), **options[way]))
    expected = {"score": 0.417, "turn_1": 1, "turn_2": 0, "turn_3": 0}
    assert figures(summary.metrics) == expected | {"share_yes": 0.4, "share_no": 0.6}
    assert figures(summary.subsets) == {"a": 0.333, "b": 0.5}
    texts = [text.partition("\n\n\n")[0] for (text,) in asked(judge)]
    second = "<asked>\nUser: q1\n\nAssistant: writer on q1\n\nUser: q2\n</asked>\n"
    assert sum(t.startswith(f"{second}<answer>\nwriter on q2\n</answer> y") for t in texts) == 1
    assert (
        await anyio.to_thread.run_sync(main, ["export", "run", "--rows", "--out", "rows.jsonl"])
        == 0
    )
    assert [row["engine_response"] for row in read_jsonl("rows.jsonl")] == answers
    assert read_jsonl("rows.jsonl")[1]["engine_verdict"] == ["yes", "no"]


async def test_a_failed_turn_fails_the_later_ones_and_a_resume_goes_on_from_it():
    failing = writer(q2=ItemError("out of luck"))
    summary, (first, _) = await run(judged(judge_of(), generate=failing))
    assert (first["status"], first["score"], summary.complete) == ("error", None, False)
    assert [turn["score"] for turn in first["detail"]["by_turn"]] == [1]
    assert not any("q3" in messages for messages in asked(failing))
    summary, _ = await run(judged(judge := judge_of(), generate=(model := writer())))
    assert [messages[-1] for messages in asked(model)] == ["q2", "q3"]
    assert (len(judge.requests), summary.complete) == (2, True)


@pytest.mark.parametrize("is_saved", [False, True])
async def test_a_turn_that_is_cut_off_earns_nothing_and_nor_do_the_later_ones(is_saved):
    model = writer(q2=Completion("writer on", "length"))
    if is_saved:
        await run(Generate(model=model, dataset=ROWS), "answers")
    source = {"responses": "answers"} if is_saved else {"generate": model}
    _, (first, _) = await run(judged(judge_of("writer"), **source))
    assert [turn["score"] for turn in first["detail"]["by_turn"]] == [1, 0, 0]
    assert len(model.requests) == 4


async def test_a_failed_turn_travels_with_the_folder_of_answers():
    await run(Generate(model=writer(q2=ItemError("no")), dataset=ROWS), "new")
    await run(Generate(model=writer("old"), dataset=ROWS), "old")
    _, results = await run(Arena(model=Scripted("[[A=B]]"), answers=["new", "old"]))
    statuses = [result["status"] for result in results]
    assert statuses == ["scored", "error", "error", "scored", "scored"]


def prefers(words):
    def reply(text):
        a, b = (block(f"answer_{side}", text).endswith(words) for side in "AB")
        return "[[A=B]]" if a == b else "[[A>B]]" if a else "[[B>A]]"

    return Scripted(reply)


@pytest.mark.parametrize("is_saved", [False, True])
async def test_an_arena_shows_each_model_after_its_own_earlier_turns(is_saved):
    old = saved("old", ["old on q1", "old on q2", "old on q3"], ["old on q1", "old on other"])
    model, judge = writer("new"), prefers(("new on q1", "old on q2", "old on other"))
    if is_saved:
        await run(Generate(model=model, dataset=ROWS), "new")
    players = {"answers": [old, "new"]} if is_saved else {"answers": old, "generate": model}
    summary, _ = await run(Arena(model=judge, dataset=ROWS, baseline="old", **players))
    assert (len(model.requests), len(judge.requests)) == (5, 10)
    by_turn = [summary.subsets[f"turn_{turn}/new"].value for turn in (1, 2, 3)]
    assert by_turn[0] > 0.75 > by_turn[2] > 0.25 > by_turn[1]
    shown = {block("answer_A", messages[-1]) for messages in asked(judge)}
    assert "Assistant: old on q1\n\nUser: q2\n\nAssistant: old on q2" in shown
    assert await anyio.to_thread.run_sync(main, ["report", "run", "--out", "page.html"]) == 0
    assert await anyio.to_thread.run_sync(main, ["rescore", "run"]) == 0


async def test_the_first_turn_can_be_taken_alone_and_a_later_one_cannot():
    file = saved("file", ["on q1", "b", "c"], ["on q1", "b"])
    first = judged(judge_of(), responses=file, columns={"prompt": "turns.0"})
    assert (await run(first))[0].metrics["score"].value == 1
    with pytest.raises(InputError, match="needs those before it"):
        await run(judged(judge_of(), responses=file, columns={"prompt": "turns.1"}), "second")
    talk = [{"role": role, "content": "q"} for role in ("user", "assistant", "user")]
    with pytest.raises(InputError, match="asks only a later one"):
        await run(judged(judge_of(), responses=file, dataset=[{"id": 1, "messages": talk}]), "talk")


async def test_turns_without_answers_are_told_where_to_get_them():
    with pytest.raises(InputError, match="add --generate or --responses"):
        await run(judged(judge_of()))


async def test_mt_benchs_own_files_are_judged(shared_data):
    questions, answers = (
        shared_data / "turns" / name for name in ("question.jsonl", "llama3_8b_answers.jsonl")
    )
    judge = Scripted(lambda text: f"Rating: {4 if text.startswith('User: ') else 10}")
    template = "{{ prompt }} {{ response }} {{ reference | default('') }}"
    options = {"dataset": questions, "responses": answers, "template": template}
    summary, _ = await run(Judge(model=judge, scale=[1, 10], **options))
    assert figures(summary.metrics) == {"score": 0.667, "turn_1": 1, "turn_2": 0.333}
    assert (len(judge.requests), len(summary.subsets)) == (160, 8)
    players = {"a": answers, "b": answers}
    summary, _ = await run(
        Arena(model=Scripted("[[A>B]]"), dataset=questions, answers=players), "arena"
    )
    assert summary.counts.scored == 160
    assert json.loads(Path("arena/summary.json").read_text())["subsets"]["turn_2/a"]["value"] == 0.5


@pytest.mark.parametrize(
    ("words", "requests"),
    [
        ("generate", 5),
        ("judge --generate simulated/small --template {{prompt}}{{response}} --scale 1 9", 5 + 5),
        ("arena --generate simulated/small --answers other.jsonl", 5 + 2 * 5),
    ],
)
def test_a_dry_run_counts_every_turn(capsys, words, requests):
    write_jsonl("rows.jsonl", ROWS)
    saved("other", ["a", "b", "c"], ["a", "b"])
    flags = ["--model", "simulated/large", "--dataset", "rows.jsonl", "--dry-run"]
    assert main(["run", *words.split(), *flags]) == 0
    assert re.split(r"  +", capsys.readouterr().out.splitlines()[1])[2] == str(requests)


@pytest.mark.parametrize("gap", [{}, {"reference": None}, {"reference": float("nan")}])
async def test_a_row_without_references_gets_the_templates_default(gap):
    rows = [{"turns": ["q1", "q2"], "response": ["a", "b"], **gap}]
    judge, template = Scripted("Rating: 1"), "{{ reference | default('-') }} {{ prompt, response }}"
    await run(Judge(model=judge, dataset=rows, template=template, scale=[1, 9]))
    assert [text[0] for [text] in asked(judge)] == ["-", "-"]
