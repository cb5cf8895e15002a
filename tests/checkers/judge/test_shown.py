"""What a judge is shown, however the row came, and labels as a spreadsheet saves them."""

import csv
import zipfile
from pathlib import Path

import pytest
from anyio import to_thread

from checkers import Judge, RewardBench
from engine import Engine, RewardFunction
from tests.support.judges import Scripted, run

RUBRIC = {"template": "Q: {{ prompt }} A: {{ response }}", "choices": ["yes", "no"]}


def shown(judge):
    return [request.messages[-1].content.partition("\n\nEnd")[0] for request in judge.requests]


async def test_every_way_shows_a_transcript_and_the_answer_without_its_reasoning():
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Peru?"}]
    row, judge = {"prompt": prompt, "response": "<think>Lima.</think>Cusco."}, Scripted("yes")
    await run(Judge(model=judge, dataset=[row], **RUBRIC))
    await run(Judge(model=judge, dataset=[row], responses=[row], **RUBRIC), "joined")
    async with Engine() as engine, engine.scorer(Judge(model=judge, **RUBRIC)) as scorer:
        await scorer.score([row])
    with RewardFunction(Judge(model=judge, **RUBRIC)) as reward:
        await to_thread.run_sync(reward, [prompt], [row["response"]])
    assert shown(judge) == ["Q: System: Be brief.\n\nUser: Peru? A: Cusco."] * 4


@pytest.mark.parametrize("cell", ["['It opens.', \"It's shut.\"]", '["It opens.", "It\'s shut."]'])
async def test_a_list_in_a_cell_is_a_list(cell):
    with Path("rows.csv").open("w") as file:
        csv.writer(file).writerows([["id", "passages"], [1, cell]])
    judge, template = Scripted("yes"), "{% for each in passages %}<{{ each }}>{% endfor %}"
    await run(Judge(model=judge, dataset="rows.csv", template=template, choices=["yes", "no"]))
    assert shown(judge) == ["<It opens.><It's shut.>"]


@pytest.mark.parametrize(("met", "score"), [("true", 1), ("false", 0)])
async def test_healthbenchs_form_of_reply_is_read(met, score):
    judge = Scripted(f'```json\n{{"explanation": "Yes, no.", "criteria_met": {met}}}\n```')
    rows = [{"prompt": "Q", "response": "A", "rubrics": ["Gives a time."]}]
    summary, _ = await run(Judge(model=judge, dataset=rows, checklist="rubrics"))
    assert (summary.counts.scored, summary.metrics["score"].value) == (1, score)


def workbook(*rows):
    """The least that a reader of .xlsx needs."""

    def cell(value):
        is_text = isinstance(value, str)
        return (
            f'<c t="inlineStr"><is><t>{value}</t></is></c>' if is_text else f"<c><v>{value}</v></c>"
        )

    cells = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in rows)
    kinds = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    link = '<Relationships><Relationship Id="a" Type="%s" Target="%s"/></Relationships>'
    sheets = '<sheets><sheet name="S" sheetId="1" r:id="a"/></sheets>'
    with zipfile.ZipFile("rows.xlsx", "w") as book:
        book.writestr("_rels/.rels", link % (f"{kinds}/officeDocument", "xl/workbook.xml"))
        book.writestr("xl/workbook.xml", f'<workbook xmlns:r="{kinds}">{sheets}</workbook>')
        book.writestr(
            "xl/_rels/workbook.xml.rels", link % (f"{kinds}/worksheet", "worksheets/s.xml")
        )
        book.writestr(
            "xl/worksheets/s.xml", f"<worksheet><sheetData>{cells}</sheetData></worksheet>"
        )
    return "rows.xlsx"


@pytest.mark.parametrize(
    ("saved", "kind"),
    [
        ("say,Human\nyes,yes\nyes,no", {"choices": ["yes", "no"]}),
        ("My labels,\nsay,human\nyes,TRUE\nyes,0", {"choices": ["yes", "no"]}),
        ("say;human;notes, if any, here\n5;5,0;\n5;3,0;", {"scale": (1, 5)}),
        ([["My labels"], ["say", "Human"], [5, 5], [5, 3]], {"scale": (1, 5)}),
    ],
)
async def test_a_spreadsheet_gives_the_clean_files_result(saved, kind):
    Path("rows.csv").write_text(str(saved))
    rows = "rows.csv" if isinstance(saved, str) else workbook(*saved)
    options = {"template": "{{ say }}", "verbatim": True, "label": "human", **kind}
    summary, _ = await run(Judge(model=Scripted(lambda text: text), dataset=rows, **options))
    assert (summary.counts.scored, summary.metrics["agreement"].value) == (2, 0.5)


@pytest.mark.parametrize(("first", "tie"), [(0, 2), (1, 0)])
async def test_a_numbered_tie_is_skipped_and_counted(first, tie):
    answers = {"prompt": "Q", f"response_{first}": "Longer.", f"response_{first + 1}": "No."}
    rows = [answers | {"label": label} for label in (first, first, first + 1, tie)]
    summary, results = await run(RewardBench(model="baseline/length", dataset=rows))
    assert ([each["score"] for each in results], summary.skipped) == ([1, 1, 0], {"a tie": 1})
