"""A weighted sum of rewards, each of which may apply to only some rows."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from engine.api.records import FREE, Result
from engine.errors import InputError, unknown
from engine.rewards.job import NOT_FOR_THE_ROW, Rewarded, Source, reason_of
from engine.running.scorer import Fields, unscored
from engine.tasks import gather

PARTS = "parts"
"""The key in a result's `detail` for what each part gave, before its weight."""


class Mix:
    def __init__(self, parts: Mapping[str, Source], weights: Mapping[str, float]) -> None:
        self._parts, self._weights = parts, weights

    async def read(self, rows: Sequence[Fields]) -> Sequence[Any]:
        """Every part checks the rows before any spends. A column that only others have is null."""
        nulls = dict.fromkeys(name for row in rows for name in row)
        rows = [row if len(row) == len(nulls) else {**nulls, **row} for row in rows]
        read = []
        for name, part in self._parts.items():
            try:
                read.append(await part.read(rows))
            except InputError as error:
                raise InputError(f"{error} (in the part `{name}`)") from None
        return read

    async def rewards_of(self, read: Sequence[Any], deadline: float | None) -> Rewarded:
        parts = zip(self._parts.values(), read, strict=True)
        found = await gather(part.rewards_of(own, deadline) for part, own in parts)
        by_row = zip(*(zip(*each, strict=True) for each in found), strict=True)
        sums = [
            self._summed(n, dict(zip(self._parts, row, strict=True)))
            for n, row in enumerate(by_row, 1)
        ]
        return Rewarded([reward for reward, _ in sums], [result for _, result in sums])

    def _summed(
        self, number: int, parts: Mapping[str, tuple[float | None, Result]]
    ) -> tuple[float | None, Result]:
        given = {name: reward for name, (reward, _) in parts.items() if reward is not None}
        failures = [
            f"{name}: {reason}"
            for name, (reward, result) in parts.items()
            if reward is None and (reason := reason_of(result)) != NOT_FOR_THE_ROW
        ]
        result = replace(
            unscored(number, "; ".join(failures) or NOT_FOR_THE_ROW),
            usage=sum((result.usage for _, result in parts.values()), FREE),
            detail={PARTS: {name: given.get(name) for name in parts}},
        )
        if failures or not given:
            return None, result
        is_repeat = all(parts[name][1].resumed for name in given)
        total = math.fsum(self._weights.get(name, 1.0) * reward for name, reward in given.items())
        return total, replace(result, status="scored", error=None, resumed=is_repeat)


def checked_weights(weights: object, parts: Collection[str]) -> dict[str, float]:
    if not isinstance(weights, Mapping):
        raise InputError("`weights` gives a number for each part's name")
    for name, weight in weights.items():
        if name not in parts:
            raise InputError(f"`weights`: {unknown('reward', str(name), parts)}")
        if not (isinstance(weight, int | float) and math.isfinite(weight)):
            raise InputError(f"the weight of `{name}` must be a finite number, not {weight!r}")
    return dict(weights)
