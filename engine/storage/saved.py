"""A run's folder, open for reading. It needs no lock, so the run may still be going."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Self

import msgspec

from engine.errors import InputError
from engine.records import Selected, Summary
from engine.storage.index import Index
from engine.storage.journal import Call, Results, index_calls, item_key
from engine.storage.log import Log
from engine.storage.manifest import read_manifest


class SavedRun:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = read_manifest(path)
        self._open = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    @property
    def title(self) -> str:
        model = self.manifest.options.get("model") or []
        models = " + ".join([model] if isinstance(model, str) else model)
        return f"{models or self.manifest.benchmark} ({self.path.resolve().name})"

    def results(self) -> Results:
        results = Results(self._log("items.jsonl"), self._log("results.jsonl"))
        return self._open.enter_context(closing(results))

    def selection(self) -> Index[Selected]:
        index = Index(self._log("items.jsonl"), Selected, Selected, item_key)
        return self._open.enter_context(closing(index))

    def calls(self) -> Index[Call]:
        return self._open.enter_context(closing(index_calls(self._log("calls.jsonl"))))

    def summary(self) -> Summary:
        try:
            return msgspec.json.decode((self.path / "summary.json").read_bytes(), type=Summary)
        except (OSError, msgspec.DecodeError) as error:
            raise InputError(
                f"{self.path} has no summary yet: let its run end, or repeat its command"
            ) from error

    def _log(self, name: str) -> Log:
        return self._open.enter_context(closing(Log.for_reading(self.path / name)))
