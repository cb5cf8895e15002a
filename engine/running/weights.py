"""Asks a run's own servers again which weights they have, since they may have been restarted."""

from engine.calls.served import served_weights
from engine.errors import RunStopped
from engine.running.context import Context
from engine.storage.manifest import TWO_MODELS
from engine.threads import in_thread

_ADVICE = "begin a new run, with --fresh or in another folder"


async def change_of_weights(context: Context) -> RunStopped | None:
    """Why the run cannot go on, if a model has other weights now. Its results are then errors."""
    store, members = context.store, context.plan.members
    if not ((store.path or store.manifest.served) and any(m.is_own_server for m in members)):
        return None
    said, manifest = await in_thread(served_weights, members), store.manifest
    if model := manifest.with_other_weights(said):
        manifest.mixed = model
        store.save_manifest()
        store.results.retract_all(reason := TWO_MODELS.format(model))
        return RunStopped(f"{reason}; {_ADVICE}")
    if not said.keys() <= manifest.served.keys():  # a server that was still loading at first
        manifest.served = said | manifest.served
        store.save_manifest()
    return None
