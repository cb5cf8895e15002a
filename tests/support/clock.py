"""Virtual time, for tests that use real sockets. `@pytest.mark.virtual_time` turns it on.

The clock stands still while any event loop of this process has work, and jumps to the next timer
when none has. So waiting takes no time, and a slow machine cannot make anything late. Other
processes keep real time, so a test that talks to one cannot use it.
"""

import asyncio
import math
import selectors
import sys
import threading
import time
from contextlib import contextmanager

import anyio.to_thread
import pytest

_real_monotonic = time.monotonic
_TICK = 1e-6  # each reading is later than the last, as code that waits for a moment expects
_LOOK_EVERY = 0.01
_WAITS_FOR_THREADS = [
    (anyio.to_thread, "run_sync"),
    (asyncio, "to_thread"),
    (asyncio.BaseEventLoop, "getaddrinfo"),
    (asyncio.BaseEventLoop, "shutdown_default_executor"),
]


class _Clock:
    def __init__(self):
        self.now = _real_monotonic()
        self.lock = threading.RLock()
        self.selectors = set()
        self.threads_at_work = 0

    def read(self):
        with self.lock:
            self.now += _TICK
            return self.now

    def counting(self, run_in_thread):
        async def counted(*arguments, **options):
            self.threads_at_work += 1
            try:
                return await run_in_thread(*arguments, **options)
            finally:
                self.threads_at_work -= 1

        return counted

    def advance(self, waited):
        """Jump to the next timer if every loop is idle. `waited` is how long, in real seconds."""
        running = [each for each in self.selectors if each.loop.is_running()]
        if not all(each.is_idle() for each in running):
            return
        first = min(running, key=lambda each: each.deadline)
        if self.threads_at_work:  # one may be waiting for a loop, so time cannot stand still
            self.now = max(self.now, min(first.deadline, self.now + waited))
        elif first.deadline < math.inf:
            self.now = max(self.now, first.deadline)
        if first.deadline <= self.now:
            first.loop.call_soon_threadsafe(lambda: None)


class _Selector(selectors.DefaultSelector):
    def __init__(self, clock):
        super().__init__()
        self.clock, self.loop, self.deadline = clock, None, None

    def is_idle(self):
        return self.deadline is not None and not super().select(0)

    def select(self, timeout=None):
        clock, waited = self.clock, 0.0
        with clock.lock:
            self.loop = asyncio.get_running_loop()
            clock.selectors.add(self)
            if timeout == 0:
                return super().select(0)
            self.deadline = math.inf if timeout is None else clock.now + timeout
        try:
            while True:
                with clock.lock:
                    clock.advance(waited)
                if (events := super().select(_LOOK_EVERY)) or self.deadline <= clock.now:
                    return events
                waited = _LOOK_EVERY
        finally:
            with clock.lock:
                self.deadline = None


def _replace_monotonic(old, new, packages=""):
    """Reaches the modules that imported the function by its name."""
    for name, module in list(sys.modules.items()):
        if name.startswith(packages) and getattr(module, "__dict__", {}).get("monotonic") is old:
            module.monotonic = new


@contextmanager
def virtual_time():
    """Applies to the event loops that are made inside it."""
    clock = _Clock()
    read = clock.read
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(selectors, "DefaultSelector", lambda: _Selector(clock))
        for owner, name in _WAITS_FOR_THREADS:
            patch.setattr(owner, name, clock.counting(getattr(owner, name)))
        _replace_monotonic(_real_monotonic, read, ("time", "engine.", "adapters."))
        try:
            yield
        finally:
            _replace_monotonic(read, _real_monotonic)
