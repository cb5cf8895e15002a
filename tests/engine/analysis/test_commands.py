"""compare, show, export and the ranking of a sweep."""

import csv
import json
import re
from pathlib import Path

import msgspec
import pyarrow.parquet
import pytest

from checkers import IFEval, Judge
from engine import Completion, Engine, ItemError, Outcome, compare
from engine.cli.main import main
from engine.cli.tables import print_ranking
from tests.support import read_jsonl
from tests.support.stopping import Recorded

HOSTILE = '=HYPERLINK("x")</script><img src=x onerror="document.title=1">\x1b[31m\u009b'


class Grader:
    def __init__(self, wrong=(), broken=(), hostile=0):
        self.wrong, self.broken, self.hostile = wrong, broken, hostile

    async def complete(self, request):
        number = int(request.messages[0].content.split()[0])
        if number in self.broken:
            raise ItemError("down")
        return Completion(
            HOSTILE if number == self.hostile else "bad" if number in self.wrong else "good"
        )


async def record(out, count=400, template="{{ id }}", text="", options=None, **behaviour):
    rows = [{"id": n, "subset": "<b>odd" if n % 2 else "even", "text": text} for n in range(count)]
    benchmark = Judge(
        model=Grader(**behaviour),
        dataset=rows,
        template=template,
        choices=["good", "bad"],
        **options or {},
    )
    return await Engine().run(benchmark, out)


async def test_compare_finds_where_a_run_got_worse(capsys):
    await record("old", wrong={2})
    await record("new", wrong=range(1, 120, 2), template="{{ id }} another rubric")
    assert main(["compare", "old", "new", "--json"]) == 0
    [found] = json.loads(capsys.readouterr().out)
    assert found["difference"]["value"] == pytest.approx(-59 / 399)
    assert found["subsets"]["<b>odd"]["high"] < 0 < found["subsets"]["even"]["high"]
    assert (found["gained"], found["lost"]["count"]) == ({"count": 1, "ids": ["2"]}, 60)
    main(["compare", "old", "new", "new", "new", "--json"])
    assert json.loads(capsys.readouterr().out)[0]["difference"]["low"] < found["difference"]["low"]


@pytest.mark.parametrize(
    ("count", "old", "new", "status", "said"),
    [
        (400, {}, {}, 0, "passed"),
        (400, {}, {"wrong": range(80)}, 1, "found a regression"),
        (10, {}, {}, 1, "not enough data"),
        (400, {"broken": range(80)}, {"wrong": range(80)}, 1, "not enough data"),
        (400, {}, {"broken": range(80)}, 1, "not enough data"),
    ],
)
async def test_the_gate(capsys, count, old, new, status, said):
    await record("old", count, **old)
    await record("new", count, **new)
    assert main(["compare", "old", "new", "--max-drop", "0.02"]) == status
    assert said in capsys.readouterr().err


async def test_runs_with_the_same_ids_on_different_data_are_refused(capsys):
    await record("old", 5)
    await record("new", 5, text="edited")
    assert main(["compare", "old", "new"]) == 2
    assert "not on the same data" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "ids"),
    [
        (["--failed"], "0345"),
        (["--unreadable"], "0"),
        (["--status", "error"], "5"),
        (["--failed", "--subset", "even"], "04"),
        (["--id", "2", "1"], "12"),
        (["--limit", "2"], "01"),
    ],
)
async def test_show_filters(capsys, flags, ids):
    await record("run", 6, wrong={3, 4}, broken={5})
    assert main(["show", "run", "--json", *flags]) == 0
    assert [json.loads(line)["id"] for line in capsys.readouterr().out.splitlines()] == list(ids)


@pytest.mark.parametrize("flags", [[], ["--id", "0"], ["--json"]])
async def test_a_reply_cannot_drive_the_terminal(capsys, flags):
    await record("run", 1)
    main(["show", "run", *flags])
    shown = capsys.readouterr().out
    assert "HYPERLINK" in shown
    assert not {"\x1b", "\u009b"} & set(shown)


@pytest.mark.parametrize("is_error", [False, True])
async def test_show_lists_the_whole_cause_of_a_failure(capsys, is_error):
    reason = f"tests/test_money.py: test_show failed: no such key; see {'long/' * 20}output.txt"

    class Failing(Recorded, frozen=True):
        async def evaluate(self, item, ports):
            if is_error:
                raise ItemError(reason)
            return Outcome(score=0, detail={"reason": reason})

    await Engine().run(Failing(dataset=[{"id": "a"}]), "run")
    assert main(["show", "run", "--failed"]) == 0
    assert reason in capsys.readouterr().out


