"""The server's figures, in Prometheus's format."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from engine.api.records import Progress

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)

_COUNTERS: Mapping[str, tuple[str, Callable[[Progress], float]]] = {
    "calls": (
        "Calls that a model answered.",
        lambda progress: progress._calls,
    ),
    "retries": ("Attempts that were repeated.", lambda progress: progress.retries),
    "throttled": ("Attempts refused for their rate.", lambda progress: progress.throttled),
    "tokens": ("Tokens of the rows evaluated.", lambda progress: progress.tokens),
    "cost_dollars": (
        "What the calls cost, where a price is known.",
        lambda progress: progress._dollars,
    ),
}


class _Latencies:
    def __init__(self) -> None:
        self.seconds = 0.0
        self._counts = [0] * (len(_SECONDS) + 1)

    def observe(self, seconds: float) -> None:
        self.seconds += seconds
        self._counts[bisect_left(_SECONDS, seconds)] += 1

    def buckets(self) -> list[tuple[str, float]]:
        bounds = [*(str(float(bound)) for bound in _SECONDS), "+Inf"]
        return list(zip(bounds, accumulate(self._counts), strict=True))


class _Total:
    count, sum = 0, 0.0

    def add(self, value: float) -> None:
        self.count += 1
        self.sum += value


class Metrics(Collector):
    """Counts are plain numbers until they are asked for, as the library's own take a lock."""

    def __init__(self, counters: Mapping[str, Progress], queued: Callable[[], int]) -> None:
        self._counters = counters
        self._queued = queued
        self.requests = Counter[tuple[str, int]]()
        """By reward and status."""
        self.rows = Counter[tuple[str, str]]()
        """By reward and outcome."""
        self.values = defaultdict[tuple[str, str], _Total](_Total)
        """By reward and part. The reward as a whole is the part with no name."""
        self.latency = defaultdict(_Latencies, {name: _Latencies() for name in counters})
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)

    def collect(self) -> Iterator[Metric]:
        yield _counted("requests", "Requests, by status.", "status", self.requests)
        meaning = "Rows answered: scored, repeated (and so free) or unscored."
        yield _counted("rows", meaning, "outcome", self.rows)
        meaning = "From a request's arrival to its rewards."
        latency = HistogramMetricFamily(
            "engine_request_latency_seconds", meaning, labels=["reward"]
        )
        for reward, observed in self.latency.items():
            latency.add_metric([reward], observed.buckets(), observed.seconds)
        yield latency
        values = SummaryMetricFamily("engine_reward", "Rewards given.", labels=["reward", "part"])
        for names, total in self.values.items():
            values.add_metric(names, total.count, total.sum)
        yield values
        for name, (meaning, read) in _COUNTERS.items():
            family = CounterMetricFamily(f"engine_{name}", meaning, labels=["reward"])
            for reward, progress in self._counters.items():
                family.add_metric([reward], read(progress))
            yield family
        in_flight = GaugeMetricFamily(
            "engine_calls_in_flight", "Calls that await a reply.", labels=["reward"]
        )
        for reward, progress in self._counters.items():
            in_flight.add_metric([reward], progress.in_flight)
        yield in_flight
        yield GaugeMetricFamily("engine_queued_rows", "Rows not yet answered.", self._queued())


def _counted(name: str, meaning: str, label: str, counts: Mapping[Any, int]) -> Metric:
    family = CounterMetricFamily(f"engine_{name}", meaning, labels=["reward", label])
    for (reward, value), count in counts.items():
        family.add_metric([reward, str(value)], count)
    return family
