"""The sandbox port."""

from collections.abc import Mapping
from typing import Any, Protocol

from msgspec import Struct

from engine.scheduling.gpus import GpuPool
from engine.scheduling.slots import Share


class SandboxSpec(Struct, frozen=True, kw_only=True):
    """What a sandbox plug-in is given. It returns an async context manager of a `Sandbox`."""

    slots: Share
    gpus: GpuPool
    settings: Mapping[str, Any]


class Sandbox(Protocol):
    in_hand: int
