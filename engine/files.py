"""The user's small files and folders: templates, lists of ids, configurations, places to write."""

import os
import re
import tomllib
from os import PathLike
from pathlib import Path
from typing import Any

from engine.errors import InputError

BACKSLASH_ADVICE = "in TOML, write a path that has \\ in 'single quotes'"


def not_utf8(origin: object) -> InputError:
    return InputError(f"{origin}: not UTF-8 text; save the file with the encoding UTF-8")


def read_text(path: str | PathLike[str]) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise not_utf8(path) from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        advice = f"; {BACKSLASH_ADVICE}" if re.search("scape|hex", str(error)) else ""
        raise InputError(f"{path}: not valid TOML: {error}{advice}") from None


def check_writable(folder: Path) -> None:
    """Refuse, before anything is spent, a folder that could not be made or filled afterwards."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"{nearest} is not a folder that can be written to")
