"""Reading prompts and responses, and writing outputs, without an engine."""

from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from checkers.ifeval.examples import DEFAULT_SET, InputExample, PromptRow, as_example, default_file
from checkers.ifeval.reports import json_line
from checkers.responses.layouts import COLUMNS, FAILED, saved_in
from engine.datasets.rows import Row, read_rows
from engine.errors import InputError

File = str | PathLike[str]


def read_input_examples(source: File | Iterable[str | Mapping[str, Any]]) -> list[InputExample]:
    """From a file or a Hub id, or from records as JSON text or as mappings."""
    if isinstance(source, str | PathLike):
        return [_example(row.value, row.origin) for row in read_rows(source, PromptRow)]
    return [_example(record, f"row {number}") for number, record in enumerate(source, 1)]


def get_default_dataset(language: str = "en") -> list[InputExample]:
    """The 541 prompts in `en` or `ru`, from the Hub or its cache."""
    rows = read_rows(DEFAULT_SET, PromptRow, **default_file(language))
    return [_example(row.value, row.origin) for row in rows]


def read_responses(path: File) -> dict[str, str]:
    """Each prompt's response. A null one is blank."""
    responses = {}
    for prompt, texts, row in _by_prompt(path, prefer_list=False):
        if len(texts) != 1:
            raise row.error("has a list of `responses`, which `read_responses_list` reads")
        responses[prompt] = texts[0] or ""
    return responses


def read_responses_list(path: File) -> dict[str, list[str]]:
    """Each prompt's responses, for pass@k."""
    responses = {}
    for prompt, texts, row in _by_prompt(path, prefer_list=True):
        if "response" in row.value and not isinstance(row.value.get("responses"), list):
            raise row.error("missing the field `responses`, a list")
        responses[prompt] = [text or "" for text in texts]
    return responses


def write_outputs(path: File, outputs: Iterable[object]) -> None:
    """Write an evaluator's records as JSON lines, with their fields in alphabetical order."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("wb") as file:
        file.writelines(map(json_line, outputs))


def _example(record: PromptRow | str | Mapping[str, Any], origin: str) -> InputExample:
    try:
        return record.example() if isinstance(record, PromptRow) else as_example(record)
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None


def _by_prompt(
    path: File, *, prefer_list: bool
) -> Iterator[tuple[str, list[str | None], Row[Any]]]:
    for row in read_rows(path, dict[str, Any], columns=COLUMNS):
        if not (saved := saved_in(row, prefer_list=prefer_list)).prompt:
            raise row.error("missing the field `prompt`")
        yield (
            saved.prompt[-1].content,
            [r.text for r in saved.responses if r != FAILED],
            row,
        )
