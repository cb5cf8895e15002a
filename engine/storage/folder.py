"""Where a run's files are: in its folder, open for reading or writing, or in no folder at all."""

import errno
import fcntl
import logging
import os
import shutil
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from pathlib import Path
from typing import Self

import msgspec

from engine.api.records import Artefacts, Result, Summary
from engine.digests import digest
from engine.errors import InputError, ItemError, RunStopped, describe
from engine.files import check_writable
from engine.storage import upgrade
from engine.storage.calls import BATCHES, CALLS, MOVES, RESERVATIONS, Calls
from engine.storage.kept import INPUTS, REQUESTS, KeptWriter, warn_not_kept
from engine.storage.log import Log, cannot_write, replace_file, replace_json
from engine.storage.manifest import FORMAT, MANIFEST, SUMMARY, Manifest
from engine.storage.results import ITEMS, RESULTS, Results
from engine.storage.suite import SUITE
from engine.text import encodable

log = logging.getLogger("engine")

_OUTDATED = "outdated"
_ALWAYS_THERE = (ITEMS, RESULTS, CALLS)
_RESULT_FILES = (RESULTS, ITEMS, SUMMARY, INPUTS, REQUESTS)
_OWN_FILES = (
    *_RESULT_FILES,
    CALLS,
    MOVES,
    BATCHES,
    RESERVATIONS,
    MANIFEST,
    SUITE,
    _OUTDATED,
    ".lock",
)
_BAD_NAME = (
    errno.ENAMETOOLONG,
    errno.EEXIST,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.EINVAL,
    errno.ELOOP,
)


class Store:
    """A run's calls, results and kept inputs. This one has no folder, and keeps only `logs`."""

    path: Path | None = None

    def __init__(self, manifest: Manifest, logs: dict[str, Log] | None = None) -> None:
        self.manifest = manifest
        self._logs = logs or {}
        self._open = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def log(self, name: str) -> Log:
        if name not in self._logs:
            self._logs[name] = self._open.enter_context(closing(self.open_log(name)))
        return self._logs[name]

    @cached_property
    def calls(self) -> Calls:
        return self._open.enter_context(closing(Calls(self.log, upgrade.renamed(self.manifest))))

    @cached_property
    def results(self) -> Results:
        return self._open.enter_context(closing(Results(self.log(ITEMS), self.log(RESULTS))))

    @cached_property
    def inputs(self) -> KeptWriter | None:
        return self._writer(INPUTS)

    @cached_property
    def requests(self) -> KeptWriter | None:
        return self._writer(REQUESTS)

    def flush(self) -> None:
        for writer in filter(None, (self.inputs, self.requests)):
            writer.flush()

    def sync(self) -> None:
        """Wait for the disk."""

    def save_manifest(self) -> None:
        pass

    def save_summary(self, summary: Summary) -> None:
        pass

    def add_artefacts(self, artefacts: Artefacts) -> None:
        """Save an item's files. This blocks."""

    def narrow(self, selection: Log) -> None:
        """Take a part of the selection in its place, and close that with the rest."""
        self.results.selection = self._open.enter_context(closing(selection))

    def close(self) -> None:
        self._open.close()

    def open_log(self, name: str) -> Log:
        """As `log`, for a caller that will close it."""
        return Log()

    def _writer(self, name: str) -> KeptWriter | None:
        if not self.log(name).is_kept:
            return None
        self._open.callback((writer := KeptWriter(self.log(name))).flush)
        return writer


