"""A run's folder, as one row for each response that its model gave."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from engine.api.records import Result
from engine.datasets.sources import Location, RawRow
from engine.errors import InputError
from engine.storage.folder import SavedRun
from engine.storage.kept import INPUTS, KeptInput, KeptReader

_LATER = "later_turns"


def read(location: Location) -> Iterator[RawRow]:
    """An item that failed, or was never run, is a row whose `finish` is `failed`."""
    has_responses = False
    with (
        SavedRun(Path(location.name)) as run,
        closing(KeptReader(run.log(INPUTS), KeptInput)) as kept,
    ):
        model = next(
            iter(run.manifest.subjects if run.manifest.responder else run.manifest.models), None
        )
        for number, result in enumerate(run.results, 1):
            has_responses |= isinstance(result.detail.get("response"), str | list)
            if (
                has_responses
                or result.status in ("error", "not_run")
                or "response" in result.detail
            ):
                yield f"{location.name}: row {number}", _row(result, model, kept)
    if not has_responses:
        raise InputError(
            f"{location.name} is the folder of a run of `{run.manifest.benchmark}` that holds no "
            "responses; give the run's data set, or the file that `engine export --rows` writes"
        )


def _row(result: Result, model: str | None, kept: KeptReader[KeptInput]) -> dict[str, Any]:
    detail = result.detail
    if not detail and (line := kept.get(result)) and isinstance(line.data, dict):
        detail = {
            name: line.data[name] for name in line.data.keys() & {"prompt", "columns", _LATER}
        }
    prompt, response = detail.get("prompt"), detail.get("response")
    if isinstance(prompt, list) and len(prompt) == 1 and prompt[0].get("role") == "user":
        prompt = prompt[0]["content"]
    finish = "length" if result.status == "truncated" else "stop"
    return {
        **detail.get("columns", {}),
        # An id that was only the row's number must not be joined to another file's ids.
        **({"key": result.key} if result.key else {}),
        "id": result.id,
        "attempt": result.attempt,
        "subset": result.subset,
        "model": model,
        "prompt": prompt,
        **({_LATER: detail[_LATER]} if detail.get(_LATER) else {}),
        "response": response,
        "finish": "failed" if response is None else result.detail.get("finish", finish),
    }
