"""What the runs of one engine share."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import anyio
from anyio.to_thread import run_sync

from engine import plugins
from engine.calls.wire import Api, Transport
from engine.models import Provider
from engine.scheduling.gate import Lane, Limits
from engine.scheduling.gpus import GpuPool
from engine.scheduling.slots import Slots


class Shared:
    def __init__(
        self,
        requests: Slots,
        containers: Slots,
        gpus: GpuPool,
        providers: Mapping[str, Provider],
        http_client: Any,
        ray_address: str | None = None,
    ) -> None:
        self.requests = requests
        self.containers = containers
        self.gpus = gpus
        self.providers = providers
        self.http_client = http_client
        self.ray_address = ray_address
        self.lanes: defaultdict[tuple[str, str], Lane] = defaultdict(Lane)
        self._limits: dict[tuple[object, ...], Limits] = {}
        self._transports: dict[str, Transport] = {}
        self._opening = anyio.Lock()

    def limits(
        self, scope: str, n_concurrent: int | None, rpm: float | None, tpm: float | None
    ) -> Limits:
        """Runs that name the same limits for the same scope count against them together."""
        key = (scope, n_concurrent, rpm, tpm)
        return self._limits.setdefault(key, Limits(n_concurrent, rpm, tpm))

    async def transport(self, api: Api) -> Transport:
        if api.client is not None:
            return await _open_transport("sdk", api.client)
        name, *client = ("httpx", self.http_client) if self.http_client else (api.transport,)
        async with self._opening:
            if name not in self._transports:
                self._transports[name] = await _open_transport(name, *client)
            return self._transports[name]

    async def aclose(self) -> None:
        with anyio.move_on_after(5, shield=True):
            while self._transports:
                await self._transports.popitem()[1].aclose()


async def _open_transport(name: str, *arguments: Any) -> Transport:
    # Importing a client and reading the system's certificates both take a while.
    kind: Callable[..., Transport] = await run_sync(plugins.load, "transports", name)
    return await run_sync(kind, *arguments)
