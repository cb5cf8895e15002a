"""The room on the daemon's disk, and each container's share of it."""

import shutil
import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from msgspec import Struct

from adapters.docker.daemon import disk_is_full
from engine.threads import in_thread

_GIB = 2**30
_LARGEST_DEFAULT_CAP = 64 * _GIB
_LARGEST_RESERVE = 2 * _GIB
_RESERVED_SHARE = 0.05
_DRIVERS_WITH_QUOTAS = ("btrfs", "zfs", "devicemapper")


class Space(Struct, frozen=True):
    free: int
    total: int

    @property
    def is_short(self) -> bool:
        return self.free < min(_LARGEST_RESERVE, self.total * _RESERVED_SHARE)

    def require_room(self) -> None:
        if self.is_short:
            raise disk_is_full(f"{in_units(self.free)} of {in_units(self.total)} is left")


class Disk:
    def __init__(self, info: Mapping[str, Any]) -> None:
        # The daemon's folder means nothing here if it runs in a virtual machine or on another host.
        is_local = info.get("Name") == socket.gethostname()
        self._folder = info.get("DockerRootDir") if is_local else None
        is_on_xfs = ["Backing Filesystem", "xfs"] in (info.get("DriverStatus") or ())
        self.has_quotas = is_on_xfs or info.get("Driver") in _DRIVERS_WITH_QUOTAS
        """Until the daemon refuses one, which it does if the disk is not mounted for them."""

    async def space(self) -> Space | None:
        """The disk's size and free space, or `None` if this process cannot see the disk."""
        with suppress(OSError):
            if self._folder:
                usage = await in_thread(shutil.disk_usage, self._folder)
                return Space(usage.free, usage.total)
        return None

    async def require_room(self) -> None:
        """Raise `RunStopped` if the disk is known to be nearly full."""
        if space := await self.space():
            space.require_room()


def default_cap(space: Space | None) -> int:
    return min(_LARGEST_DEFAULT_CAP, space.free // 2) if space else _LARGEST_DEFAULT_CAP


def in_units(size: int) -> str:
    return f"{size / _GIB:.1f} GiB" if size >= _GIB else f"{size / 2**20:.0f} MiB"
