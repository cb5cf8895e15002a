"""Lets the runs that grade one model's answers pay for each answer once, and grade the same one."""

import logging
import os
from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import Any

import anyio
import msgspec
from msgspec.structs import replace

from engine.api.models import ChatRequest, Completion
from engine.calls.members import Member
from engine.calls.senders import Record, Sender
from engine.errors import InputError
from engine.storage.calls import CALLS, Call, Claim
from engine.storage.folder import SavedRun, Store, is_run, read_manifest
from engine.storage.log import Index, Log
from engine.storage.manifest import Manifest
from engine.threads import in_thread

log = logging.getLogger("engine")

_CALLS_PER_READ = 1000


class SharedAnswers:
    """The answering models' replies in the runs that have these folders. It opens nothing unasked.

    Each run records its own copy of a reply, so that its folder resumes and rescores alone.
    """

    def __init__(self, folders: Sequence[Path], *, is_fresh: bool = False) -> None:
        self._folders, self._is_fresh = folders, is_fresh
        self._read: set[Path] = set()
        self._asking: dict[str, anyio.Event] = {}
        self._awaited: dict[Path, anyio.Event] = {}
        self._open = ExitStack()

    async def join(self, members: Sequence[Member], manifest: Manifest, out: Path) -> None:
        """Take in what the folders hold, and what an earlier command left beside `out`."""
        if not (member := next(filter(_is_shared, members), None)):
            return
        folders = list(self._folders)
        if not (self._is_fresh or manifest.options.get("reuse")):
            folders[:0] = await in_thread(self._earlier_runs, member, manifest, out)
        for folder in folders if len(folders) > 1 else ():
            if folder not in self._read:
                await self._take_in(folder)

    async def expect_batches(self, folder: Store, stack: ExitStack) -> None:
        """No answer is asked for until the folder's open batches, which may have it, are in."""
        batches = await in_thread(folder.calls.open_batches) if self._read else []
        if folder.path and any(batch.model == folder.manifest.models[-1] for batch in batches):
            self._awaited[folder.path] = anyio.Event()
            stack.callback(self._stop_waiting, folder.path)

    async def batches_collected(self, folder: Path) -> None:
        if folder in self._awaited:
            await self._take_in(folder)
            self._stop_waiting(folder)

    def around(self, sender: Sender, member: Member) -> Sender:
        return _Sharing(self, sender, member) if self._read and _is_shared(member) else sender

    def close(self) -> None:
        self._open.close()

    async def _take_in(self, folder: Path) -> None:
        self._read.add(folder)
        with closing(_answers_in(folder)) as calls:
            while some := await in_thread(lambda: list(islice(calls, _CALLS_PER_READ))):
                for call in some:
                    self._add(call)

    def _stop_waiting(self, folder: Path) -> None:
        if event := self._awaited.pop(folder, None):
            event.set()

    async def _take_or_claim(self, key: str, cap: int | None) -> Completion | None:
        """After `None`, the caller asks for the answer, and must then call `_release`."""
        while event := self._asking.get(key) or next(iter(self._awaited.values()), None):
            await event.wait()
        self._index.catch_up()
        if (call := self._index.get(key)) and call.suits(cap):
            return call.reply
        self._asking[key] = anyio.Event()
        return None

    def _release(self, key: str) -> None:
        self._asking.pop(key).set()

    def _add(self, call: Call) -> None:
        self._log.append(call)

    @cached_property
    def _log(self) -> Log:
        return self._open.enter_context(closing(Log.temporary(near=self._folders[0])))

    @cached_property
    def _index(self) -> Index[Call]:
        return self._open.enter_context(closing(Index(self._log, Call, Claim, attrgetter("key"))))

    def _earlier_runs(self, member: Member, manifest: Manifest, out: Path) -> list[Path]:
        """Those that asked this model the same, oldest first, if their answers can stand in.

        A name on one's own server may mean other weights by now, and a command that is repeated
        with another folder is meant to be run again. Those get a notice.
        """
        manifest = msgspec.json.decode(msgspec.json.encode(manifest), type=Manifest)  # as saved
        ours = {folder.resolve() for folder in self._folders}
        found = {
            folder: earlier
            for folder, earlier in _runs_in(out.parent)
            if _answering(earlier) == _answering(manifest)
            and member.endpoint in earlier.endpoints.get(member.name, ())
            and folder.resolve() not in ours
        }
        if not found or self._read.issuperset(found):
            return []
        is_repeat = any(each.identity == manifest.identity for each in found.values())
        *_, latest = found
        if member.is_published and not is_repeat:
            log.info(
                "Taking the answers that %s gave in %s. For new ones, add --fresh.",
                member.name,
                latest,
            )
            return list(found)
        if not is_run(out):
            log.info("Asking for new answers. To grade the earlier ones, add --reuse %s.", latest)
        return []


class _Sharing:
    """Sends a call unless another run has its reply. If that run fails to get one, this asks."""

    def __init__(self, answers: SharedAnswers, sender: Sender, member: Member) -> None:
        self._answers = answers
        self._sender = sender
        self._member = member
        self.in_hand: int = getattr(sender, "in_hand", 0)

    async def send(self, key: str, request: ChatRequest, record: Record) -> Completion:
        answers, member, cap = self._answers, self._member, request.max_tokens
        shared = _shared_key(key, member.endpoint, member.options.seed)
        if reply := await answers._take_or_claim(shared, cap):
            return record(replace(reply, usage=replace(reply.usage, cost=0.0)))

        def record_for_all(reply: Completion, lower: int | None = None) -> Completion:
            reply, limit = record(reply, lower), lower or cap
            answers._add(Call(shared, member.name, member.endpoint, reply=reply, max_tokens=limit))
            return reply

        try:
            return await self._sender.send(key, request, record_for_all)
        finally:
            answers._release(shared)


def _is_shared(member: Member) -> bool:
    """Two of a caller's own objects may have one name, and so share nothing."""
    return member.is_responder and not member.own


def _shared_key(key: str, endpoint: str, seed: object) -> str:
    return f"{key} {seed} {endpoint}"


def _answers_in(folder: Path) -> Generator[Call, None, None]:
    """A folder that cannot be read is left for its own run to complain of."""
    with suppress(InputError, OSError), SavedRun(folder) as saved:
        manifest = saved.manifest
        if manifest.responder:
            saved.calls.index()
        for call in saved.calls.with_present_keys():
            if call.model in manifest.models[-1:]:
                key = _shared_key(call.key, call.endpoint, manifest.options.get("seed"))
                yield replace(call, key=key)


def _runs_in(parent: Path) -> Iterable[tuple[Path, Manifest]]:
    """This user's runs that have made calls, by the time of their last."""
    found = []
    for calls in parent.glob(f"*/{CALLS}"):
        with suppress(InputError, OSError):
            if (status := calls.stat()).st_size and status.st_uid == os.getuid():
                found.append((status.st_mtime_ns, calls.parent, read_manifest(calls.parent)))
    return [(folder, manifest) for _, folder, manifest in sorted(found)]


def _answering(manifest: Manifest) -> dict[str, Any]:
    """What decides the answers."""
    prefix = (manifest.responder or "\0").rstrip("_")
    own = {name: each for name, each in manifest.identity.items() if name.startswith(prefix)}
    own.pop(f"{prefix}_max_tokens", None)
    return own | {name: manifest.options.get(name) for name in ("dataset", "seed")}
