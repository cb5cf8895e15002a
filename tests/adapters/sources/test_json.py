"""Arrays too large to read whole, with the limits made small."""

import gzip
import json
from itertools import islice
from pathlib import Path

import pytest

from adapters.sources import json as source
from engine import InputError
from engine.datasets.rows import read_rows

ROWS = [
    {"n": n, "x": n / 7, "text": "Всё хорошо 🙂" * 9, "list": [None, True]} for n in range(3000)
]


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(source, "_SMALL", 100)
    monkeypatch.setattr(source, "_MOST_READ_WHOLE", 1000)


def values(path):
    return (row.value for row in read_rows(path, dict))


def test_an_array_streams():
    text = json.dumps(ROWS, ensure_ascii=False, indent=1)
    Path("rows.json.gz").write_bytes(gzip.compress(text.encode("utf-8-sig")))
    assert list(values("rows.json.gz")) == ROWS


def test_the_first_rows_do_not_wait_for_the_last():
    Path("rows.json").write_text(json.dumps(ROWS)[:-50])
    assert list(islice(values("rows.json"), 10)) == ROWS[:10]
    with pytest.raises(InputError, match=r"rows.json: after row 2,999: not strict JSON"):
        list(values("rows.json"))


def test_what_only_python_writes_is_still_read(monkeypatch):
    monkeypatch.setattr(source, "_MOST_READ_WHOLE", 2**24)
    Path("rows.json").write_text(json.dumps(rows := [*ROWS, {"n": 10**30, "x": float("inf")}]))
    assert list(values("rows.json")) == rows


def test_one_endless_row_is_refused(monkeypatch):
    monkeypatch.setattr(source, "MAX_LINE", 2**17)
    Path("rows.json").write_text(json.dumps([ROWS]))
    with pytest.raises(InputError, match="a row is over the limit"):
        list(values("rows.json"))
