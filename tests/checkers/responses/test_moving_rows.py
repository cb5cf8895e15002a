"""Shuffling or inserting rows, or reordering a file of responses, changes no row's result."""

import csv
import random
import re
import zlib
from pathlib import Path

import pytest

from checkers import Arena, IFEval, Judge, RewardBenchGen
from engine import Engine
from tests.support import write_jsonl
from tests.support.judges import Scripted


def any_of(*replies):
    """A judge whose reply depends on every character that it is shown, and names its row."""

    def reply(text):
        return (
            f"{re.search('Q[0-9]+', text)[0]}: {replies[zlib.crc32(text.encode()) % len(replies)]}"
        )

    return Scripted(reply)


def benchmark(name, numbers, draw):
    def responses(model):
        rows = [{"prompt": f"Q{n}", "response": f"{model}{n}{',' * (n % 2)}"} for n in numbers]
        return write_jsonl(f"{model}.jsonl", draw.sample(rows, len(rows)))

    rows = [{"prompt": f"Q{n}"} for n in numbers]
    if name == "ifeval":
        rows = [row | {"instruction_id_list": ["punctuation:no_comma"]} for row in rows]
        return IFEval(dataset=rows, responses=responses("a"))
    if name == "judge":
        rubric = {"template": "{{ prompt }} {{ response }}", "scale": (1, 9)}
        model = any_of(*(f"[[{n}]]" for n in range(1, 10)))
        return Judge(model=model, dataset=rows, responses=responses("a"), **rubric)
    model = any_of("[[A]]", "[[B]]")
    if name == "arena":
        answers = [responses("a"), responses("b")]
        return Arena(model=model, dataset=rows, answers=answers, orders="one")
    return RewardBenchGen(model=model, dataset=[r | {"chosen": "a", "rejected": "b"} for r in rows])


async def scores(benchmark, out):
    async with Engine() as engine, engine.stream(benchmark, out) as results:
        return {re.search("Q[0-9]+", str(r.detail))[0]: r.score async for r in results}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["ifeval", "judge", "arena", "rewardbench-gen"])
async def test_a_row_keeps_its_result_and_only_new_rows_are_paid_for(name, seed):
    draw = random.Random(seed)
    before = await scores(benchmark(name, range(20), draw), "run")
    assert len(before) == 20 and len(set(before.values())) > 1
    moved = draw.sample(range(25), 25)
    after = await scores(benchmark(name, moved, draw), "anew")
    assert before.items() <= after.items()
    resumed = benchmark(name, moved, draw)
    assert (await scores(resumed, "run")).items() <= after.items()
    assert name == "ifeval" or len(resumed.model.requests) == 5


async def test_labels_follow_rows_that_have_no_ids():
    async def judged(numbers, **options):
        rows = [{"say": "yes" if n % 3 else "no", "number": n} for n in numbers]
        rubric = {"template": "{{ say }}. {{ number }}", "verbatim": True, "choices": ["yes", "no"]}
        async with Engine() as engine:
            return await engine.run(Judge(model=judge, dataset=rows, **rubric, **options), "run")

    judge = Scripted(lambda text: text)
    await judged(range(1, 31), draw=12)
    drawn = list(csv.DictReader(Path("run/to_label_12.csv").read_text("utf-8-sig").splitlines()))
    labels = write_jsonl("labels.jsonl", [row | {"label": row["say"]} for row in drawn])
    summary = await judged(range(31), labels=labels)
    assert (summary.metrics["agreement"].value, len(judge.requests)) == (1, 31)


async def test_an_arena_tells_rows_with_one_prompt_apart_by_their_ids():
    rows = [{"id": name, "prompt": "Sum it up.", "documents": [name]} for name in ("x", "y")]
    saved = [{"id": row["id"], "prompt": "Sum it up.", "response": row["id"]} for row in rows]
    answers, judge = (
        [write_jsonl("a.jsonl", saved), write_jsonl("b.jsonl", saved[::-1])],
        Scripted("[[A=B]]"),
    )
    async with Engine() as engine:
        summary = await engine.run(Arena(model=judge, dataset=rows, answers=answers))
    shown = [re.findall(r"\b[xy]\b", each.messages[-1].content) for each in judge.requests]
    assert summary.counts.scored == 2 and {"".join(each) for each in shown} == {"xxx", "yyy"}


async def test_a_batchs_commentary_is_no_part_of_its_answer():
    def said(phase, text):
        parts = [{"type": "output_text", "text": text}]
        return {"type": "message", "role": "assistant", "phase": phase, "content": parts}

    body = {
        "status": "completed",
        "output": [said("commentary", "Hm, so"), said("final_answer", "Hi")],
    }
    saved = [{"custom_id": "1", "response": {"status_code": 200, "body": body}, "error": None}]
    rows = [{"key": 1, "prompt": "Q", "instruction_id_list": ["punctuation:no_comma"]}]
    async with Engine() as engine:
        summary = await engine.run(IFEval(dataset=rows, responses=saved))
    assert summary.metrics["prompt_strict"].value == 1
