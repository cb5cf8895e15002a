"""The quick part of benchmarks_perf/code_parity.py."""

import pytest

from benchmarks_perf import code_parity
from checkers import Code
from checkers.code.inside.evalplus import RULES, restored
from engine import Engine
from tests.support.sandboxes import sandbox


@pytest.fixture
def folder(shared_data):
    sandbox()
    return shared_data / "code"


async def test_humanevals_own_solutions_pass_and_nothing_passes_without_them(folder):
    rows = code_parity.canonical(folder, "HumanEval")
    empty = [{**row, "response": "    return None", "passes": False} for row in rows]
    assert await code_parity.differences(rows + empty) == {}


async def test_evalplus_verdicts_are_repeated_on_the_tasks_with_rules_of_their_own(folder):
    rows = [
        row
        for name in code_parity.RECORDED
        for row in code_parity.recorded(folder, name)
        if row["task_id"] in RULES
        or restored(row["task_id"], row["base_input"]) != row["base_input"]
    ]
    assert len(rows) > 60
    assert await code_parity.differences(rows) == {}


async def test_apps_is_read_as_it_is(folder):
    summary = await Engine().run(Code(dataset=folder / "apps_gpt4.jsonl.gz", time_limit=2))
    assert summary.counts.scored == 76
    assert summary.detail["verdicts"]["passed"] in (19, 20)  # one needs about the time that it has
