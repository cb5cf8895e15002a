"""Frames as data sets, and a run's rows as a table."""

import datasets
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from checkers import Check, IFEval, Judge
from engine import Engine, InputError, load_rows
from tests.support.judges import Scripted, run

ROWS = [
    {"id": "a", "prompt": [{"role": "user", "content": "Hi"}], "response": "good", "n": 1},
    {"id": "b", "prompt": [{"role": "user", "content": "Ho"}], "response": "bad", "n": None},
]
EXTRA = {**ROWS[0], "id": "left out"}
FRAMES = {
    "pandas": lambda: pd.DataFrame([EXTRA, *ROWS]).iloc[[1, 2]],
    "pandas with an index": lambda: pd.DataFrame(ROWS).set_index("id"),
    "polars": lambda: pl.DataFrame(ROWS),
    "arrow": lambda: pa.Table.from_pylist(ROWS),
    "a stream": lambda: pa.Table.from_pylist(ROWS).to_reader(),
    "datasets with a transform": lambda: datasets.Dataset.from_list(
        [row | {"response": row["response"].upper()} for row in ROWS]
    ).with_transform(lambda rows: rows | {"response": [*map(str.lower, rows["response"])]}),
    "datasets": lambda: (
        datasets.Dataset.from_list([ROWS[1], EXTRA, ROWS[0]]).select([2, 0]).with_format("numpy")
    ),
}


def judge(**options):
    model = Scripted(lambda text: f"Verdict: {'yes' if text.startswith('Hi good') else 'no'}")
    return Judge(
        model=model, template="{{ prompt }} {{ response }}", choices=["yes", "no"], **options
    )


@pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
async def test_a_frame_is_a_data_set_and_its_rows_come_back_with_their_verdicts(frame):
    await run(judge(dataset=frame()))
    table = load_rows("run")
    assert table.select(list(ROWS[0])).to_pylist() == ROWS
    assert table["engine_verdict"].to_pylist() == ["yes", "no"]
    assert all(name in ROWS[0] or name.startswith("engine_") for name in table.column_names)
    async with Engine() as engine, engine.scorer(judge()) as scorer:
        assert [result.score for result in await scorer.score(frame())] == [1, 0]


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame, pa.Table.from_pylist])
async def test_responses_can_be_a_frame_too(kind):
    rule = {"instruction_id_list": ["punctuation:no_comma"], "kwargs": [{"unused": None}]}
    prompts = [{"key": n, "prompt": f"Say {n}", **rule} for n in (1, 2)]
    responses = [{"prompt": "Say 2", "response": "a, b"}, {"prompt": "Say 1", "response": "a"}]
    _, results = await run(IFEval(dataset=kind(prompts), responses=kind(responses)))
    assert [result["score"] for result in results] == [1, 0]


async def test_a_column_of_mixed_types_is_named():
    frame = pd.DataFrame({"response": ["a", "b"], "label": [True, "pass"]})
    with pytest.raises(InputError, match=r"column label .*to_dict"):
        await run(Check(function=lambda response: True, dataset=frame))


async def test_what_is_not_yet_a_table_is_named():
    with pytest.raises(InputError, match="not LazyFrame"):
        await run(judge(dataset=pl.LazyFrame(ROWS)))
