"""Reads the list in a table's cell, where pandas writes Python's form of it and others JSON."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

_STRING_OR_END = re.compile(r"""("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|\})(\s+(?=["'{]))?""")


def list_in(text: str) -> list[Any] | None:
    text = text.strip()
    if not (text.startswith("[") and text.endswith("]")):
        return None
    with suppress(ValueError, RecursionError):
        return list(json.loads(text))
    # numpy leaves out the commas, and Python would then join the texts into one.
    with_commas = _STRING_OR_END.sub(lambda found: found[1] + (", " if found[2] else ""), text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return list(ast.literal_eval(with_commas))
    return None
