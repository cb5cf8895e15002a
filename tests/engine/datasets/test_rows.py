"""Files as people save them."""

import bz2
import csv
import gzip
import io
import json
import lzma
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from msgspec import Struct

from checkers import RewardBench, RewardBench2
from engine import Engine, InputError
from engine.datasets.rows import Data
from tests.support import in_process, pairs
from tests.support.judging import judge_command

ROWS = [
    {
        "id": 1,
        "subset": "s",
        "prompt": "Ça va?\nВсё\u2028хорошо?",
        "chosen": 'Oui; "très", bien',
        "rejected": "Non",
    },
    {"id": 2, "subset": "s", "prompt": "2+2", "chosen": "4", "rejected": "22"},
]


def jsonl(rows=ROWS, end="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in rows).encode()


def as_csv(delimiter=","):
    writer = csv.DictWriter(text := io.StringIO(), ROWS[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(ROWS)
    return text.getvalue().encode("utf-8-sig")


def as_parquet():
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), content := io.BytesIO())
    return content.getvalue()


async def read(name, content=None):
    if content is not None:
        Path(name).write_bytes(content)
    async with Engine().stream(RewardBench(model="baseline/length", dataset=name)) as results:
        return sorted([(result.id, result.task, result.score) async for result in results])


FILES = {
    "bom.jsonl": b"\xef\xbb\xbf" + jsonl(),
    "joined.jsonl": b"\xef\xbb\xbf".join([b"", jsonl(ROWS[:1]), jsonl(ROWS[1:])]),
    "crlf.jsonl": jsonl(end="\r\n"),
    "blank.jsonl": b"\n" + jsonl(end="\n \n\n"),
    "unended.jsonl": jsonl()[:-1],
    "extra.jsonl": jsonl([{**row, "note": float("nan")} for row in ROWS]),
    "text-ids.jsonl": jsonl([{**row, "id": str(row["id"])} for row in ROWS]),
    "float-ids.jsonl": jsonl([{**row, "id": float(row["id"])} for row in ROWS]),
    "no-ids.jsonl": b"\n" + jsonl([{**row, "id": None} for row in ROWS]),
    "array.json": json.dumps(ROWS, indent=2).encode("utf-8-sig"),
    "lines.json": jsonl(),
    "UPPER [1].JSONL": jsonl(),
    "a.jsonl.gz": gzip.compress(jsonl()),
    "a.jsonl.bz2": bz2.compress(jsonl()),
    "a.csv.xz": lzma.compress(as_csv()),
    "a.csv": as_csv(),
    "semicolons.csv": as_csv(";") + b";;;;\r\n",
    "spaced.csv": as_csv().replace(b",s", b", s").replace(b",4,", b", 4, "),
    "capitals.csv": as_csv().replace(b"id,subset,prompt,chosen", b"ID,Subset,Prompt,Chosen"),
    "excel.csv": as_csv(";").replace(b"id;", b"sep=;\r\nid;", 1),
    "float-ids.csv": as_csv().replace(b"\n2,", b"\n2.0,"),
    "a.tsv": as_csv("\t"),
    "a.parquet": as_parquet(),
}


@pytest.mark.parametrize("name", FILES)
async def test_every_way_of_saving_gives_the_same_items(name):
    clean = await read("clean.jsonl", jsonl())
    assert [(name, score) for name, _, score in clean] == [("s/1", 1), ("s/2", 0)]
    assert await read(name, FILES[name]) == clean


BAD_FILES = {
    "type.jsonl": (jsonl([ROWS[0], {**ROWS[1], "chosen": 4}]), r"type.jsonl:2: .*\$\.chosen"),
    "missing.jsonl": (b'\n{"prompt": "p", "chosen": "c"}', "missing.jsonl:2: .*`rejected`"),
    "prompt.jsonl": (b'{"chosen": "c", "rejected": "r"}', "prompt.jsonl:1: .*`prompt`"),
    "twice.jsonl": (jsonl([*ROWS, {**ROWS[0], "id": "1"}]), "twice.jsonl:3: duplicate `id` 's/1'"),
    "cut.jsonl": (jsonl()[:-9], "cut.jsonl:2: not one JSON object"),
    "pretty.jsonl": (json.dumps(ROWS[0], indent=1).encode(), "pretty.jsonl:1: .*on one line"),
    "deep.jsonl": (b'{"a":' + b"[" * 100_000, "deep.jsonl:1: .*limit of 100 levels"),
    "lists.jsonl": (b'{"a":' + b"[" * 900 + b"]" * 900 + b"}", "lists.jsonl:1: .*100 levels"),
    "objects.json": (b"[" + b'{"a":' * 101 + b"1" + b"}" * 101 + b"]", "row 1: .*100 levels"),
    "deep.json": (b"[" * 100_000, "deep.json: .*nested"),
    "utf16.jsonl": (jsonl().decode().encode("utf-16"), "utf16.jsonl:1: not UTF-8"),
    "latin.jsonl": (jsonl(ROWS[1:]) + b'{"prompt": "\xe9"}', "latin.jsonl:2: not UTF-8"),
    "latin.csv": (b"prompt,chosen,rejected\n\xe9,b,c", "latin.csv:2: not UTF-8"),
    "half.jsonl": (
        rb'{"prompt": "p", "chosen": "\ud83d", "rejected": "r"}',
        "half.jsonl:1: .*surrogate",
    ),
    "names.csv": (b"Prompt,Good,Bad\na,b,c", "names.csv:2: .*the row has: 'prompt', 'Good'"),
    "turns.csv": (
        b"prompt,chosen,rejected\np,\"[{'role': 'assistant', 'content': 'a'}]\",r",
        "turns.csv:2: .*messages as text",
    ),
    "frame.json": (b'{"chosen": {"0": "a"}, "rejected": {"0": "b"}}', 'orient="records"'),
    "table.txt": (as_csv(), "table.txt:1: .*must end in .csv"),
    "book.xlsx": (b"PK", "cannot be read as a workbook"),
    "data\new.jsonl": (None, "single quotes"),
    "total.csv": (b"id,prompt,chosen,rejected\n1,a,b,c\nTotal,,,", "total.csv:3: .*are all empty"),
    "ragged.csv": (b"prompt,chosen,rejected\na,b,c,d", "ragged.csv:2: has 4 cells"),
    "quote.csv": (b'prompt,chosen,rejected\n"a,b,c\nd,e,f', "quote.csv:2: not valid CSV"),
    "cut.jsonl.gz": (gzip.compress(jsonl())[:-20], "cut.jsonl.gz: cannot be"),
    "bad.jsonl.gz": (gzip.compress(jsonl())[:12] + b"\xff" * 99, "bad.jsonl.gz: cannot be"),
    "bad.parquet": (b"not at all", "bad.parquet: not a readable Parquet"),
    "empty.jsonl": (b"", "no rows"),
    "absent/a.jsonl": (None, "absent/a.jsonl: no such file"),
}


@pytest.mark.parametrize("name", BAD_FILES)
async def test_a_bad_file_is_named_with_its_line_and_cause(name):
    content, message = BAD_FILES[name]
    with pytest.raises(InputError, match=message):
        await read(name, content)


async def test_an_endless_line_is_refused_at_the_limit():
    with gzip.open("bomb.jsonl.gz", "wb", compresslevel=1) as file:
        file.writelines(b"x" * 2**20 for _ in range(40))
    with pytest.raises(InputError, match=r"bomb\.jsonl\.gz:1: is over the limit of 32 MiB"):
        await read("bomb.jsonl.gz")


def test_a_bad_last_row_is_found_before_any_request(provider):
    Path("pairs.jsonl").write_bytes(jsonl(pairs(3000)) + b"{}")
    refused = in_process(*judge_command(provider))
    assert refused.returncode == 2
    assert refused.stderr == "engine: pairs.jsonl:3001: Object missing required field `chosen`\n"
    assert not provider.bodies


@pytest.mark.parametrize("cell", ["['41', '48']", "['41' '48']", '["41", "48"]'])
async def test_lists_that_a_table_has_flattened_are_not_scored_as_text(cell):
    with Path("rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["prompt", "chosen", "rejected"], ["p", "['42']", cell]])
    with pytest.raises(InputError, match=r"rows.csv:2: `rejected` holds a list as text"):
        await Engine().run(RewardBench2(model="baseline/length", dataset="rows.csv"))


@pytest.mark.parametrize("kind", [RewardBench, RewardBench2])
async def test_a_data_frame_is_not_taken_for_the_default_set(kind):
    frame = pyarrow.Table.from_pylist(ROWS).to_pandas()
    assert (await Engine().run(kind(model="baseline/length", dataset=frame))).counts.scored == 2


async def test_a_generator_that_is_used_up_is_no_complete_run():
    benchmark = RewardBench(model="baseline/length", dataset=iter(ROWS))
    assert (await Engine().run(benchmark)).counts.scored == 2
    with pytest.raises(InputError, match="no rows"):
        await Engine().run(benchmark)


@pytest.mark.parametrize("slip", ["é ", "É", "e\N{COMBINING ACUTE ACCENT}", "é."])
async def test_subsets_that_only_look_alike_are_remarked_on(slip):
    rows = [{**row, "subset": name} for row, name in zip(pairs(3), ["é", slip, "e"], strict=True)]
    summary = await Engine().run(RewardBench(model="baseline/length", dataset=rows))
    [note] = [note for note in summary.notes if "scored apart" in note]
    assert repr(slip) in note


@pytest.mark.parametrize("title", ["My rows,,", "My rows", "My rows,,\n,,"])
async def test_a_title_above_a_sheets_header_is_passed_over(title):
    Path("rows.csv").write_text(f"{title}\nprompt,chosen,rejected\na,bb,c\n")
    summary = await Engine().run(RewardBench2(model="baseline/length", dataset="rows.csv"))
    assert summary.counts.scored == summary.counts.planned == 1


class Task(Struct):
    size: int
    tries: int = 1
    note: str = "none"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("t.csv", "size,tries,note\n5,,\n,2,x\n", Task(5, 1, "")),
        ("t.jsonl", '{"size": 5, "tries": NaN, "note": null}\n{"size": null}', Task(5, 1, "none")),
    ],
)
async def test_a_gap_in_a_table_takes_the_fields_default_if_it_has_one(name, text, expected):
    Path(name).write_text(text)
    with pytest.raises(InputError, match=r"Expected `int`.*\$\.size"):
        [row async for row in Data().rows(name, Task)]
    Path(name).write_text(text.rstrip().rpartition("\n")[0])
    assert [row.value async for row in Data().rows(name, Task)] == [expected]
