"""A run's folder, open for writing or for reading."""

import errno
import fcntl
import logging
import math
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from engine.api.models import ChatRequest
from engine.api.records import Artefacts, Item, ItemHeader, Result, Summary, Usage
from engine.datasets.rows import Row
from engine.errors import InputError, ItemError, RunStopped, describe
from engine.files import check_writable
from engine.storage.inputs import (
    INPUTS,
    REQUESTS,
    InputWriter,
    RequestWriter,
    unchanged_data,
    warn_not_kept,
)
from engine.storage.journal import (
    BatchEntry,
    Call,
    CallCost,
    Outdated,
    Reserved,
    Results,
    TemporaryJournal,
    index_calls,
    item_key,
)
from engine.storage.log import Index, Log, cannot_write, replace_file, replace_json
from engine.storage.manifest import Manifest, read_manifest
from engine.text import encodable

logger = logging.getLogger("engine")

_SIGNS_OF_WORK = ("calls.jsonl", "batches.jsonl")
_RESULT_FILES = ("results.jsonl", "items.jsonl", "summary.json", INPUTS, REQUESTS)
_OWN_FILES = (*_SIGNS_OF_WORK, *_RESULT_FILES, "reservations.jsonl", "run.json", ".lock")
_BAD_NAME = (
    errno.ENAMETOOLONG,
    errno.EEXIST,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.EINVAL,
    errno.ELOOP,
)


