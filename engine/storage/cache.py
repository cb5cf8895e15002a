"""What this machine has worked out, which every run's folder can use."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from engine.errors import EngineError
from engine.storage.log import replace_file

T = TypeVar("T")


class Cache:
    """One folder of small files. Its methods block."""

    def __init__(self, name: str) -> None:
        self._name = name

    def folder(self) -> Path:
        caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        ours = os.environ.get("ENGINE_CACHE") or Path(caches, "async-eval-engine")
        return Path(os.path.expanduser(ours), self._name)  # noqa: PTH111 - it never raises

    def load(self, name: str, kind: type[T]) -> T | None:
        """The saved value, or `None` if it is missing or damaged."""
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode((self.folder() / f"{name}.json").read_bytes(), type=kind)
        return None

    def save(self, name: str, value: object) -> bool:
        """Write the value, and return whether that worked."""
        path = self.folder() / f"{name}.json"
        with suppress(OSError, EngineError):
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, [msgspec.json.encode(value)], sync=False)
            return True
        return False

    def forget(self, name: str) -> None:
        with suppress(OSError):
            (self.folder() / f"{name}.json").unlink()
