"""A folder that release 0.1 began keeps its results, though we now read more of its rows."""

import json
from pathlib import Path

import pytest

from checkers import RewardBench, RewardBench2, RewardBench2Gen, RewardBenchGen
from engine import Engine
from engine.cli.main import main
from tests.checkers.test_layouts import Watcher, assistant, user
from tests.support import write_jsonl
from tests.support.judges import Scripted

PAIR = {"prompt": "Name a fruit.", "chosen": "A pear.", "rejected": "No."}
CALLS = [{"function": {"name": "look_up", "arguments": "{}"}}]
TALK = [user("Name a fruit."), assistant("A pear.")]
WITH_CALLS = [TALK[0], assistant("A pear.", tool_calls=CALLS)]
BEST_OF = {"instruction": "Name a fruit.", "output": ["A pear.", "No."]}


def as_if_released(folder):
    manifest = json.loads((path := Path(folder, "run.json")).read_text())
    del manifest["reads_whole_rows"]
    path.write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("kind", "read", "more", "named"),
    [
        (
            RewardBenchGen,
            PAIR,
            {"system": "Be brief.", "functions": CALLS},
            "`functions`, `system`",
        ),
        (RewardBenchGen, PAIR, {"chosen": WITH_CALLS, "prompt": None}, "tool calls"),
        (RewardBench2Gen, PAIR, {"history": [["Hello.", "Hi."]]}, "`history`"),
        (RewardBench2, PAIR, {"images": ["pear.png"]}, "`images`"),
        (RewardBench, PAIR, {"documents": ["Pears are fruit."]}, "`documents`"),
        (RewardBench, {"messages": TALK}, {"messages": WITH_CALLS}, "tool calls"),
        (RewardBench, BEST_OF, {"input": "In winter."}, "`input`"),
    ],
)
async def test_only_a_changed_row_is_paid_for_again(kind, read, more, named):
    async def run(row, out="old"):
        model = Watcher() if kind in (RewardBench, RewardBench2) else Scripted("[[A]]")
        summary = await Engine().run(kind(model=model, dataset=[row]), out=out)
        assert summary.counts.scored == 1
        return getattr(model, "requests", getattr(model, "seen", None)), " ".join(summary.notes)

    await run(read)
    as_if_released("old")
    assert "release 0.1" not in (await run(read))[1]
    for _ in range(2):
        asked, notes = await run(read | more)
        assert not asked
        assert "release 0.1" in notes
        assert named in notes
    changed = json.loads(json.dumps(read | more).replace("A pear.", "A plum."))
    assert "A plum." in str((await run(changed))[0])


async def test_a_folder_of_ours_takes_a_new_column_as_a_change():
    model = Scripted("[[A]]")
    for row in (PAIR, PAIR | {"context": "In winter."}):
        await Engine().run(RewardBenchGen(model=model, dataset=[row]), out="new")
    assert ["In winter." in str(request) for request in model.requests] == [False, True]


def test_a_dry_run_and_a_rescore_read_the_rows_alike(provider, capsys):
    command = f"run rewardbench-gen --model openai/j --base-url {provider.url} --dataset p.jsonl"
    command = [*command.split(), "--out", "old"]
    write_jsonl("p.jsonl", [PAIR])
    main(command)
    as_if_released("old")
    write_jsonl("p.jsonl", [PAIR | {"context": "In winter."}])
    capsys.readouterr()
    assert main([*command, "--dry-run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["items"] == 0
    Path("old/results.jsonl").write_text("")
    assert main(["rescore", "old"]) == 0
    assert Path("old/results.jsonl").read_text()


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "", "content": "Name a fruit."}, TALK[1]]},
        {"messages": TALK, "response_a": "Yes.", "response_b": "No.", "label": 0},
        {**BEST_OF, "response_a": "Yes.", "response_b": "No.", "label": 3},
    ],
)
async def test_a_row_that_the_release_scored_is_scored(row):
    await Engine().run(RewardBench(model=(model := Watcher()), dataset=[row]))
    assert [text for _, text in model.seen[0]] == ["Name a fruit.", "A pear."]
