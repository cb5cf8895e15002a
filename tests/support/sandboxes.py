"""The two kinds of warm sandbox, as options."""

import shutil
from contextlib import suppress
from pathlib import Path

from tests.support import need
from tests.support.docker import image

KINDS = ["bubblewrap", "docker"]


def sandbox(kind="bubblewrap"):
    if kind == "docker":
        return {"sandbox": kind, "image": image("BASE")}
    need(shutil.which("bwrap"), "install bubblewrap")
    return {"sandbox": kind}


def named(name):
    """The living processes that have given themselves this name."""
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if f"({name}) " in (text := stat.read_text()) and f"({name}) Z" not in text:
                found.append(int(stat.parent.name))
    return found
