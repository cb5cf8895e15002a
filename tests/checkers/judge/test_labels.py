"""Credits, and a judge corrected by labels on a few rows."""

import csv
from pathlib import Path

import pytest

from benchmarks_perf.ranking_simulation import correction_trials
from checkers import Judge
from checkers.judge.correction import Correction
from engine import Completion, Engine, InputError
from tests.support import read_jsonl


class Echo:
    name, calls = "echo", 0

    async def complete(self, request):
        self.calls += 1
        return Completion(request.messages[-1].content.splitlines()[0])


async def judge(rows, model=None, **options):
    given = {"template": "{{ say }}", "choices": ["yes", "tie", "no"], **options}
    async with Engine() as engine:
        return await engine.run(Judge(model=model or Echo(), dataset=rows, **given), "run")


def lenient(count):
    """The judge says yes to 3 rows in 4, and is right about 2 of those."""
    return [{"id": f"-{n}", "say": "yes" if n % 4 else "no"} for n in range(count)]


def truth(name):
    return "yes" if abs(int(name.lstrip("'"))) % 4 > 1 else "no"


async def test_any_choice_can_have_its_own_credit_and_changing_it_costs_nothing():
    rows, model = [{"say": say} for say in ("yes", "tie", "tie", "no")], Echo()
    for credit, score in [(None, 0.25), (["Tie=0.5"], 0.5), ({"yes": 0, "no": 0.8}, 0.2)]:
        assert (await judge(rows, model, credit=credit)).metrics["score"].value == score
    assert model.calls == 4


@pytest.mark.parametrize(
    ("credit", "message"), [("tie=2", "from 0 to 1"), ("tie", "CHOICE=N"), ("ties=0.5", "`tie`")]
)
async def test_a_bad_credit_is_refused(credit, message):
    with pytest.raises(InputError, match=message):
        await judge([{"say": "yes"}], credit=credit)


async def test_a_partly_filled_column_corrects_the_score_of_a_finished_run():
    rows, model = lenient(400), Echo()
    await judge(rows, model)
    rows = [row | {"human": truth(row["id"]) if n >= 320 else None} for n, row in enumerate(rows)]
    summary = await judge(rows, model, label="human")
    figures = {name: figure.value for name, figure in summary.metrics.items()}
    assert list(figures)[:4] == ["score", "corrected_score", "agreement", "kappa"]
    assert list(figures.values())[:4] == pytest.approx([0.75, 0.5, 0.75, 0.5])
    assert summary.metrics["corrected_score"].high < 0.6
    assert model.calls == 400
    assert "80 of 400 rows" in summary.notes[0]


async def test_labels_that_were_not_drawn_at_random_are_pointed_out():
    rows = [row | ({"human": "no"} if row["say"] == "no" else {}) for row in lenient(80)]
    assert "do not look random" in " ".join((await judge(rows, label="human")).notes)


async def test_a_column_with_no_label_is_refused_even_with_a_limit():
    with pytest.raises(InputError, match="row 1: has no label in `humna`"):
        await judge(lenient(9), label="humna", limit=2)


async def test_rows_are_drawn_labelled_in_a_spreadsheet_and_brought_back():
    def table(size):
        with Path(f"run/to_label_{size}.csv").open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    rows, model = lenient(300), Echo()
    await judge(rows, model, draw=10)
    await judge(rows, model, draw=100)
    assert table(100)[:10] == table(10)
    assert list(table(10)[0]) == ["id", "label", "say"]
    with pytest.raises(InputError, match="nothing in its column `label` yet"):
        await judge(rows, model, labels="run/to_label_100.csv")
    filled = "ID;Label\n" + "".join(f"{row['id']};{truth(row['id'])}\n" for row in table(100))
    Path("run/to_label_100.csv").write_text(filled)
    summary = await judge(rows, model, draw=100, labels="run/to_label_100.csv")
    assert summary.metrics["corrected_score"].low < 0.5 < summary.metrics["corrected_score"].high
    assert summary.metrics["corrected_score"].high < summary.metrics["score"].low
    assert (model.calls, Path("run/to_label_100.csv").read_text()) == (300, filled)
    with pytest.raises(InputError, match="row 1: no row to be judged has the id 'x'"):
        await judge(rows, model, labels=[{"id": "x", "label": "no"}])


def test_labels_that_all_agree_with_the_judge_leave_an_interval():
    correction = Correction()
    for number in range(1000):
        correction.add(1, 1 if number < 20 else None, None)
    assert correction.estimate().low == pytest.approx(0.839, abs=1e-3)


def test_on_human_labels_the_interval_covers_and_the_judge_helps(shared_data):
    rows = read_jsonl(shared_data / "judging/human_and_judges.jsonl")
    population = [(float(row["gpt-4-turbo"] > 0.5), row["human"]) for row in rows]
    covered, with_judge, alone = correction_trials(population, 100, 600, 400)
    assert 0.92 <= covered <= 0.98
    assert with_judge < 0.92 * alone
