"""Joining a cluster that is already running."""

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray

from engine.errors import RunStopped, describe

log = logging.getLogger("engine")

_CONNECT_TIMEOUT = 5.0

# Ray keeps one connection for the whole process, and closes it at exit.
_connecting = threading.Lock()


def connect(address: str) -> None:
    """Blocks. A connection that the process already has is used as it is."""
    with _connecting:
        if ray.is_initialized():
            joined = ray.get_runtime_context().gcs_address
            if address not in ("auto", joined):
                log.info("Using the Ray cluster at %s, which this process has joined.", joined)
            return
        try:
            _probe(address)
            _join(address)
        except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise RunStopped(
                f"cannot join the Ray cluster at {address}: {describe(error)}; "
                "run this on a node where `ray status` works"
            ) from error


def _probe(address: str) -> None:
    """Ray would go on trying a closed port for many minutes."""
    if address != "auto":
        host, _, port = address.rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT).close()


def _join(address: str) -> None:
    constants = ray._private.ray_constants
    with (
        # Ray would log the whole command line, where a URL may hold a password.
        _replaced(ray._private.utils, "get_entrypoint_name", lambda: "engine"),
        # Under `uv run` it would upload the working directory, with any file of keys in it.
        _replaced(constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        # It would print to stdout, which is for results, that a worker or node was lost.
        _replaced(ray._private.worker, "listen_error_messages", lambda *_: None),
        # It would take SIGTERM for a crash.
        _replaced(constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
    ):
        ray.init(address, namespace="engine", log_to_driver=False, logging_level=logging.ERROR)


@contextmanager
def _replaced(module: Any, name: str, value: object) -> Iterator[None]:
    """For the settings that `ray.init` has no argument for."""
    original = getattr(module, name, None)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, original)
