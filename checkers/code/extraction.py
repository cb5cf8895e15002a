"""Finds the program in a response, which is a chat reply or continues the prompt."""

import re
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from checkers.code.layouts import defines
from checkers.code.tasks import Asserts, Task

_FENCE = re.compile(
    r"^[ \t]*(`{3,})[ \t]*([\w+#-]*)[^`\n]*$|(?<=\S)[ \t]*(```)(python3?)[ \t]*$", re.M
)
_PYTHON = ("python", "python3", "py", "py3")
_A_STATEMENT = re.compile(
    r"^\s*(?:(?:def|class|import|return) |from \S+ import|[\w.]+ ?[(=]|(?:for|if|while) .*:)", re.M
)


class Source(NamedTuple):
    code: str
    start: str = ""
    """The prompt's imports and helpers, to be run before code that does not continue it."""


def code_in(answer: str, task: Task) -> str:
    """Of several blocks, the last that defines what is tested. Examples of use often follow."""
    answer = answer.replace("\r\n", "\n")
    if not (blocks := list(_blocks(answer))):
        return answer
    usable = [code for tag, code in blocks if tag in _PYTHON] or [c for t, c in blocks if not t]
    defining = [code for code in usable if _defines_tested(code, task)]
    return (defining or usable or [""])[-1]


def source_of(code: str, task: Task) -> Source:
    whole = textwrap.dedent(code) if _is_indented(code) else code
    if not task.start or (defines(whole, task.function) and not _is_indented(whole)):
        return Source(whole, task.start)
    if not task.start.endswith("\n"):
        return Source(task.start + ("\n" if _is_indented(code) else "") + code)
    if not _is_indented(code):  # chat models leave the indentation out
        code = textwrap.indent(code, "    ")
    return Source(task.start + code)


def looks_like_code(text: str) -> bool:
    return bool(_A_STATEMENT.search(text))


def _is_indented(code: str) -> bool:
    return bool(re.match(r"(?:[ \t]*\n)*[ \t]+\S", code))


def _blocks(text: str) -> Iterator[tuple[str, str]]:
    """Each fenced block's language and content."""
    opening = None
    fences = list(_FENCE.finditer(text))
    is_odd_one_out = len(fences) % 2 and not (fences[0][2] or fences[0][4])
    if is_odd_one_out and looks_like_code(before := text[: fences[0].start()]):
        yield "python", before  # the prompt has opened its block
        del fences[0]
    for fence in fences:
        if opening is None:
            opening = fence
        elif fence[1] and not fence[2] and len(fence[1]) >= len(opening[1] or "```"):
            yield _block(opening, text[opening.end() + 1 : fence.start()])
            opening = None
    # The last fence may be missing, or stand on a line with code or words.
    if opening and (rest := text[opening.end() + 1 :].rsplit("```", 1)[0].rstrip()):
        yield _block(opening, rest)


def _block(opening: re.Match[str], content: str) -> tuple[str, str]:
    return (opening[2] or opening[4] or "").lower(), content


def _defines_tested(code: str, task: Task) -> bool:
    if task.function:
        return defines(code, task.function, r"[ \t]*")
    if isinstance(task, Asserts):
        names = re.findall(r"^[ \t]*(?:def|class) +(\w+)", code, re.MULTILINE)
        return any(f"{name}(" in task.tests for name in names)
    return "input" in code or "stdin" in code or "open(0" in code
