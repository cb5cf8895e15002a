"""Tells whether a winner that is a number, and neither answer's, means a tie.

AlpacaFarm has 0 beside answers 1 and 2, and Auto-J has 2 beside 0 and 1. Either could also be a
file that counts from another start, unless it uses all three numbers.
"""

from collections.abc import AsyncIterator
from typing import Any

from checkers.judging.preferences import numbered_winner
from engine.datasets.rows import Data, Row

_MOST_READ_AHEAD = 10_000

Rows = AsyncIterator[Row[dict[str, Any]]]


async def with_ties_named(data: Data, rows: Rows) -> Rows:
    """A row that stays in doubt is passed on as it is, for its reader to refuse."""
    seen: set[str] = set()
    waiting: list[tuple[Row[dict[str, Any]], str | None]] = []
    async for row in rows:
        if "chosen" in row.value and not waiting:
            yield row
            continue
        column, number, is_an_answers = numbered_winner(row.value) or (None, "", True)
        seen.add(number)
        waiting.append((row, None if is_an_answers else column))
        is_settled = seen >= {"0", "1", "2"}
        if is_settled or not waiting[0][1] or len(waiting) > _MOST_READ_AHEAD:
            for data.row, tie in waiting:
                if tie and is_settled:
                    data.row.value = {**data.row.value, tie: "tie"}
                yield data.row
            waiting.clear()
    for data.row, _ in waiting:
        yield data.row
