"""Decides on which nodes a run's workers start, and which resources each reserves."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from msgspec import Struct

from adapters.ray.plan import needs_of_workers
from engine.errors import RunStopped
from engine.running.context import Context

Nodes = Sequence[Mapping[str, Any]]
"""As `ray.nodes` gives them."""


class Place(Struct, frozen=True):
    node: str
    host: str
    number: int
    """Its number among the run's workers on that node."""
    model_gpus: int
    """The GPUs that the worker holds for its local models."""
    gpus: int
    """The GPUs that a container can lease: those same ones, or else any of the node's."""
    containers: float


class Requirements(Struct, frozen=True):
    """What one worker needs."""

    has_models: bool
    model_gpus: int
    sandbox: str | None
    """The sandbox's name is also that of the Ray resource that counts a host's containers."""

    @classmethod
    def of(cls, context: Context, nodes: Nodes) -> "Requirements":
        """Work out the requirements. If the cluster has no GPU, models run on CPUs."""
        needs = needs_of_workers(context)
        has_weights = needs.reward and not isinstance(context.plan.reward, nullcontext)
        models = len(needs.chat) + bool(has_weights)
        has_gpus = any(node["Alive"] and node["Resources"].get("GPU") for node in nodes)
        each = needs.hardware.get("num_gpus", 1) if models and has_gpus else 0
        gpus = max(each, math.ceil(models * each / context.plan.resources.gpus.holders_per_gpu))
        return cls(bool(models), gpus, needs.sandbox)

    def places(self, nodes: Nodes) -> list[Place]:
        return [place for node in nodes if node["Alive"] for place in self._places_on(node)]

    def unmet(self) -> RunStopped:
        if self.sandbox:
            return RunStopped(
                f"no node of the Ray cluster has the resource `{self.sandbox}`; start each host "
                f"with --resources '{{\"{self.sandbox}\": N}}', for N containers at once"
            )
        wanted = f"{self.model_gpus} GPU(s)" if self.model_gpus else "a CPU"
        return RunStopped(f"no node of the Ray cluster has {wanted}")

    def _places_on(self, node: Mapping[str, Any]) -> Iterator[Place]:
        has, gpus = node["Resources"], self.model_gpus
        all_gpus = int(has.get("GPU", 0))
        containers = has.get(self.sandbox, 0)
        if self.sandbox:
            workers = int(containers >= 1 and all_gpus >= gpus)
        else:
            workers = all_gpus // gpus if gpus else int("CPU" in has)
        for number in range(workers):
            host = node["NodeManagerAddress"]
            yield Place(node["NodeID"], host, number, gpus, gpus or all_gpus, containers)