class SavedRun(Store):
    """A folder as it is now. Nothing in it is changed, and `logs` stand in for some of its own."""

    path: Path

    def __init__(self, path: Path, logs: dict[str, Log] | None = None) -> None:
        super().__init__(read_manifest(path), logs)
        self.path = path

    @property
    def model(self) -> str:
        """The names of the models under test, or else the folder's name."""
        return " + ".join(self.manifest.subjects) or self.path.resolve().name

    @property
    def title(self) -> str:
        folder = self.path.resolve().name
        return folder if folder == self.model else f"{self.model} ({folder})"

    @property
    def has_work(self) -> bool:
        """Whether anything was paid for or found out, which binds the folder to its run."""
        results = self.log(RESULTS).records(Result)
        is_paid = not self.calls.is_empty or self.calls.reserved() > 0
        return is_paid or any(result.status != "error" for result in results)

    def summary(self) -> Summary:
        try:
            return msgspec.json.decode((self.path / SUMMARY).read_bytes(), type=Summary)
        except (OSError, msgspec.DecodeError) as error:
            raise InputError(
                f"{self.path} has no summary yet: let its run end, or repeat its command"
            ) from error

    def digest_of_figures(self) -> str | None:
        """`None` while the run has no summary."""
        with suppress(InputError):
            return digest(self.summary().metrics)[:16]
        return None

    def open_log(self, name: str) -> Log:
        return upgrade.converted(self.path, name) or Log.for_reading(self.path / name)


