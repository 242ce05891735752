"""The variants of one function, least recently used first, bounded in count and in bytes."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Sequence

import torch

from graphsafe.runtime.backend import Backend, TapeBackend
from graphsafe.runtime.cuda import CudaBackend
from graphsafe.runtime.variant import Variant

_HOST_BYTES = 4 << 30
_GPU_SHARE = 4
_MIN_TRACES = 256
_THRASHING = 16


class GraphCache:
    def __init__(self, max_graphs: int, max_bytes: int | None) -> None:
        self._max_graphs, self._max_bytes = max_graphs, max_bytes
        self._by_key: dict[Hashable, list[Variant]] = {}
        self._by_age: OrderedDict[Variant, None] = OrderedDict()
        self._backends: dict[torch.device, Backend] = {}
        self.evictions = 0
        self._waste = 0  # Up for each graph that is evicted unused, and down for each that was of use.

    @property
    def graphs(self) -> int:
        return sum(variant.graph is not None for variant in self._by_age)

    @property
    def nbytes(self) -> int:
        own = sum(variant.graph.nbytes for variant in self._by_age if variant.graph)
        return own + sum(backend.pool_bytes for backend in self._backends.values())

    @property
    def captured(self) -> list[Variant]:
        """Those that have a graph, the latest first."""
        return [variant for variant in reversed(self._by_age) if variant.graph]

    @property
    def latest(self) -> Variant | None:
        return next(iter(self.captured), None)

    def thrashing_since(self) -> int | None:
        """While graphs are evicted before they repay their capture: when the next to go was last used."""
        oldest = next((it for it in self._by_age if it.graph), None) if self._waste >= _THRASHING else None
        return oldest.last_used if oldest else None

    def limit(self, device: torch.device) -> int:
        if self._max_bytes is not None:
            return self._max_bytes
        if device.type == "cuda":
            return torch.cuda.get_device_properties(device).total_memory // _GPU_SHARE
        return _HOST_BYTES

    def backend(self, device: torch.device) -> Backend:
        if device not in self._backends:
            self._backends[device] = CudaBackend(device) if device.type == "cuda" else TapeBackend()
        return self._backends[device]

    def variants(self, key: Hashable) -> Sequence[Variant]:
        return self._by_key.get(key, ())

    def use(self, variant: Variant) -> None:
        self._by_age.move_to_end(variant)

    def add(self, variant: Variant) -> None:
        self._by_key.setdefault(variant.key, []).insert(0, variant)
        self._by_age[variant] = None
        traces = [other for other in self._by_age if other.graph is None]
        if len(traces) > max(_MIN_TRACES, self._max_graphs):
            self.evict(traces[0])
        self.make_room(variant)

    def make_room(self, newest: Variant) -> bool:
        """Evict until the limits hold. False if the newest graph cannot fit even alone."""
        limit, had_company = self.limit(newest.trace.device), self.graphs > 1
        while self.graphs > self._max_graphs:
            self.evict(next(variant for variant in self._by_age if variant.graph))
        while len(self._by_age) > 1 and self.nbytes + self._bytes_kept_alive(newest) > limit:
            self.evict(next(variant for variant in self._by_age if variant is not newest))
        if newest.graph is None or self.nbytes <= limit:
            return True
        # A pool shrinks only when its last graph goes. In a fresh one, this graph may fit.
        self.drop_graph(newest)
        return had_company

    def clear(self) -> None:
        self._wait_for_replays()
        self._by_key.clear()
        self._by_age.clear()
        self._waste = 0

    def _bytes_kept_alive(self, newest: Variant) -> int:
        """Weights and caches that only older variants use: the program may well have dropped them."""
        sizes = {}
        for variant in self._by_age:
            for address in variant.storages.keys() - newest.storages.keys():
                sizes[address] = variant.storages[address].nbytes()
        return sum(sizes.values())

    def evict(self, variant: Variant) -> None:
        self.drop_graph(variant)
        del self._by_age[variant]
        self._by_key[variant.key].remove(variant)
        if not self._by_key[variant.key]:
            del self._by_key[variant.key]

    def evict_uncaptured(self, key: Hashable) -> bool:
        """True if there were any."""
        found = [it for it in self.variants(key) if it.graph is None]
        for variant in found:
            self.evict(variant)
        return bool(found)

    def drop_graph(self, variant: Variant) -> None:
        if variant.graph is not None:
            self._wait_for_replays()
            variant.graph = None
            self.evictions += 1
            self._waste = max(self._waste - 1, 0) if variant.replays else min(self._waste + 1, 2 * _THRASHING)

    def _wait_for_replays(self) -> None:
        """Freed buffers return to the stream that made them, which knows nothing of the last replay's."""
        for backend in self._backends.values():
            backend.wait()