async def test_an_exported_reply_stays_text():
    await record("run", 3)
    assert main(["export", "run", "-o", "a.csv"]) == main(["export", "run", "-o", "a.parquet"]) == 0
    with Path("a.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["reply"] for row in csv.DictReader(file)] == ["'" + HOSTILE, "good", "good"]
    table = pyarrow.parquet.read_table("a.parquet").to_pydict()
    assert (table["reply"][0], table["score"]) == (HOSTILE, [None, 1, 1])
    assert main(["export", "run", "-o", "absent/a.csv"]) == main(["export", "absent"]) == 2


async def test_compare_in_python_is_what_the_command_prints(capsys):
    await record("old", 50, wrong={2, 3}, hostile=None)
    await record("new", 50, wrong={4}, hostile=None)
    [found] = compare("old", Path("new"), max_drop=0.02)
    assert main(["compare", "old", "new", "--max-drop", "0.02", "--json"]) == 1
    printed = capsys.readouterr()
    assert json.loads(printed.out) == [msgspec.to_builtins(found)]
    assert f"about {found.items_to_decide} items would decide it" in printed.err


@pytest.mark.parametrize(("share", "gate"), [(1, "passed"), (0.7, "inconclusive")])
async def test_the_number_of_items_that_would_decide_a_gate_does(share, gate):
    async def gate_on(count):
        await record(f"old{count}", count, wrong=range(1, count, 10), hostile=None)
        await record(f"new{count}", count, wrong=range(2, count, 10), hostile=None)
        return compare(f"old{count}", f"new{count}", max_drop=0.06)[0]

    needed = (await gate_on(50)).items_to_decide
    assert (await gate_on(round(needed * share))).gate == gate


async def test_compare_leaves_out_what_a_run_did_not_finish():
    await record("old", 40)
    await record("new", 40, broken=range(30, 40))
    [found] = compare("old", "new", max_drop=0.2)
    assert (found.items, found.unfinished, found.difference.value) == (29, 11, 0)
    assert (found.gate, found.items_to_decide) == ("inconclusive", None)


async def test_a_run_that_a_rule_stopped_is_compared_on_its_items(capsys):
    await record("whole")
    await record("early", options={"precision": 0.1})
    assert main(["compare", "whole", "early"]) == 0
    assert "early was stopped by a rule: Stopped after" in capsys.readouterr().out
    assert compare("whole", "early")[0].items == len(read_jsonl("early/items.jsonl")) < 400


async def test_ifevals_instructions_are_subsets(capsys):
    rules = ["punctuation:no_comma", "change_case:english_lowercase"]
    prompts = [
        {"key": n, "prompt": f"Say {n}.", "instruction_id_list": rules, "kwargs": [{}, {}]}
        for n in range(20)
    ]
    for run, text in (("old", "this is the answer"), ("new", "well, this is the answer")):
        responses = [{"key": n, "responses": [text, text]} for n in range(20)]
        await Engine().run(IFEval(dataset=prompts, responses=responses), run)
    subsets = compare("old", "new")[0].subsets
    assert [subsets[name].value for name in (*rules, "punctuation")] == [-1, 0, -1]
    for subset, count in zip(rules, (40, 0), strict=True):
        assert main(["show", "new", "--failed", "--subset", subset]) == 0
        assert len(capsys.readouterr().out.splitlines()) == count
    main(["show", "new", "--limit", "2"])
    printed = capsys.readouterr().out.splitlines()[1].split()[0]
    for name in (printed, "0 #2"):
        assert main(["show", "new", "--id", name]) == 0
        text = capsys.readouterr().out
        assert (text.count("== "), "Say 0." in text, "not followed: wanted" in text) == (1, 1, 1)
    assert (
        main(["show", "new", "--subset", "punctuatio"]) == main(["show", "new", "--id", "x"]) == 2
    )


async def test_runs_that_failed_on_many_items_change_no_others_score(capsys):
    behaviours = {
        "weak": {"wrong": range(0, 100, 2)},
        "strong": {"broken": range(20, 100)},
        "dead": {"broken": range(100)},
    }
    ended = [(n, Path(n), await record(n, 100, hostile=None, **b)) for n, b in behaviours.items()]
    print_ranking(ended)
    _, *lines = capsys.readouterr().out.splitlines()
    assert re.match(r"- +weak +weak +score +50.00 .* unknown$", lines[0])
    assert re.match(r"- +strong +strong +20/100 .* has errors$", lines[1])
    assert re.match(r"- +dead +dead +0/100 .* has errors$", lines[2])
    assert lines[5] == "Not finished, and so not ranked: strong and dead (has errors)."
