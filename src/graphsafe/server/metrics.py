"""`/metrics`. No label holds a user's text."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

if TYPE_CHECKING:
    from graphsafe.engine.llm import LLM

_SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_COUNTERS = {
    "prefill_tokens": "Prompt tokens that were computed.",
    "reused_tokens": "Prompt tokens that came from the prefix cache.",
    "generated_tokens": "Tokens that were generated.",
    "drafted_tokens": "Drafts that were verified.",
    "accepted_tokens": "Drafts that were accepted.",
    "preemptions": "Sequences that gave up their pages to an older one.",
}
_GRAPH_COUNTERS = {
    "captures": "Graphs that were captured.",
    "replays": "Calls that replayed a graph.",
    "eager_calls": "Calls that ran eagerly.",
    "evictions": "Graphs that were dropped.",
}
_GAUGES = {
    "running": ("sequences_running", "Sequences that hold a slot."),
    "waiting": ("sequences_waiting", "Sequences that wait for a slot or for pages."),
    "total_pages": ("cache_pages", "Pages of 16 tokens."),
    "free_pages": ("cache_pages_free", "Pages that are empty or evictable."),
    "cached_pages": ("cache_pages_evictable", "Free pages that still hold a prefix."),
    "total_slots": ("cache_slots", "How many sequences can run at once."),
    "free_slots": ("cache_slots_free", "Slots that are empty or evictable."),
    "cached_slots": ("cache_checkpoints", "Evictable checkpoints of recurrent state."),
}


class Metrics(Collector):
    def __init__(self, llm: LLM) -> None:
        self._llm, self._registry = llm, CollectorRegistry()
        self.requests = Counter(
            "graphsafe_requests", "Requests that ended.", ("route", "status"), registry=self._registry
        )
        self.seconds = Histogram(
            "graphsafe_request_seconds",
            "A request's time.",
            ("route",),
            registry=self._registry,
            buckets=_SECONDS,
        )
        self.first_token_seconds = Histogram(
            "graphsafe_first_token_seconds", "The time to a stream's first token.",
            registry=self._registry, buckets=_SECONDS,
        )  # fmt: skip
        ProcessCollector(registry=self._registry)
        self._registry.register(self)

    def page(self) -> bytes:
        """It waits for the step that is running."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        stats, device = self._llm.stats(), self._llm.device
        steps = CounterMetricFamily("graphsafe_steps", "Steps of the engine.", labels=("kind", "mode"))
        for kind, counts in stats.steps_by_kind.items():
            for mode, count in counts._asdict().items():
                steps.add_metric((kind, mode), count)
        yield steps
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"graphsafe_{name}", meaning, getattr(stats, name))
        for name, meaning in _GRAPH_COUNTERS.items():
            yield CounterMetricFamily(f"graphsafe_graph_{name}", meaning, getattr(stats.graphs, name))
        for field, (name, meaning) in _GAUGES.items():
            yield GaugeMetricFamily(f"graphsafe_{name}", meaning, getattr(stats, field))
        yield GaugeMetricFamily("graphsafe_graphs", "Graphs that exist.", stats.graphs.graphs)
        yield GaugeMetricFamily("graphsafe_graph_bytes", "Their memory.", stats.graphs.bytes)
        fallbacks = len(stats.graphs.fallbacks)
        yield GaugeMetricFamily("graphsafe_graph_fallbacks", "Causes of running eagerly.", fallbacks)
        if device.type == "cuda":
            reserved = torch.cuda.memory_reserved(device)
            yield GaugeMetricFamily("graphsafe_device_bytes", "GPU memory that torch holds.", reserved)