class Folder(TemporaryJournal):
    """Opening it takes the lock and repairs torn lines. A selection starts or resumes the run.

    `inputs` are those of the selected items. Without them the run keeps no inputs or requests.
    """

    def __init__(
        self, path: Path, manifest: Manifest, selection: Log | None, inputs: Log | None = None
    ) -> None:
        self.path = path
        self._keeps_inputs = inputs is not None
        self.manifest = manifest
        self._logs: dict[str, Log] = {}
        with ExitStack() as self._open:
            self._lock()
            try:
                if selection:
                    self._begin(selection, inputs)
                super().__init__(self.log("items.jsonl"), self.log("results.jsonl"))
                self._calls = self.log("calls.jsonl")
            except OSError as error:
                raise cannot_write(path, error) from error
            self.dropped, self.observations = manifest.dropped, manifest.observed
            self._outdated = Outdated(manifest, self._calls) if selection else ()
            self._earlier = self._open.enter_context(closing(Results(self.selection, self.results)))
            self.index_calls()
            self._open = self._open.pop_all()

    def log(self, name: str) -> Log:
        if name not in self._logs:
            try:
                opened = Log.for_appending(self.path / name)
            except OSError as error:
                raise cannot_write(self.path / name, error) from error
            self._logs[name] = self._open.enter_context(closing(opened))
        return self._logs[name]

    def index_calls(self) -> None:
        self._earlier_calls = self._open.enter_context(closing(index_calls(self._calls)))

    def earlier_result(self, item: ItemHeader) -> Result | None:
        result = self._earlier.get(item)
        return None if result is None or result in self._outdated else result

    def earlier_call(self, key: str) -> Call | None:
        return self._earlier_calls.get(key)

    def keep_input(self, item: Item[Any], head: ItemHeader, row: Row[Any] | None) -> None:
        if self._keeps_inputs:
            self._inputs.add(item, head, row)
            self._inputs.flush()

    def keep_skipped(self, row: Row[Any], reason: str) -> None:
        if self._keeps_inputs:
            self._inputs.add_skipped(row, reason)
            self._inputs.flush()

    def note_request(self, item: ItemHeader, key: str, model: str, request: ChatRequest) -> None:
        if self._keeps_inputs:
            self._requests.note(item, key, model, request)

    def keep_requests(self, item: Item[Any], head: ItemHeader) -> None:
        if REQUESTS in self._logs:
            self._requests.save_soon(head, unchanged_data(item, head))

    def add_call(self, call: Call) -> None:
        self._calls.append(call)

    def add_reservation(self, line: Reserved) -> None:
        self.log("reservations.jsonl").append(line)

    def add_batch(self, entry: BatchEntry) -> None:
        self.log("batches.jsonl").append(entry)

    def open_batches(self) -> list[BatchEntry]:
        """The batches that were submitted, or may have been, and never collected."""
        batches: dict[str, BatchEntry] = {}
        if self._size("batches.jsonl"):
            for entry in self.log("batches.jsonl").records(BatchEntry):
                earlier = batches.pop(entry.tag, entry)
                if not entry.closed:
                    batches[entry.tag] = replace(entry, keys=earlier.keys, caps=earlier.caps)
        return list(batches.values())

    def add_artefacts(self, artefacts: Artefacts) -> None:
        """Write an item's files. A bad name or content fails it, and a full disk stops the run."""
        try:
            directory = inside(self.path, artefacts.directory)
            if directory.relative_to(self.path.resolve()).parts[0] in _OWN_FILES:
                raise ItemError(f"{artefacts.directory!r} is one of the run's own files")
            targets = {inside(directory, name): file for name, file in artefacts.files.items()}
            shutil.rmtree(directory, ignore_errors=True)
            for target, content in targets.items():
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(content)
        except (OSError, TypeError, ValueError, AttributeError) as error:
            if isinstance(error, OSError) and error.errno not in _BAD_NAME:
                raise cannot_write(error.filename or self.path, error) from error
            raise ItemError(
                encodable(f"an artefact cannot be written: {describe(error)}")
            ) from error

    def note_dropped(self, model: str, parameters: tuple[str, ...]) -> None:
        if not set(parameters).issubset(self.dropped.get(model, ())):
            super().note_dropped(model, parameters)
            self.save_manifest()

    def save_observed(self) -> None:
        self.save_manifest()

    def save_manifest(self) -> None:
        replace_json(self.path / "run.json", self.manifest)

    def reservations(self) -> Iterator[Reserved]:
        if self._size("reservations.jsonl"):
            yield from self.log("reservations.jsonl").records(Reserved)

    def spent(self, cost_of: Callable[[str, Usage], float]) -> float:
        """Dollars that the run has paid so far, or reserved and never accounted for."""
        paid = math.fsum(batch.reserved for batch in self.open_batches())
        for call in self._calls.records(CallCost):
            if call.reply:
                paid += cost_of(call.model, call.reply.usage)
        return paid + self._reserved()

    def sync(self) -> None:
        for log in list(self._logs.values()):
            log.sync()

    def narrow(self, selection: Log) -> None:
        replace_file(self.path / "items.jsonl", selection.blocks())
        self.selection = self._open.enter_context(closing(selection))

    def close(self) -> None:
        self._open.close()

    @cached_property
    def _inputs(self) -> InputWriter:
        return InputWriter(self.log(INPUTS))

    @cached_property
    def _requests(self) -> RequestWriter:
        writer = RequestWriter(self.log(REQUESTS))
        self._open.callback(writer.save_evaluated)
        return writer

    def _lock(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self._open.enter_context((self.path / ".lock").open("ab"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._open.callback(_unlock, lock.fileno(), os.getpid())
        except BlockingIOError:
            raise InputError(f"another run is writing to {self.path}") from None
        except (FileExistsError, NotADirectoryError, PermissionError) as error:
            raise InputError(f"{self.path} cannot be a run's folder: {error.strerror}") from error
        except OSError as error:
            raise cannot_write(self.path, error) from error

    def _begin(self, selection: Log, inputs: Log | None) -> None:
        if not (self.path / "run.json").exists():
            _refuse_other_files(self.path)
        elif earlier := self._resume():
            self._tell_of_other_files(earlier)
            self._warn_of_nameless_models()
        self.save_manifest()
        replace_file(self.path / "items.jsonl", selection.blocks())
        (self.path / "summary.json").unlink(missing_ok=True)
        (self.path / INPUTS).unlink(missing_ok=True)
        if inputs is None:
            (self.path / REQUESTS).unlink(missing_ok=True)
            return
        try:
            replace_file(self.path / INPUTS, inputs.blocks(), sync=False)
        except RunStopped as error:
            warn_not_kept(error)

    def _resume(self) -> Manifest | None:
        """The earlier manifest, checked against this one, or `None` if nothing was done yet."""
        earlier = read_manifest(self.path)
        if not self._has_work():
            return None
        self.manifest.resume_from(earlier, self.path)
        return earlier

    def _tell_of_other_files(self, earlier: Manifest) -> None:
        """Log that an input file differs from last time, as the summary will be replaced."""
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
        return (
            any(map(self._size, _SIGNS_OF_WORK))
            or any(result.status != "error" for result, _, _ in results)
            or self._reserved() > 0
        )

    def _reserved(self) -> float:
        """Dollars that were reserved and never accounted for."""
        return max(0.0, math.fsum(line.dollars for line in self.reservations()))

    def _size(self, name: str) -> int:
        path = self.path / name
        return path.stat().st_size if path.exists() else 0


def check_folder(path: Path, manifest: Manifest, spent_in: Callable[[Folder], float]) -> float:
    """Refuse a folder that could not be opened, and return what it has spent. It is not changed."""
    if not (path / "run.json").exists():
        check_writable(path)
        _refuse_other_files(path)
        return 0.0
    with closing(Folder(path, replace(manifest, endpoints={}), None)) as folder:
        folder._resume()
        return spent_in(folder)


def _unlock(descriptor: int, owner: int) -> None:
    """Closing is not enough while a forked process, such as a data loader's, has the file open."""
    if os.getpid() == owner:
        fcntl.flock(descriptor, fcntl.LOCK_UN)


def _refuse_other_files(path: Path) -> None:
    if any((path / name).exists() and (path / name).stat().st_size for name in _RESULT_FILES):
        raise InputError(f"{path} has files that a run would overwrite; use another --out")


def is_runs_own(path: Path) -> bool:
    file = path.resolve()
    return file.name in _OWN_FILES and file.with_name("run.json").exists()


def inside(root: Path, relative: str) -> Path:
    """A path strictly below `root`, whatever a data set or a container called it."""
    if "\0" not in relative and root.resolve() in (path := (root / relative).resolve()).parents:
        return path
    raise ItemError(f"{relative!r} is not a path inside {root}")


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
    def model(self) -> str:
        """The names of the run's models, or else the folder's name."""
        model = self.manifest.options.get("generate") or self.manifest.options.get("model")
        names = model if isinstance(model, list) else [model] if model else []
        return " + ".join(map(str, names)) or self.path.resolve().name

    @property
    def title(self) -> str:
        folder = self.path.resolve().name
        return folder if folder == self.model else f"{self.model} ({folder})"

    def results(self) -> Results:
        results = Results(self._log("items.jsonl"), self._log("results.jsonl"))
        return self._open.enter_context(closing(results))

    def selection(self) -> Index[ItemHeader]:
        index = Index(self._log("items.jsonl"), ItemHeader, ItemHeader, item_key)
        return self._open.enter_context(closing(index))

    def calls(self) -> Index[Call]:
        return self._open.enter_context(closing(index_calls(self._log("calls.jsonl"))))

    def has_calls(self) -> bool:
        files = (self.path / name for name in ("calls.jsonl", "batches.jsonl"))
        return any(file.exists() and file.stat().st_size for file in files)

    def scan_calls(self) -> Iterator[Call]:
        return self._log("calls.jsonl").records(Call)

    def outdated(self, manifest: Manifest) -> Outdated:
        return Outdated(manifest, self._log("calls.jsonl"))

    def summary(self) -> Summary:
        try:
            return msgspec.json.decode((self.path / "summary.json").read_bytes(), type=Summary)
        except (OSError, msgspec.DecodeError) as error:
            raise InputError(
                f"{self.path} has no summary yet: let its run end, or repeat its command"
            ) from error

    def _log(self, name: str) -> Log:
        return self._open.enter_context(closing(Log.for_reading(self.path / name)))
