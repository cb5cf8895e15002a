"""The folders that a program can write to, which are in memory."""

import os
from contextlib import suppress
from pathlib import Path

_FOLDERS = ("/tmp", "/dev/shm", "/dev/mqueue")
_MOST_FILES = 10_000


def writable() -> list[str]:
    return [folder for folder in _FOLDERS if os.access(folder, os.W_OK)]


class Scratch:
    def __init__(self, size: int) -> None:
        self._size = size
        self._folders = writable()
        self._clean = self._state()

    def is_full(self) -> bool:
        spaces = [os.statvfs(folder) for folder in self._folders]
        files = sum(space.f_files - space.f_ffree for space in spaces)
        size = sum((space.f_blocks - space.f_bfree) * space.f_frsize for space in spaces)
        return size >= self._size or files > _MOST_FILES

    def is_clean(self) -> bool:
        try:
            for folder in self._folders:
                os.utime(folder)  # or a program could leave a number there
            return self._state() == self._clean
        except OSError:
            return False

    def empty(self) -> None:
        """A child does it, so that no name of a file stays in memory that programs inherit."""
        if child := os.fork():
            os.waitpid(child, 0)
            return
        with suppress(OSError, RecursionError):  # the sandbox is then replaced
            for folder in self._folders:
                _empty(Path(folder))
        os._exit(0)

    def _state(self) -> list[object]:
        """A folder in memory has a size that counts its entries."""
        found = [(folder, os.lstat(folder)) for folder in self._folders]
        return [(each.st_mode, each.st_size, os.listxattr(folder)) for folder, each in found]


def _empty(folder: Path) -> None:
    for path in folder.iterdir():
        if path.is_symlink() or not path.is_dir():
            path.unlink()
        else:
            path.chmod(0o700)
            _empty(path)
            path.rmdir()
