"""A run's folder, as one row for each response that its model gave."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from engine.api.records import Result
from engine.datasets.sources import Location, RawRow
from engine.errors import InputError
from engine.storage.folder import SavedRun


def read(location: Location) -> Iterator[RawRow]:
    """An item that failed, or was never run, is a row whose `finish` is `failed`."""
    has_responses = False
    with SavedRun(Path(location.name)) as run:
        model = next(
            iter(run.manifest.subjects if run.manifest.responder else run.manifest.models), None
        )
        for number, result in enumerate(run.results, 1):
            has_responses |= isinstance(result.detail.get("response"), str)
            if (
                has_responses
                or result.status in ("error", "not_run")
                or "response" in result.detail
            ):
                yield f"{location.name}: row {number}", _row(result, model)
    if not has_responses:
        raise InputError(
            f"{location.name} is the folder of a run of `{run.manifest.benchmark}` that holds no "
            "responses; give the run's data set, or the file that `engine export --rows` writes"
        )


def _row(result: Result, model: str | None) -> dict[str, Any]:
    prompt, response = result.detail.get("prompt"), result.detail.get("response")
    if isinstance(prompt, list) and len(prompt) == 1 and prompt[0].get("role") == "user":
        prompt = prompt[0]["content"]
    finish = "length" if result.status == "truncated" else "stop"
    return {
        **result.detail.get("columns", {}),
        "id": result.id,
        "attempt": result.attempt,
        "subset": result.subset,
        "model": model,
        "prompt": prompt,
        "response": response,
        "finish": "failed" if response is None else result.detail.get("finish", finish),
    }
