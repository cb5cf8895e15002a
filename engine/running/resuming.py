"""What a resumed run takes from its folder: the token caps, and what was learnt of its models."""

import time
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from engine.api.benchmark import Benchmark
from engine.api.chat_benchmark import ChatBenchmark
from engine.calls.members import ANSWERING_CAP, CAP
from engine.errors import InputError
from engine.running.setup import Setup
from engine.storage.folder import SavedRun
from engine.storage.manifest import Manifest

LOWEST_RELEASED_CAP = 1024  # of the judges in release 0.1, which recorded no caps


def manifest_for(setup: Setup, folder: Path | None) -> Manifest:
    """The run's manifest. If it resumes a folder, `setup` is changed to repeat that one's calls.

    This blocks, and changes nothing in the folder.
    """
    manifest = setup.manifest()
    if folder is None or not (folder / "run.json").exists():
        return manifest
    with SavedRun(folder) as saved:
        earlier = saved.manifest
        if (earlier.benchmark, earlier.models) != (manifest.benchmark, manifest.models):
            return manifest
        if saved.has_calls():
            _refuse_other_extra_body(manifest, earlier, folder)
            manifest.observed, manifest.cap_raised_at = earlier.observed, earlier.cap_raised_at
            manifest.reads_whole_rows = earlier.reads_whole_rows
            _keep_caps(setup, manifest, saved)
    _note_other_marker(manifest, earlier)
    return manifest


def as_first_run(benchmark: Benchmark, earlier: Manifest) -> Benchmark:
    """The benchmark with the caps that its folder began with, which the keys of its calls hold."""
    first = {name: earlier.identity.get(name) for name in cap_options(benchmark)}
    changed = {name: cap for name, cap in first.items() if cap != getattr(benchmark, name)}
    return replace(benchmark, **changed) if changed else benchmark


def cap_options(benchmark: Benchmark) -> list[str]:
    is_chat = isinstance(benchmark, ChatBenchmark)
    return [name for name in (CAP, ANSWERING_CAP) if is_chat and hasattr(benchmark, name)]


def _keep_caps(setup: Setup, manifest: Manifest, saved: SavedRun) -> None:
    earlier = saved.manifest
    for name in cap_options(setup.benchmark):
        before, now = earlier.options.get(name), manifest.options.get(name)
        if before != now:
            if not (before and now and now > before):  # a raise that got no reply is not binding
                _refuse_unless_raised(name, now, _longest_allowed(setup, name, saved), saved)
            manifest.cap_raised_at = time.time()
            _forget(manifest, "losses")
    manifest.default_cap = earlier.default_cap
    first = as_first_run(setup.benchmark, earlier)
    if first is not setup.benchmark:
        vars(first)["_cheapest_first"] = setup.cheapest_first
        first.needs()  # it may read files, which must not be left to the event loop
        setup.benchmark, manifest.identity = first, first.identity()
    for member in setup.members:
        began_with = getattr(first, member.cap_option, member.options.max_tokens)
        raised = None if began_with == member.options.max_tokens else member.options.max_tokens
        member.caps = replace(
            member.caps, default=earlier.default_cap, first=began_with, raised=raised
        )


def _longest_allowed(setup: Setup, name: str, saved: SavedRun) -> int:
    """The largest cap that the folder's calls are known to have had."""
    members = [member for member in setup.members if member.cap_option == name]
    models = {member.name for member in members}
    caps = (
        call.max_tokens or call.reply.usage.output_tokens
        for call in saved.scan_calls()
        if call.reply and call.model in models
    )
    is_judge = any(member.caps.replaces_preference for member in members)
    first = saved.manifest.identity.get(name) or (LOWEST_RELEASED_CAP if is_judge else 0)
    return max(max(caps, default=0), int(first))


def _refuse_unless_raised(name: str, now: Any, before: int, saved: SavedRun) -> None:
    if now is None or now < before:
        raise InputError(
            f"{saved.path} holds a run whose `{name}` is {before}, not {now}; "
            "the limit can only be raised there, so use a higher one or another --out"
        )


def _refuse_other_extra_body(manifest: Manifest, earlier: Manifest, folder: Path) -> None:
    if manifest.extra_bodies != earlier.extra_bodies:
        raise InputError(
            f"{folder} holds a run with another `extra_body`, its own or its provider's; "
            "use another --out, or the same fields"
        )


def _note_other_marker(manifest: Manifest, earlier: Manifest) -> None:
    """The saved replies are then read again, which costs nothing."""
    manifest.marker_changed_at = earlier.marker_changed_at
    if manifest.options.get("reasoning_end") != earlier.options.get("reasoning_end"):
        manifest.marker_changed_at = time.time()
        _forget(manifest, "reasoning", "only reasoning")


def _forget(manifest: Manifest, *topics: str) -> None:
    for observed in manifest.observed.values():
        for topic in topics:
            observed.notes.pop(topic, None)
