"""Writing to the terminal, where text from users, models and servers must stay text."""

import re
import sys
from collections.abc import Sequence

import msgspec

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def plain(text: str) -> str:
    """Show control characters instead of obeying them."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def say(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)


def print_json(value: object, indent: int = 2) -> None:
    text = msgspec.json.format(msgspec.json.encode(value, enc_hook=str), indent=indent).decode()
    print(_CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text))


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1) -> None:
    """Columns after the first `left` align right. One with nothing in it is left out."""
    table = [[plain(cell) for cell in row] for row in (header, *rows)]
    used = [column for column in range(len(header)) if any(row[column] for row in table[1:])]
    widths = {column: max(len(row[column]) for row in table) for column in used}
    for row in table:
        cells = (f"{row[c]:{'<' if c < left else '>'}{widths[c]}}" for c in used)
        print("  ".join(cells).rstrip())
