"""Putting off GPUs, and imports that take seconds, until a model has work."""

import logging
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from adapters.local.settings import Settings, loading
from engine.digests import digest
from engine.errors import InputError
from engine.scheduling.gpus import Gpus, GpuShare, visible_gpus
from engine.threads import in_thread

log = logging.getLogger("engine")


class Loader(AbstractAsyncContextManager[Any]):
    """Loads a model when it is entered. Saved replies count only for an equal `version`."""

    def __init__(self, serving: AbstractAsyncContextManager[Any], version: str) -> None:
        self._serving, self.version = serving, version

    async def __aenter__(self) -> Any:
        return await self._serving.__aenter__()

    async def __aexit__(self, *raised: Any) -> bool | None:
        return await self._serving.__aexit__(*raised)


def start(server: str, share: GpuShare, settings: Settings, *more: Any, code: str = "") -> Loader:
    """`server` names a context manager, to be called with the settings, the GPUs and `more`.

    `code` is a digest of any recipe. A machine with no GPU runs the model on its CPU.
    """
    visible = visible_gpus()
    if hidden := [gpu for gpu in share.ids if gpu not in visible]:
        shown = ", ".join(visible) or "none"
        raise InputError(f"GPU {hidden[0]} is not one that this process can see: it sees {shown}")
    commits = [
        _commit(settings.model, settings.revision, "config.json"),
        _commit(settings.ref_model, None, "config.json"),
        _commit(settings.tokenizer, None, "tokenizer_config.json"),
    ]
    version = digest((commits, code, settings.leaderboard_precision))[:16]
    lease = share.lease(settings.num_gpus if share.ids else 0)
    return Loader(_serving(server, lease, settings, *more), version)


def _commit(name: str | None, revision: str | None, file: str) -> str | None:
    """The Hub's commit that loading will find, or offline the cache's. A folder has none."""
    if not name or Path(name).exists():
        return None
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    # Loading says what is wrong with a model that cannot be found.
    with suppress(OSError, ValueError, EntryNotFoundError):
        return Path(hf_hub_download(name, file, revision=revision)).parent.name
    return None


@asynccontextmanager
async def _serving(
    server: str, lease: AbstractAsyncContextManager[Gpus], settings: Settings, *more: Any
) -> AsyncIterator[Any]:
    async with lease as gpus:
        log.info("Loading %s", settings.model)
        with loading(settings.model):
            serve = await in_thread(resolve_name, server)
        async with serve(settings, gpus, *more) as model:
            yield model
