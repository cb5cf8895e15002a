"""What a `RewardFunction` was asked for, checked at once and opened at its first call."""

import re
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, TypeAlias

from engine import plugins
from engine.api.benchmark import Benchmark
from engine.calls.billing import Budget
from engine.core import Engine, resources_of
from engine.errors import InputError
from engine.rewards.job import Reward, Source
from engine.rewards.mix import Mix, checked_weights
from engine.running.plan import chat_options
from engine.running.resources import Resources

Part: TypeAlias = Benchmark | Callable[..., Any] | str

NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
_ADDRESS = re.compile(r"https?://[^/\s]+(?:/\S*)?/rewards/([^/\s?#]+)/?")
_ONLY_PART = ""


class Recipe:
    """It can be pickled, and it remembers what was spent while it was open before."""

    def __init__(
        self,
        source: Part | Mapping[str, Part],
        weights: Mapping[str, float] | None,
        out: Path | None,
        engine: Mapping[str, Any],
    ) -> None:
        parts = dict(source) if isinstance(source, Mapping) else {_ONLY_PART: source}
        names = list(map(_name_of, parts.values()))
        if all(isinstance(each, str) for each in parts.values()) and parts and (out or engine):
            raise InputError("a served reward has its folder and limits in the server's file")
        if not isinstance(source, Mapping):
            if weights is not None:
                raise InputError("`weights` is for a mix, such as {'right': Math(), 'short': f}")
        elif not (parts and all(isinstance(n, str) and NAME.fullmatch(n) for n in parts)):
            raise InputError("a mix has parts, named with letters, digits, `_`, `-` and `.`")
        Engine(**engine)  # only to refuse a bad option now, and not in the first training step
        self.name = "mix" if isinstance(source, Mapping) else names[0]
        self._parts = {name: _as_benchmark(part) for name, part in parts.items()}
        self._weights = checked_weights({} if weights is None else weights, parts)
        self._out, self._engine = out, engine
        self._budgets: dict[str, Budget] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_budgets": {}}

    async def open(self, stack: AsyncExitStack) -> Source:
        resources = resources_of(await stack.enter_async_context(Engine(**self._engine)))
        parts = {name: await self._open_part(name, resources, stack) for name in self._parts}
        return parts.get(_ONLY_PART) or Mix(parts, self._weights)

    async def _open_part(self, name: str, resources: Resources, stack: AsyncExitStack) -> Source:
        from engine.rewards.client import open_client

        if isinstance(part := self._parts[name], str):
            return await stack.enter_async_context(open_client(part))
        out = self._out / name if self._out else None
        reward = Reward(part, resources, out, own_budget=None if out else self._budget(name, part))
        await reward.job.start()  # the engine ends it, and lets its calls in flight come back
        return reward

    def _budget(self, name: str, part: Benchmark) -> Budget | None:
        """For a part with no folder to record its spending. A budget serves one event loop."""
        if not (isinstance(cap := chat_options(part).max_cost, int | float) and cap > 0):
            return None
        budget = Budget(cap)
        if earlier := self._budgets.get(name):
            budget.spent, budget.unconfirmed = earlier.spent, earlier.unconfirmed
        self._budgets[name] = budget
        return budget


def _as_benchmark(part: Part) -> Benchmark | str:
    if isinstance(part, Benchmark | str):
        return part
    benchmark: Benchmark = plugins.load("benchmarks", "check")(function=part)
    return benchmark


def _name_of(part: object) -> str:
    if isinstance(part, Benchmark):
        return plugins.name_of("benchmarks", type(part))
    if isinstance(part, str) and (found := _ADDRESS.fullmatch(part)):
        return found[1]
    if callable(part) and not isinstance(part, type):
        return plugins.function_name(part)
    raise InputError(
        "a reward is a function, a benchmark with its options, such as Math(), Judge(…) or "
        "RewardBench(model=…), or an address such as http://127.0.0.1:8700/rewards/NAME"
    )
