"""Counters that a run keeps and a display may read."""

import time

from engine.records import Result


class Progress:
    def __init__(self) -> None:
        self.planned: int | None = None
        self.done = 0
        self.errors = 0
        self.tokens = 0
        self._earlier = 0
        self._started: float | None = None
        self._ended: float | None = None

    def start(self) -> None:
        self._started = time.monotonic()

    def end(self) -> None:
        self._ended = self._ended or time.monotonic()

    def add(self, result: Result) -> None:
        self.done += 1
        self.errors += result.status == "error"
        self.tokens += result.usage.input_tokens + result.usage.output_tokens

    def add_earlier(self, result: Result) -> None:
        self._earlier += 1
        self.add(result)

    @property
    def rate(self) -> float:
        """Items a second, not counting those that an earlier try finished."""
        if self._started is None:
            return 0.0
        elapsed = (self._ended or time.monotonic()) - self._started
        return (self.done - self._earlier) / max(elapsed, 1e-3)

    @property
    def seconds_left(self) -> float | None:
        rate = self.rate
        return (self.planned - self.done) / rate if self.planned and rate else None
