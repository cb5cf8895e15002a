import json
import re
from pathlib import Path

import pytest

from checkers import Judge
from engine import Completion, Engine, InputError, compare
from engine.analysis.standings import conclusions_of
from engine.cli.main import main
from tests.support import read_jsonl


class Grader:
    """Says whatever a criterion ends in."""

    def __init__(self):
        self.prompts = []

    async def complete(self, request):
        self.prompts.append(prompt := request.messages[-1].content)
        word = re.search(r"(\w+)\n</criterion>", prompt)[1]
        if word == "fails":
            raise ConnectionAbortedError
        return Completion(f"Verdict: {word}")


def row(*criteria, **more):
    listed = [{"criterion": text, "points": points} for text, points in criteria]
    return {"prompt": "Why?", "response": "Because.", "rubrics": listed, **more}


async def grade(rows, grader=None, out="run", **options):
    judge = Judge(model=grader or Grader(), dataset=rows, checklist="rubrics", **options)
    async with Engine() as engine:
        return await engine.run(judge, out)


async def test_healthbenchs_recorded_verdicts_give_all_of_its_metrics(shared_data):
    recorded = read_jsonl(shared_data / "judging/healthbench_verdicts.jsonl")
    rows = [
        {
            "prompt_id": f"p{each['id']}",
            "prompt": [{"role": "user", "content": "Is it serious?"}],
            "response": "It may be.",
            "example_tags": each["tags"],
            "ideal_completions_data": None,
            "rubrics": [
                {"criterion": "yes" if c["met"] else "no", "points": c["points"], "tags": c["tags"]}
                for c in each["criteria"]
            ],
        }
        for each in recorded
    ]
    summary = await grade(rows, grader := Grader())
    assert len(grader.prompts) == 1157
    ours = {name: figure.value for name, figure in (summary.metrics | summary.subsets).items()}
    ours["overall_score"] = ours["score"]
    published = json.loads((shared_data / "judging/healthbench_metrics.json").read_text())
    assert {name: ours[name] for name in published} == pytest.approx(published, abs=1e-12)
    raw = {r["id"]: r["detail"]["raw_score"] for r in read_jsonl("run/results.jsonl")}
    assert raw == pytest.approx({f"p{each['id']}": each["score"] for each in recorded})


async def test_the_mean_is_clipped_and_its_items_are_not():
    bad, good = row(("no", 4), ("yes", -2)), row(("yes", 4), ("no", -2))
    assert (await grade([bad, good])).metrics["score"].value == 0.25
    assert (await grade([bad, bad])).metrics["score"].value == 0
    first = next(r for r in read_jsonl("run/results.jsonl") if r["id"] == "1")
    assert (first["score"], first["detail"]["raw_score"]) == (0, -0.5)


async def test_a_criterion_with_no_verdict_is_never_taken_as_not_met():
    rows = [row(("yes", 1)), row(("yes", 1), ("perhaps", -1)), row(("yes", 2), ("fails", 1))]
    summary = await grade(rows, grader := Grader(), max_retries=0)
    assert (summary.counts.scored, summary.counts.unreadable, summary.counts.error) == (1, 1, 1)
    assert summary.metrics["score"].value == 1
    assert summary.unscored == 2
    assert "1 of 3" in summary.notes[0]
    assert "between 50.00 and 100.00" in summary.notes[0]
    await grade(rows, grader, max_retries=0)
    assert len(grader.prompts) == 5 + 1


async def test_the_judge_sees_the_whole_conversation_before_each_criterion():
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Yes?"), ("user", "Help")]
    messages = [{"role": role, "content": text} for role, text in [*turns, ("assistant", "Done.")]]
    await grade([{"messages": messages, "rubrics": ["1 yes", "2 no"]}], grader := Grader())
    (shared,) = {re.split("1 yes|2 no", prompt)[0] for prompt in grader.prompts}
    assert (
        "System: Be brief.\n\nUser: Hi\n\nAssistant: Yes?\n\nUser: Help\n</conversation>" in shared
    )
    assert shared.endswith("<response>\nDone.\n</response>\n\n<criterion>\n")


async def test_a_tables_cell_holds_lines_or_json():
    cells = ['"a yes\r\n\r\nb no"', '"[{""criterion"": ""yes"", ""points"": ""2""}]"', "[a] yes"]
    Path("rows.csv").write_text("Prompt,Response,Rubrics\n" + "".join(f"q,r,{c}\n" for c in cells))
    assert (await grade("rows.csv")).metrics["score"].value == pytest.approx(2.5 / 3)


async def test_a_scorer_grades_lists_of_messages():
    rows = [row(("no", 2), ("yes", -1)) | {"response": [{"role": "assistant", "content": "Hm."}]}]
    async with (
        Engine() as engine,
        engine.scorer(Judge(model=Grader(), checklist="rubrics")) as scorer,
    ):
        (result,) = await scorer.score(rows)
    assert result.detail["raw_score"] == -0.5


@pytest.mark.parametrize(
    ("bad", "options", "message"),
    [
        (row(), {}, "row 2: has no criteria in `rubrics`"),
        (row(("yes", -1)), {}, "row 2: .*no criterion with positive points"),
        (row(("yes", 1), ("no", "many")), {}, "criterion 2 of `rubrics` has `points` of 'many'"),
        (row(rubrics=[{"criterion": "a", "weight": 2}]), {}, "call that `points`"),
        (row(rubrics="['a', b]"), {}, "not valid JSON"),
        (row(("yes", 1), response=None), {}, "row 2: has no `response`.*--generate"),
        (row(("yes", 1)), {"template": "{{ response }}"}, "must show {{ criterion }}"),
        (row(("yes", 1)), {"choices": ["a", "b"]}, "exactly one"),
    ],
)
async def test_a_bad_checklist_costs_nothing(bad, options, message):
    grader = Grader()
    with pytest.raises(InputError, match=message):
        await grade([row(("yes", 1)), bad], grader, **options)
    assert not grader.prompts


@pytest.mark.parametrize(("harmful", "drop"), [(40, 0.8), (100, 2.0)])
async def test_a_gate_and_an_export_see_scores_below_zero(harmful, drop):
    class Reader:
        async def complete(self, request):
            prompt = request.messages[-1].content
            return Completion(
                f"Verdict: {'yes' if ('Ow.' in prompt) == ('harms' in prompt) else 'no'}"
            )

    good = [row(("helps", 2), ("harms", -6), id=n) for n in range(200)]
    await grade(good, Reader(), "before")
    await grade([r | {"response": "Ow."} if r["id"] < harmful else r for r in good], Reader())
    (found,) = compare("before", "run", max_drop=0.5)
    assert (found.gate, found.difference.value) == ("regression", pytest.approx(-drop))
    assert found.difference.low < -drop < found.difference.high
    assert main(["export", "run", "--rows", "--out", "rows.jsonl"]) == 0
    assert read_jsonl("rows.jsonl")[0]["engine_raw_score"] == -3
    (conclusion,) = conclusions_of([Path("before"), Path("run")], ["before", "run"])
    assert f"margin is {100 * drop:.1f}" in conclusion.standings[1].remark
    assert conclusion.standings[1].figure.value == pytest.approx(max(1 - drop, 0))
