"""The patched tree, for a person to read."""

import io
import re
import tarfile
from collections.abc import Iterator
from pathlib import PurePosixPath

from checkers.featurebench.tasks import TESTBED, Task
from checkers.featurebench.testbed import Testbed
from engine.threads import in_thread

_HUNK = re.compile(r"@@ -\d+(?:,(\d+))? \+\d+(?:,(\d+))? @@")
_AGENTS_MARK = "    # <-- added by the agent"


async def review_files(testbed: Testbed, task: Task, patch: bytes) -> dict[str, bytes]:
    """The files that show the patched tree. None of the patch's code is run."""
    await testbed.start("making the tree for review")
    await testbed.prepare(keep_targets=True)
    if task.level == 1:
        patch = marked(patch.decode(errors="surrogateescape")).encode(errors="surrogateescape")
    is_applied = patch.strip() and await testbed.apply(patch) is None
    changed = [TESTBED + path for path in await testbed.changes()] if is_applied else []
    if task.level == 2:
        changed = [f"Every file under {TESTBED} is the agent's."]
    listing = "".join(f"{line}\n" for line in changed).encode(errors="surrogateescape")
    tree = await in_thread(unpack, await testbed.archive())
    files = {f"review/testbed/{name}": content for name, content in tree.items()}
    return {**files, "review/changed_files.txt": listing}


def unpack(archive: bytes) -> dict[str, bytes]:
    """An archive's plain files. Links, devices and paths with `..` are left out."""
    files = {}
    with tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as members:
        for member in members:
            path = PurePosixPath(member.name)
            is_inside = path.parts and not path.is_absolute() and ".." not in path.parts
            if member.isfile() and is_inside and (content := members.extractfile(member)):
                files[str(path)] = content.read()
    return files


def marked(diff: str) -> str:
    """The same diff, with a comment after each line that it adds, blank ones aside."""
    return "\n".join(
        line.rstrip("\r") + _AGENTS_MARK if is_added and line[1:].strip() else line
        for line, is_added in _lines(diff)
    )


def _lines(diff: str) -> Iterator[tuple[str, bool]]:
    """Each line, and whether it is added to a file.

    Hunks are counted through, since inside one `+++ x` is a line of code and not a header.
    """
    old = new = 0
    for line in diff.split("\n"):
        is_in_hunk = old > 0 or new > 0
        yield line, is_in_hunk and line.startswith("+")
        if is_in_hunk:
            old -= not line.startswith(("+", "\\"))
            new -= not line.startswith(("-", "\\"))
        elif hunk := _HUNK.match(line):
            old, new = (int(count or 1) for count in hunk.groups())
