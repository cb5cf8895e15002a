import asyncio
import json
import os
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from checkers import Check
from engine import InputError
from tests.support import engine, in_process, read_jsonl, write_jsonl
from tests.support.grading import Says, run, score, values


def behaves(response):
    if response == "hang":
        time.sleep(600)
    if response == "crash":
        os._exit(3)
    odd = {"nan": float("nan"), "text": "1", "none": None, "numpy": np.True_}
    return odd[response] if response in odd else float(response)


async def behaves_later(response):
    await asyncio.sleep(600 if response == "hang" else 0)
    return behaves("bad" if response == "crash" else response)


@pytest.mark.parametrize("function", [behaves, behaves_later])
async def test_any_number_is_a_score_and_a_failure_is_its_rows_alone(function):
    responses = ["-7.5", "numpy", "none", "hang", "crash", "bad", "nan", "text", "12"]
    results = await score(
        Check(function=function, time_limit=1), [{"response": r} for r in responses]
    )
    assert list(map(Check.score_of, results)) == [-7.5, 1, *[None] * 6, 12]
    assert [result.status == "error" for result in results] == [*[False] * 3, *[True] * 5, False]
    assert results[3].error == f"`{function.__name__}` was ended: it took over 1 s"
    assert "ValueError: could not convert" in results[5].error


async def test_the_summary_is_on_the_functions_own_scale():
    rows = [{"response": text} for text in ("-4", "10", "12", "none")]
    summary = await run(Check(dataset=rows, function=behaves_later))
    assert (values(summary), summary.complete) == ({"score": 6}, True)
    assert summary.metrics["score"].low < 0 < 12 < summary.metrics["score"].high
    assert "Responses that are left out, as the function does not apply: 1." in summary.notes
    with pytest.raises(InputError, match="needs scores from 0 to 1"):
        await run(Check(dataset=rows[:3], function=behaves_later, min_score=0.5))


def test_show_and_export_give_the_functions_own_number():
    Path("rules.py").write_text("def number(response): return float(response)")
    write_jsonl("rows.jsonl", [{"id": text, "response": text} for text in ("-4", "12")])
    command = "run", "check", "--function", "rules.py:number", "--dataset", "rows.jsonl"
    assert in_process(*command, "--out", "run").returncode == 0
    for name, flags in (("engine_score", ["--rows"]), ("score", [])):
        in_process("export", "run", "--out", f"{name}.jsonl", *flags)
        assert [row[name] for row in read_jsonl(f"{name}.jsonl")] == [-4, 12]
    assert "12.00" in in_process("show", "run").stdout
    assert "score: -4.00" in in_process("show", "run", "--id=-4").stdout


async def test_parameters_are_filled_by_name():
    async def note(response, raw_response, prompt, limit, unit="chars", *, scale, **rest):
        seen.append((response, raw_response, prompt, limit, unit, scale, rest))
        return True

    seen, said = [], "<think>Hm.</think>Yes."
    rows = [{"question": "Q", "limit": 3, "unit": None}, {"question": "R", "limit": None}]
    function = partial(note, scale=2)
    summary = await run(Check(dataset=rows, function=function, model=Says(said)))
    assert seen == [("Yes.", said, "Q", 3, "chars", 2, {"question": "Q"})]
    assert summary.skipped == {"`limit` is blank": 1}
    with pytest.raises(InputError, match="row 1: missing the field `limit`, which `note` takes"):
        await run(Check(dataset=[{"prompt": "Q", "response": "A"}], function=function))


async def test_rows_need_neither_a_prompt_nor_a_response():
    rows = [{"input": [1, 2], "total": 3}, {"input": [2, 2], "total": 5}]
    summary = await run(Check(dataset=rows, function=lambda input, total: sum(input) == total))
    assert values(summary) == {"score": 0.5}


async def test_a_response_with_no_answer_earns_nothing_and_escapes_no_penalty():
    async def worth(response, value):
        return value

    rows = [{"response": r, "value": v} for r in ("<think>Hm", " ") for v in (5, -1)]
    results = await score(Check(function=worth), rows)
    assert list(map(Check.score_of, results)) == [0, -1, 0, -1]
    assert [result.status for result in results] == ["truncated"] * 2 + ["unreadable"] * 2


def test_an_edited_function_grades_the_run_again_and_runs_only_if_it_is_named():
    def headline():
        return json.loads(Path("run/summary.json").read_bytes())["metrics"]["score"]["value"]

    write_jsonl("rows.jsonl", [{"response": "abc", "limit": limit} for limit in (2, 3, 4, 5)])
    command = ["run", "check", "--function", "rules.py:short", "--dataset", "rows.jsonl"]
    for sign, expected in (("<=", 0.75), ("<", 0.5)):
        Path("rules.py").write_text(
            f"def short(response, limit): return len(response) {sign} limit"
        )
        assert (engine(*command, "--out", "run").returncode, headline()) == (0, expected)
    assert "add --code" in in_process("rescore", "run").stderr
    assert in_process("rescore", "run", "--code", "rules.py:short").returncode == 0
    assert "it has: short" in in_process(*command[:3], "rules.py:shrt", *command[4:]).stderr


async def test_a_tables_text_gets_the_type_of_its_annotation():
    async def typed(response, limit: int):
        return len(response) <= limit

    async def untyped(response, limit):
        return len(response) <= limit

    Path("rows.csv").write_text("Response,Limit\nabc,10\nabc,2\nabc,\n")
    assert values(await run(Check(dataset="rows.csv", function=typed))) == {"score": 0.5}
    [error] = (await run(Check(dataset="rows.csv", function=untyped))).errors
    assert "unless a parameter is annotated" in error
