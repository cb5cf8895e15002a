"""Right answers for all of the rows or for a few, and drawing the few to be labelled."""

import csv
import heapq
import json
import re
from collections.abc import AsyncIterator, Iterable, Mapping
from pathlib import Path
from typing import Any

from checkers.conversations.messages import is_given
from checkers.judging.verdicts import Kind, spelt
from engine.datasets.columns import folded
from engine.datasets.rows import Row, fields_present
from engine.digests import digest
from engine.errors import InputError
from engine.text import as_cell

NAME = "label_id"
"""In an item's metadata: what a file of labels calls a row that has no id."""

_YES, _NO = ("yes", "true", "pass", "1", "y"), ("no", "false", "fail", "0", "n")

Rows = AsyncIterator[Row[dict[str, Any]]]


def label_in(row: Row[dict[str, Any]], column: str, kind: Kind) -> Any:
    """The verdict that the row's label spells, or `None` if it is blank."""
    if not is_given(written := _cell_in(row, column)):
        return None
    found = (kind.value_of(each) for each in _spellings(written))
    if (verdict := next((each for each in found if each is not None), None)) is None:
        raise row.error(f"`{column}` is {written!r}, which the judge cannot answer")
    return verdict


def _cell_in(row: Row[dict[str, Any]], column: str) -> object:
    """A table's header may be in any case."""
    if column in row.value or not row.all_text:
        return row.value.get(column)
    return next((cell for name, cell in row.value.items() if folded(name) == folded(column)), None)


def _spellings(written: object) -> list[object]:
    """The label, and then what a spreadsheet may have made it from."""
    text = spelt(written)
    alike = next((words for words in (_YES, _NO) if text in words), ())
    return [written, re.sub(r"^(\d+),(\d\d?)$", r"\1.\2", text), *(w for w in alike if w.isalpha())]


def no_label(row: Row[dict[str, Any]], column: str) -> InputError:
    return row.error(f"has no label in `{column}`; its fields: {', '.join(row.value)}")


async def are_some_missing(rows: Rows, column: str, limit: int | None) -> bool:
    """Whether any of the first `limit` rows lacks a label. A column with none at all is refused."""
    first_missing, has_any = None, False
    async for row in rows:
        if is_given(_cell_in(row, column)):
            has_any = True
        else:
            first_missing = first_missing or row
        if has_any and (first_missing or row.number == limit):
            return first_missing is not None
    if first_missing:
        raise no_label(first_missing, column)
    return False


class LabelFile:
    """Labels that are kept apart from the rows, by id."""

    def __init__(self) -> None:
        self._labels: dict[str, tuple[Any, str]] = {}

    async def read(self, rows: Rows, column: str, kind: Kind) -> None:
        async for row in rows:
            if row.all_text and column not in row.value:
                raise row.error(f"has no column `{column}`{fields_present(row.value)}")
            if (label := label_in(row, column, kind)) is None:
                continue
            if not is_given(row.value.get("id")):
                raise row.error(f"has a label but no `id`{fields_present(row.value)}")
            name = row.name(row.value["id"]).strip()
            if self._labels.setdefault(name, (label, row.origin))[0] != label:
                raise row.error(f"gives {name!r} a second, different label")
        if not self._labels:
            raise InputError(f"`labels` has nothing in its column `{column}` yet")

    def take(self, name: str) -> Any:
        """Remove and return an id's label. The id may keep the apostrophe that `as_cell` added."""
        name = name.strip()
        found = self._labels.pop(name, None) or self._labels.pop(str(as_cell(name)), None)
        return found[0] if found else None

    def refuse_unused(self) -> None:
        for name, (_, origin) in self._labels.items():
            advice = (
                "it has changed or gone" if name.startswith("row-") else "a row's number is no id"
            )
            raise InputError(f"{origin}: no row to be judged has the id {name!r}; {advice}")


def name_for_labels(name: str, attempt: int) -> str:
    return name if attempt == 1 else f"{name}#{attempt}"


def write_sample(
    path: Path, rows: Iterable[tuple[str, Mapping[str, Any]]], size: int, seed: int, column: str
) -> None:
    """Write a random sample of the rows, each given with its id, as a table to be labelled.

    A larger sample holds every smaller one.
    """
    drawn = heapq.nsmallest(size, rows, key=lambda row: digest(("label", seed, row[0])))
    shown = dict.fromkeys(
        name for _, row in drawn for name in row if name.lower() not in ("id", column.lower())
    )
    with path.open("x", newline="", encoding="utf-8-sig") as file:
        table = csv.writer(file)
        table.writerow(map(_cell, ["id", column, *shown]))
        table.writerows(map(_cell, [name, None, *map(row.get, shown)]) for name, row in drawn)


def _cell(value: object) -> object:
    is_nested = isinstance(value, dict | list)
    return as_cell(json.dumps(value, ensure_ascii=False) if is_nested else value)
