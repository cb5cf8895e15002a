"""Keeps a report in step with its runs, through stops, resumes and added runs."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from engine.analysis.names import runs_in
from engine.analysis.report import Report
from engine.storage.kept import INPUTS
from engine.storage.manifest import SUMMARY
from engine.storage.results import ITEMS

_SECONDS_OF_READING = 1.0
_SECONDS_OF_SEARCHING = 0.4
_MOST_LISTED = 200


class Outdated(Exception):
    """The page asks by the places of a report that has since been replaced."""


class Follower:
    """Answers the page's questions. It is for one thread at a time."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self._report: Report | None = None
        self._stamps: object = None
        self._inodes: object = None
        self._edition = 0

    def close(self) -> None:
        if self._report:
            self._report.close()
            self._report = None

    def answer(self, question: str, query: Mapping[str, Sequence[str]]) -> object:
        """Raises `LookupError` or `ValueError` for a request that the page would not make."""
        report = self._current(may_lag=question != "snapshot")
        first = {name: values[0] for name, values in query.items()}
        is_current = int(first.get("edition", self._edition)) == self._edition
        if question == "snapshot":
            progress = report.read(_SECONDS_OF_READING)
            if is_current and first.get("progress") == str(progress):
                return None
            return {"edition": self._edition, "progress": progress, "snapshot": report.snapshot()}
        if not is_current:
            raise Outdated
        match question:
            case "listed":
                return report.listed(list(map(int, query.get("place", ())[:_MOST_LISTED])))
            case "item":
                return report.item(first["name"], first.get("task", ""))
            case "search":
                return report.search(first["text"], _SECONDS_OF_SEARCHING)
        raise LookupError(question)

    def _current(self, *, may_lag: bool) -> Report:
        """The report, which is made again if a run has appeared, started or ended since.

        With `may_lag`, items that were only added do not count, as a scorer adds some all the time.
        """
        runs = runs_in(self._paths)
        stamps = {run: [_stamp(run / name) for name in (ITEMS, INPUTS, SUMMARY)] for run in runs}
        inodes = {run: items and items.inode for run, (items, *_) in stamps.items()}
        holds = inodes == self._inodes if may_lag else stamps == self._stamps
        if self._report is None or not holds:
            self.close()
            self._report, self._stamps, self._inodes = Report(runs), stamps, inodes
            self._edition += 1
        return self._report


class _Stamp(NamedTuple):
    inode: int
    changed_at: int
    size: int


def _stamp(path: Path) -> _Stamp | None:
    with suppress(OSError):
        found = path.stat()
        return _Stamp(found.st_ino, found.st_mtime_ns, found.st_size)
    return None
