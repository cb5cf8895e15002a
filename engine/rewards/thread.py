"""The event loop of one `RewardFunction`, in a thread that outlives its callers' own loops."""

import asyncio
import copy
import os
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack
from contextvars import Context

from engine.errors import EngineError, RunStopped
from engine.rewards.job import Rewarded, Source
from engine.rewards.recipe import Recipe
from engine.running.scorer import Fields
from engine.tasks import BackgroundTask, Notifier
from engine.threads import is_our_thread, mark_as_ours


class RewardThread:
    """It ends when it is closed, when `owner` is collected, or when the program does."""

    def __init__(self, owner: object, recipe: Recipe) -> None:
        self._recipe = recipe
        self._process = os.getpid()
        self._loop = asyncio.new_event_loop()
        self._changed = Notifier()
        self._source: Source | None = None
        self._failure: Exception | None = None
        self._is_closing = False
        self._thread = threading.Thread(target=self._main, name="engine-reward", daemon=True)
        self._thread.start()
        self.close = weakref.finalize(owner, self._close)

    @property
    def is_usable(self) -> bool:
        """A forked process has no copy of the thread, and a failure to open is tried again."""
        if self._failure:
            self.close()
        return self._process == os.getpid() and not self._failure

    def submit(self, rows: Sequence[Fields], deadline: float | None) -> Future[Rewarded]:
        """Cancelling the future cancels the work."""
        # In a context of its own: the caller's may name another engine's threads.
        call = self._call(rows, deadline)
        return Context().run(asyncio.run_coroutine_threadsafe, call, self._loop)

    def _close(self) -> None:
        if self._process == os.getpid():
            self._loop.call_soon_threadsafe(self._begin_closing)
            # The collector may call this from any thread, and ours would wait for themselves.
            if not is_our_thread():
                self._thread.join()

    # What follows runs in the thread.

    def _main(self) -> None:
        mark_as_ours()
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._keep_open())

    async def _keep_open(self) -> None:
        holder = BackgroundTask(self._hold)
        while not self._is_closing:
            await self._changed.wait()
        if self._source is None:
            holder.cancel()
        await holder.join()

    async def _hold(self) -> None:
        try:
            async with AsyncExitStack() as stack:
                self._source = await self._recipe.open(stack)
                self._changed.notify()
                while not self._is_closing:
                    await self._changed.wait()
        except Exception as failure:  # noqa: BLE001 - raised to the callers
            self._failure = failure
            self._changed.notify()

    def _begin_closing(self) -> None:
        self._is_closing = True
        self._changed.notify()

    async def _call(self, rows: Sequence[Fields], deadline: float | None) -> Rewarded:
        try:
            source = await self._opened()
            return await source.rewards_of(await source.read(rows), deadline)
        except asyncio.CancelledError:
            if self._is_closing:
                raise RunStopped("the reward was closed") from None
            raise

    async def _opened(self) -> Source:
        while not (self._source or self._failure or self._is_closing):
            await self._changed.wait()
        if isinstance(self._failure, EngineError):
            # A copy, as a traceback through the owner's frames would keep the owner alive.
            raise copy.copy(self._failure) from self._failure.__cause__
        if self._source is None:
            raise self._failure or RunStopped("the reward was closed")
        return self._source
