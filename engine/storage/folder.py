"""A run's folder, open for writing."""

import fcntl
import logging
import math
import os
import shutil
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from engine.calls.prices import Price
from engine.errors import InputError, ItemError
from engine.records import Artefacts, Result, Selected
from engine.storage.journal import BatchEntry, Call, CallCost, PassingJournal, Results, index_calls
from engine.storage.log import Log, cannot_write, replace_file, replace_json
from engine.storage.manifest import Manifest, read_manifest

logger = logging.getLogger("engine")

_SIGNS_OF_WORK = ("calls.jsonl", "batches.jsonl", "reservations.jsonl")


class _Reserved(Struct):
    """A line of `reservations.jsonl`. A negative one gives back what an earlier one took."""

    dollars: float


class Folder(PassingJournal):
    """Opening it takes the lock and mends torn lines; with a selection, it starts a new try."""

    def __init__(self, path: Path, manifest: Manifest, selection: Log | None) -> None:
        self.path = path
        self.manifest = manifest
        self._logs: dict[str, Log] = {}
        with ExitStack() as self._open:
            self._lock()
            try:
                if selection:
                    self._begin_try(selection)
                super().__init__(self.log("items.jsonl"), self.log("results.jsonl"))
                self._calls = self.log("calls.jsonl")
            except OSError as error:
                raise cannot_write(path, error) from error
            self.dropped = manifest.dropped
            self._earlier = self._open.enter_context(closing(Results(self.selection, self.results)))
            self.index_calls()
            self._open = self._open.pop_all()

    def log(self, name: str) -> Log:
        if name not in self._logs:
            opened = Log.for_appending(self.path / name)
            self._logs[name] = self._open.enter_context(closing(opened))
        return self._logs[name]

    def index_calls(self) -> None:
        self._earlier_calls = self._open.enter_context(closing(index_calls(self._calls)))

    def earlier_result(self, item: Selected) -> Result | None:
        return self._earlier.get(item)

    def earlier_call(self, key: str) -> Call | None:
        return self._earlier_calls.get(key)

    def add_call(self, call: Call) -> None:
        self._calls.append(call)

    def add_reservation(self, dollars: float) -> None:
        self.log("reservations.jsonl").append(_Reserved(dollars))

    def add_batch(self, entry: BatchEntry) -> None:
        self.log("batches.jsonl").append(entry)

    def open_batches(self) -> list[BatchEntry]:
        """Those that an earlier try submitted, or may have, and did not collect."""
        batches: dict[str, BatchEntry] = {}
        if self._size("batches.jsonl"):
            for entry, _, _ in self.log("batches.jsonl").scan(BatchEntry):
                earlier = batches.pop(entry.tag, entry)
                if not entry.closed:
                    batches[entry.tag] = replace(entry, keys=earlier.keys)
        return list(batches.values())

    def add_artefacts(self, artefacts: Artefacts) -> None:
        directory = inside(self.path, artefacts.directory)
        try:
            shutil.rmtree(directory, ignore_errors=True)
            for name, content in artefacts.files.items():
                target = inside(directory, name)
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(content)
        except OSError as error:
            raise cannot_write(directory, error) from error

    def note_dropped(self, model: str, parameters: tuple[str, ...]) -> None:
        if not set(parameters).issubset(self.dropped.get(model, ())):
            super().note_dropped(model, parameters)
            self.save_manifest()

    def save_manifest(self) -> None:
        replace_json(self.path / "run.json", self.manifest)

    def spent(self, prices: Mapping[str, Price | None]) -> float:
        """Dollars that earlier tries paid, or reserved and never accounted for."""
        paid = math.fsum(batch.reserved for batch in self.open_batches())
        for call, _, _ in self._calls.scan(CallCost):
            if call.reply and (cost := call.reply.usage.cost) is not None:
                paid += cost
            elif call.reply and (price := prices.get(call.model)):
                paid += price.of(call.reply.usage)
        reservations = self.log("reservations.jsonl").scan(_Reserved)
        return paid + max(0.0, math.fsum(line.dollars for line, _, _ in reservations))

    def sync(self) -> None:
        for log in list(self._logs.values()):
            log.sync()

    def close(self) -> None:
        self._open.close()

    def _lock(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self._open.enter_context((self.path / ".lock").open("ab"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is writing to {self.path}") from None
        except (FileExistsError, NotADirectoryError, PermissionError) as error:
            raise InputError(f"{self.path} cannot be a run's folder: {error.strerror}") from error
        except OSError as error:
            raise cannot_write(self.path, error) from error

    def _begin_try(self, selection: Log) -> None:
        if (self.path / "run.json").exists():
            earlier = read_manifest(self.path)
            # A try that got nothing, for a mistyped model say, does not claim the folder.
            if self._has_work():
                self.manifest.carry_on_from(earlier, self.path)
                self._tell_of_other_files(earlier)
                self._warn_of_nameless_models()
        elif any(self._size(name) for name in ("results.jsonl", "items.jsonl", "summary.json")):
            raise InputError(f"{self.path} has files that a run would overwrite; use another --out")
        self.save_manifest()
        replace_file(self.path / "items.jsonl", selection.blocks())
        (self.path / "summary.json").unlink(missing_ok=True)

    def _tell_of_other_files(self, earlier: Manifest) -> None:
        """Other data is allowed, but its summary replaces the last, which may be a surprise."""
        for name, now in self.manifest.options.items():
            before = earlier.options.get(name)
            if before != now and os.path.isfile(str(before)):
                logger.info("%s was last run with `%s` %s.", self.path, name, before)

    def _warn_of_nameless_models(self) -> None:
        model = self.manifest.identity.get("model")
        for name in model if isinstance(model, list) else [model]:
            if isinstance(name, str) and name.startswith("<"):
                logger.warning(
                    "%s keeps the results of an earlier %s. If this is another of that class, "
                    "give each a `name` and use another folder.",
                    self.path,
                    name,
                )

    def _has_work(self) -> bool:
        results = self.log("results.jsonl").scan(Result)
        return any(map(self._size, _SIGNS_OF_WORK)) or any(
            result.status != "error" for result, _, _ in results
        )

    def _size(self, name: str) -> int:
        path = self.path / name
        return path.stat().st_size if path.exists() else 0


def inside(root: Path, relative: str) -> Path:
    """A path strictly below `root`, whatever a data set or a container called it."""
    if "\0" not in relative and root.resolve() in (path := (root / relative).resolve()).parents:
        return path
    raise ItemError(f"{relative!r} is not a path inside {root}")
