"""The plug-in. Ray itself is imported only when a run has work for the cluster."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pkgutil import resolve_name

from engine.errors import InputError
from engine.plugins import require_extra
from engine.running.context import Backend, Context, Services
from engine.text import without_credentials
from engine.threads import in_thread


def open_cluster(address: str) -> Backend:
    require_extra("ray", "ray")
    return partial(_open_services, _checked(address.strip()))


@asynccontextmanager
async def _open_services(address: str, context: Context) -> AsyncIterator[Services]:
    open_driver = await in_thread(resolve_name, "adapters.ray.driver:open_driver")
    async with open_driver(address, context) as services:
        yield services


def _checked(address: str) -> str:
    """Refuse `local` and an empty address, for which Ray would start a cluster of its own."""
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    host, _, port = address.rpartition(":")
    is_host = host and not any(sign in host for sign in "/@ ")
    if address == "auto" or (is_host and port.isdecimal() and 0 < int(port) < 2**16):
        return address
    raise InputError(
        "`ray_address` is the HOST:PORT that `ray start --head` printed, or auto, and the command "
        f"runs on one of that cluster's nodes; it cannot be {without_credentials(address)!r}"
    )
