"""Offer each [rewards.NAME] table of engine.toml to trainers, at POST /rewards/NAME.

All callers share one set of limits, one budget, one folder for each reward and one copy of each
model. A table with only `weights` is a mix of the rewards that it names. Any address but loopback
needs a secret in ENGINE_SERVE_TOKEN. SIGTERM or Ctrl-C lets the requests in hand finish.

Example: engine serve --port 8700
"""

import argparse
import os
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import anyio
import msgspec
from msgspec import Struct

from engine import plugins
from engine.api import options
from engine.api.options import Count, Natural, Option
from engine.calls.billing import Budget
from engine.cli import flags
from engine.cli.display import show_notices
from engine.cli.planned import Planned, plan_run
from engine.cli.session import allow_many_sockets, collect_garbage_rarely
from engine.cli.sweep import (
    Settings,
    SweepSettings,
    read_config,
    read_providers,
    read_settings,
)
from engine.cli.terminal import say
from engine.core import resources_of
from engine.errors import InputError
from engine.rewards.job import Reward
from engine.rewards.mix import Mix, checked_weights
from engine.rewards.protocol import TOKEN_VARIABLE
from engine.rewards.recipe import NAME

_OF_A_REWARD = ("benchmark", "out")
_LIMITS_WITH_A_FLAG = ("n_concurrent", "gpu_ids", "max_cost")

Port = Annotated[int, msgspec.Meta(ge=0, le=65535)]


class Listening(Struct, kw_only=True, frozen=True):
    host: Annotated[str, Option("The address to listen on.")] = "127.0.0.1"
    port: Annotated[Port, Option("The port; 0 takes any that is free.")] = 8700
    max_body: Annotated[Count, Option("The bytes that a request may have.")] = 16 * 2**20
    max_queue: Annotated[Count, Option("The rows that may be unanswered at once.")] = 16384
    drain: Annotated[Natural, Option("Seconds for requests to finish after SIGTERM.")] = 60


def configure(parser: argparse.ArgumentParser, words: list[str]) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="Instead of ./engine.toml.")
    flags.add_flags(parser, options.fields(Listening).values())
    limits = [options.fields(SweepSettings)[name] for name in _LIMITS_WITH_A_FLAG]
    flags.add_flags(parser.add_argument_group("limits"), limits)


def main(arguments: argparse.Namespace) -> int:
    plugins.require_extra("serve", "starlette", "uvicorn", "prometheus_client")
    from engine.rewards.server import bind

    given = flags.given(arguments)
    own = {name: given.pop(name) for name in options.fields(Listening) if name in given}
    listening = options.build(Listening, own)
    path = arguments.config or Path("engine.toml")
    tables = read_config(path)
    try:
        service = _Service(tables, given, listening)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    allow_many_sockets()
    show_notices()
    with bind(listening.host, listening.port, has_token=bool(service.token)) as listener:
        anyio.run(service.run, listener, backend_options={"use_uvloop": True})
    return 0


class _Service:
    def __init__(
        self, tables: Mapping[str, Any], overrides: Mapping[str, Any], listening: Listening
    ) -> None:
        self.token = os.environ.get(TOKEN_VARIABLE, "").strip() or None
        self._listening = listening
        self._settings = read_settings(tables, overrides)
        self._engine = self._settings.engine(read_providers(tables))
        self._planned, self._mixes = plan_rewards(tables.get("rewards"))

    async def run(self, listener: socket.socket) -> None:
        from engine.rewards.app import RewardService
        from engine.rewards.server import address_of, serve

        def announce() -> None:
            for name, planned in self._planned.items():
                say(f"Serving {address_of(listener)}/rewards/{name}, recorded in {planned.out}")
            for name, weights in self._mixes.items():
                terms = " + ".join(f"{weight:g} × {part}" for part, weight in weights.items())
                say(f"Serving {address_of(listener)}/rewards/{name}, which is {terms}")

        listening, cap = self._listening, self._settings.max_cost
        async with self._engine:
            budget = Budget(cap) if cap else None
            jobs = {name: await self._start(name, budget) for name in self._planned}
            mixes = {n: Mix({part: jobs[part] for part in w}, w) for n, w in self._mixes.items()}
            service = RewardService(
                jobs,
                mixes,
                token=self.token,
                max_body=listening.max_body,
                max_queue=listening.max_queue,
            )
            collect_garbage_rarely()
            await serve(service.app(), listener, listening.drain, announce)

    async def _start(self, name: str, budget: Budget | None) -> Reward:
        planned = self._planned[name]
        try:
            reward = Reward(planned.benchmark, resources_of(self._engine), planned.out, budget)
            await reward.job.start()
        except InputError as error:
            raise InputError(f"[rewards.{name}]: {error}") from None
        return reward


def plan_rewards(tables: object) -> tuple[dict[str, Planned], dict[str, dict[str, float]]]:
    """The rewards that are benchmarks, and the weights of those that are mixes."""
    if not (isinstance(tables, dict) and tables):
        raise InputError("there must be at least one reward, each under a line [rewards.NAME]")
    planned, mixes = {}, {}
    parts = [name for name, table in tables.items() if not _is_mix(table)]
    for name, table in tables.items():
        try:
            if not (isinstance(table, dict) and NAME.fullmatch(name)):
                raise InputError(
                    "a reward is a table, named with letters, digits, `_`, `-` and `.`"
                )
            if name in parts:
                planned[name] = _plan_reward(name, table)
            else:
                mixes[name] = _weights_in(table, parts)
        except InputError as error:
            raise InputError(f"[rewards.{name}]: {error}") from None
    return planned, mixes


def _is_mix(table: object) -> bool:
    return isinstance(table, dict) and "weights" in table and "benchmark" not in table


def _weights_in(table: Mapping[str, Any], parts: list[str]) -> dict[str, float]:
    if len(table) > 1 or not table["weights"]:
        raise InputError("a mix has only `weights`, such as {right = 1, short = 0.1}")
    return checked_weights(table["weights"], parts)


def _plan_reward(name: str, table: Mapping[str, Any]) -> Planned:
    kind, out = table.get("benchmark"), table.get("out")
    if not isinstance(kind, str) or not isinstance(out, str | None):
        raise InputError("needs `benchmark`, a name; and `out`, if it is given, is a path")
    if misplaced := sorted(table.keys() & options.fields(Settings)):
        raise InputError(f"`{misplaced[0]}` is for all rewards: put it above the first table")
    if "dataset" in table:
        raise InputError("its rows come in requests, so leave out `dataset`")
    written = {key: value for key, value in table.items() if key not in _OF_A_REWARD}
    benchmark = options.build(plugins.load("benchmarks", kind), written, also=_OF_A_REWARD)
    return plan_run(name, benchmark, Path(out).expanduser() if out else None)
