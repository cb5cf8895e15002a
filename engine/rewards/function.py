"""Any reward, or a mix of them, as the function that a trainer calls."""

import asyncio
import logging
import math
import threading
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from os import PathLike
from pathlib import Path
from typing import Any

from engine.api.records import Result
from engine.errors import InputError
from engine.rewards.job import NOT_FOR_THE_ROW, Rewarded, reason_of
from engine.rewards.mix import PARTS
from engine.rewards.prefill import Prefill
from engine.rewards.recipe import Part, Recipe
from engine.rewards.thread import RewardThread

log = logging.getLogger("engine")

_NOT_COLUMNS = ("completion_ids", "trainer_state", "log_extra", "log_metric", "environments")
_REASONS_SHOWN = 3


class RewardFunction:
    """Gives each completion a number, or `None` if it could not be scored.

    `source` is a function, a benchmark with no `dataset`, or the address of a reward that
    `engine serve` offers. A mapping of those is a mix: the sum of the parts that apply to a row,
    each times its number in `weights`, or 1.

    Rows that are not done `deadline` seconds into a call get `None`. With `out`, calls and results
    are kept in that run's folder, or a mix's in `out/PART`. Other keywords, such as `n_concurrent`
    and `providers`, are those of `Engine`.

    It can be pickled, and called from any thread or event loop. Nothing is opened before the first
    call, and what is opened stays so until `close` or the end of the program.
    """

    def __init__(
        self,
        source: Part | Mapping[str, Part],
        *,
        weights: Mapping[str, float] | None = None,
        name: str | None = None,
        deadline: float | None = 600.0,
        out: str | PathLike[str] | None = None,
        **engine: Any,
    ) -> None:
        if deadline is not None and not (isinstance(deadline, int | float) and deadline > 0):
            raise InputError(f"`deadline` is a positive number of seconds, not {deadline!r}")
        folder = None if out is None else Path(out).expanduser().absolute()
        self._recipe = Recipe(source, weights, folder, engine)
        self.__name__ = name or self._recipe.name
        self._deadline = None if deadline == math.inf else deadline
        self._prefill = Prefill()
        self._parts: dict[str, None] = {}
        self._lock = threading.Lock()
        self._thread: RewardThread | None = None

    def __call__(
        self, /, prompts: Sequence[Any], completions: Sequence[Any], **columns: Any
    ) -> list[float | None]:
        """One reward for each completion, in order. Each other list is a column of the rows.

        Raises `InputError` for a bad row or option, and `RunStopped` if a key, quota or budget
        gives out.
        """
        future = self._submit(prompts, completions, columns)
        try:
            return self._reported(future.result(), columns)
        finally:
            future.cancel()  # after Ctrl-C, say

    async def acall(
        self, /, prompts: Sequence[Any], completions: Sequence[Any], **columns: Any
    ) -> list[float | None]:
        """As calling the function, without blocking the event loop. Cancelling it ends the work."""
        rewarded = await asyncio.wrap_future(self._submit(prompts, completions, columns))
        return self._reported(rewarded, columns)

    def close(self) -> None:
        """Write the folder's summary, and free models and connections. A later call reopens.

        What was spent still counts against the budget.
        """
        with self._lock:
            if self._thread:
                self._thread.close()
            self._thread = None

    def __enter__(self) -> "RewardFunction":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock": None, "_thread": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def __repr__(self) -> str:
        return f"<RewardFunction {self.__name__}>"

    def _submit(
        self, prompts: Sequence[Any], completions: Sequence[Any], columns: Mapping[str, Any]
    ) -> Future[Rewarded]:
        rows = _rows(prompts, completions, columns)
        restored = self._prefill.restored(prompts, completions, columns.get("completion_ids"))
        for row, response in zip(rows, restored, strict=True):
            row["response"] = response
        with self._lock:
            if not (self._thread and self._thread.is_usable):
                self._thread = RewardThread(self, self._recipe)
            return self._thread.submit(rows, self._deadline)

    def _reported(self, rewarded: Rewarded, columns: Mapping[str, Any]) -> list[float | None]:
        rewards, results = rewarded
        reasons = Counter(
            reason_of(result)
            for reward, result in zip(rewards, results, strict=True)
            if reward is None
        )
        if reasons.keys() - {NOT_FOR_THE_ROW}:
            commonest = "; ".join(f"{n} × {why}" for why, n in reasons.most_common(_REASONS_SHOWN))
            counts = (reasons.total(), len(rewards))
            log.warning("%s: no reward for %d of %d rows: %s", self.__name__, *counts, commonest)
        means = self._means_of_parts(results)
        if means:
            log.info("%s: %s", self.__name__, ", ".join(f"{k} {v:.4g}" for k, v in means.items()))
        if rewards and callable(log_metric := columns.get("log_metric")):
            log_metric(f"rewards/{self.__name__}/unscored", reasons.total() / len(rewards))
            for name, mean in means.items():
                log_metric(f"rewards/{self.__name__}/{name}/mean", mean)
        return rewards

    def _means_of_parts(self, results: Sequence[Result]) -> dict[str, float]:
        """Every step names every part, as a trainer's ranks must all log the same names."""
        rows = [result.detail.get(PARTS, {}) for result in results]
        self._parts |= dict.fromkeys(name for row in rows for name in row)
        given = {n: [row[n] for row in rows if row.get(n) is not None] for n in self._parts}
        return {name: sum(each) / len(each) if each else math.nan for name, each in given.items()}


def _rows(prompts: Any, completions: Any, keywords: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A keyword that is not a list is one of the trainer's own objects, and no column."""
    if not (_is_column(prompts) and _is_column(completions)):
        raise InputError("`prompts` and `completions` are lists, with one entry for each row")
    columns = {
        name: values
        for name, values in keywords.items()
        if name not in _NOT_COLUMNS and _is_column(values)
    }
    for name, values in {"prompts": prompts, **columns}.items():
        if len(values) != len(completions):
            raise InputError(
                f"`{name}` has {len(values)} value(s), and there are {len(completions)} completions"
            )
    for name, values in (("prompt", prompts), ("response", completions)):
        if name in columns:
            columns[f"dataset_{name}"] = columns[name]
        columns[name] = values
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _is_column(values: object) -> bool:
    return isinstance(values, Collection) and not isinstance(values, str | bytes | Mapping)