class Folder(Store):
    """A folder that this process alone writes to. Opening it takes the lock, and blocks."""

    path: Path

    def __init__(self, path: Path, manifest: Manifest, *, keeps_inputs: bool = True) -> None:
        super().__init__(manifest, None if keeps_inputs else {INPUTS: Log(), REQUESTS: Log()})
        self.path = path
        self._keeps_inputs = keeps_inputs
        with self._open:
            self._lock()
            if not is_run(path):
                _refuse_other_files(path)
            self._open = self._open.pop_all()

    def begin(self, selection: Log | None, inputs: Log | None = None) -> None:
        """Start or resume the run. Without a `selection`, its items are added to the folder's."""
        try:
            if is_run(self.path):
                self._resume(is_open_ended=selection is None)
            self.save_manifest()
            (self.path / SUMMARY).unlink(missing_ok=True)
            self._bring_results_back()
            for name in () if self._keeps_inputs else (INPUTS, REQUESTS):
                for copy in (self.path / name, *self.path.glob(f"{_OUTDATED}/*/{name}")):
                    copy.unlink(missing_ok=True)
            if selection:
                replace_file(self.path / ITEMS, selection.blocks())
                self._replace_inputs(inputs)
        except OSError as error:
            raise cannot_write(self.path, error) from error

    def _set_results_aside(self, made_by: str, *others: str) -> None:
        """Results count only for what made them. They are moved, as some took hours to make."""
        for path in filter(_has_content, (self.path / name for name in (RESULTS, *others))):
            self._aside(made_by).mkdir(parents=True, exist_ok=True)
            path.replace(self._aside(made_by) / path.name)

    def _bring_results_back(self) -> None:
        """Those that this very code made, before other code took its place for a while."""
        for path in (self._aside(self.manifest.made_by) / n for n in (INPUTS, ITEMS, RESULTS)):
            if _has_content(path) and not _has_content(self.path / path.name):
                path.replace(self.path / path.name)

    def _aside(self, made_by: str) -> Path:
        return self.path / _OUTDATED / (made_by if made_by.isalnum() else "unknown")

    def sync(self) -> None:
        for each in list(self._logs.values()):
            each.sync()

    def save_manifest(self) -> None:
        replace_json(self.path / MANIFEST, self.manifest)

    def save_summary(self, summary: Summary) -> None:
        replace_json(self.path / SUMMARY, summary)

    def add_artefacts(self, artefacts: Artefacts) -> None:
        """A bad name or content fails the item, and a full disk stops the run."""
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

    def narrow(self, selection: Log) -> None:
        replace_file(self.path / ITEMS, selection.blocks())
        super().narrow(selection)

    def open_log(self, name: str) -> Log:
        try:
            return Log.for_appending(self.path / name, create=name in _ALWAYS_THERE)
        except OSError as error:
            raise cannot_write(self.path / name, error) from error

    def _resume(self, *, is_open_ended: bool) -> None:
        earlier = take_over(self.path, self.manifest)
        upgrade.in_place(self.path)
        if earlier.made_by != self.manifest.made_by:
            self._set_results_aside(earlier.made_by, *((ITEMS, INPUTS) if is_open_ended else ()))
        for name in earlier.subjects:
            if name.startswith("<"):
                log.warning(
                    "%s keeps the results of an earlier %s. If this is another of that class, "
                    "give each a `name` and use another folder.",
                    self.path,
                    name,
                )
        for name, now in self.manifest.options.items():  # as the summary will be replaced
            before = earlier.options.get(name)
            if before != now and os.path.isfile(str(before)):
                log.info("%s was last run with `%s` %s.", self.path, name, before)

    def _replace_inputs(self, inputs: Log | None) -> None:
        (self.path / INPUTS).unlink(missing_ok=True)
        try:
            if inputs and inputs.size:
                replace_file(self.path / INPUTS, inputs.blocks(), sync=False)
        except RunStopped as error:
            warn_not_kept(error)

    def _lock(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = self._open.enter_context((self.path / ".lock").open("ab"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._open.callback(_unlock, lock.fileno(), os.getpid())
            _locks.add(lock.fileno())
        except BlockingIOError:
            raise InputError(f"another run is writing to {self.path}") from None
        except (FileExistsError, NotADirectoryError, PermissionError) as error:
            raise InputError(f"{self.path} cannot be a run's folder: {error.strerror}") from error
        except OSError as error:
            raise cannot_write(self.path, error) from error


def is_run(path: Path) -> bool:
    return (path / MANIFEST).exists()


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        fields = msgspec.json.decode(path.read_bytes(), type=dict)
        if (found := msgspec.convert(fields.get("format"), int)) > FORMAT:
            raise InputError(f"{folder} has format {found}; upgrade the engine to open it")
        return msgspec.convert(upgrade.manifest(fields, folder), Manifest)
    except OSError as error:
        if any(folder.glob(f"*/{MANIFEST}")):
            raise InputError(f"{folder} holds several runs: name one, or {folder}/*") from error
        raise InputError(f"{folder} is not a run's folder: run.json: {error.strerror}") from error
    except msgspec.DecodeError as error:
        raise InputError(f"{path} was not written by the engine: {error}") from error


def take_over(path: Path, manifest: Manifest) -> Manifest:
    """Give `manifest` what the folder's own has learnt, and return that one.

    Raises `InputError` if the folder holds the work of a different run.
    """
    with SavedRun(path) as saved:
        if saved.has_work:
            manifest.resume_from(saved.manifest, path)
        return saved.manifest


def check_folder(path: Path, manifest: Manifest) -> None:
    """Refuse a folder that a run could not open. Nothing is made or changed."""
    if is_run(path):
        Folder(path, manifest).close()
    else:
        check_writable(path)
        _refuse_other_files(path)


def is_runs_own(path: Path) -> bool:
    file = path.resolve()
    return file.name in _OWN_FILES and is_run(file.parent)


def inside(root: Path, relative: str) -> Path:
    """A path strictly below `root`, whatever a data set or a container called it."""
    if "\0" not in relative and root.resolve() in (path := (root / relative).resolve()).parents:
        return path
    raise ItemError(f"{relative!r} is not a path inside {root}")


def _unlock(descriptor: int, owner: int) -> None:
    """Closing is not enough while a process that has just been forked has the file open."""
    if os.getpid() == owner:
        _locks.discard(descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_UN)


def _let_go_of_locks() -> None:
    """A forked process, such as a data loader's, would hold them after its parent was killed."""
    while _locks:
        os.dup2(nothing := os.open(os.devnull, os.O_WRONLY), _locks.pop(), inheritable=False)
        os.close(nothing)


_locks: set[int] = set()
os.register_at_fork(after_in_child=_let_go_of_locks)


def _has_content(file: Path) -> bool:
    return file.exists() and file.stat().st_size > 0


def _refuse_other_files(path: Path) -> None:
    if any(_has_content(path / name) for name in _RESULT_FILES):
        raise InputError(f"{path} has files that a run would overwrite; use another --out")
