"""What a program's processes use together. The kernel's own limits apply only to each."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_TICKS, _PAGE = os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")
# Places in /proc/PID/stat, counted from after the name.
_STATE, _TIMES, _RESIDENT = 0, slice(11, 15), 21


class Usage(NamedTuple):
    cpu_seconds: float
    """It includes the children that they have waited for."""
    memory: int


def processes(but: int) -> list[int]:
    """All of the sandbox's, other than the supervisor and `but`."""
    found = (int(path.name) for path in Path("/proc").iterdir() if path.name.isdigit())
    return [process for process in found if process not in (1, but)]


def usage(but: int) -> Usage:
    ticks = pages = 0
    for process in processes(but):
        with suppress(OSError):  # it has just ended
            ticks += sum(map(int, _fields(Path(f"/proc/{process}"))[_TIMES]))
            # A process whose first thread has ended shows its memory only in the others.
            pages += max((int(thread[_RESIDENT]) for thread in _threads(process)), default=0)
    return Usage(ticks / _TICKS, pages * _PAGE)


def is_idle() -> bool:
    """Whether nothing is running, or waiting for a core or a disk."""
    threads = (thread for process in processes(1) for thread in _threads(process))
    return not any(thread[_STATE] in b"RD" for thread in threads)


def _threads(process: int) -> Iterator[list[bytes]]:
    with suppress(OSError):
        for thread in Path(f"/proc/{process}/task").iterdir():
            with suppress(OSError):
                yield _fields(thread)


def _fields(folder: Path) -> list[bytes]:
    if not (fields := (folder / "stat").read_bytes().rpartition(b")")[2].split()):
        raise ProcessLookupError
    return fields
