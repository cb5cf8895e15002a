"""The lines that a unified diff adds. Applying and reversing one is left to git."""

import re
from collections import defaultdict
from collections.abc import Iterator

_HUNK = re.compile(r"@@ -\d+(?:,(\d+))? \+\d+(?:,(\d+))? @@")
_AGENTS_MARK = "    # <-- added by the agent"


def added_text(diff: str) -> dict[str, str]:
    """What is added to each file."""
    added = defaultdict(list)
    for line, path in _lines(diff):
        if path is not None:
            added[path].append(line[1:])
    return {path: "\n".join(lines) for path, lines in added.items()}


def marked(diff: str) -> str:
    """The same diff, with a comment after each line that it adds, blank ones aside."""
    return "\n".join(
        line.rstrip("\r") + _AGENTS_MARK if path is not None and line[1:].strip() else line
        for line, path in _lines(diff)
    )


def _lines(diff: str) -> Iterator[tuple[str, str | None]]:
    """Each line, with the file that it is added to, if it is.

    Hunks are counted through, since inside one `+++ x` is a line of code and not a header.
    """
    path, old, new = "", 0, 0
    for line in diff.split("\n"):
        is_in_hunk = old > 0 or new > 0
        yield line, path if is_in_hunk and line.startswith("+") else None
        if is_in_hunk:
            old -= not line.startswith(("+", "\\"))
            new -= not line.startswith(("-", "\\"))
        elif line.startswith("+++ "):
            path = line[4:].partition("\t")[0].strip('"\r').partition("/")[2]
        elif hunk := _HUNK.match(line):
            old, new = (int(count or 1) for count in hunk.groups())
