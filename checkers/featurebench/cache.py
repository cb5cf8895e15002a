"""What this machine knows of tasks, which every run's folder can use."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from engine.errors import EngineError
from engine.storage.log import replace_file

T = TypeVar("T")


def folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    ours = os.environ.get("ENGINE_CACHE") or Path(caches, "async-eval-engine")
    return Path(os.path.expanduser(ours), "featurebench")  # noqa: PTH111 - it never raises


def load(name: str, kind: type[T]) -> T | None:
    """The saved value, or `None` if it is missing or damaged. This blocks."""
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((folder() / f"{name}.json").read_bytes(), type=kind)
    return None


def save(name: str, value: object) -> bool:
    """Write the value, and return whether that worked. This blocks."""
    path = folder() / f"{name}.json"
    with suppress(OSError, EngineError):
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, [msgspec.json.encode(value)], sync=False)
        return True
    return False


def forget(name: str) -> None:
    with suppress(OSError):
        (folder() / f"{name}.json").unlink()
