"""The mirrors of one model, and which generation is using which."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from graphsafe.hf.mirror import Geometry, Mirror

_MAX_MIRRORS = 32
_ALWAYS_ROOM_FOR = 1 << 30
_TIMES_THE_LARGEST = 3  # A sequence that doubles its way up to a size leaves twice that behind.


class Pool:
    """Graphs are tied to their mirror, so `drop_graphs` is called when mirrors go."""

    def __init__(self, drop_graphs: Callable[[], None]) -> None:
        self._drop_graphs = drop_graphs
        self._lock = threading.Lock()
        self._mirrors: list[Mirror] = []
        self._taken: set[Mirror] = set()

    def take(self, geometry: Geometry, like: Any) -> Mirror:
        with self._lock:
            mirror = next(
                (it for it in self._mirrors if it.geometry == geometry and it not in self._taken), None
            )
            if mirror is None:
                self._make_room()
                self._mirrors.append(mirror := Mirror(geometry, like))
            self._taken.add(mirror)
            return mirror

    def give_back(self, mirror: Mirror) -> None:
        mirror.release()
        with self._lock:
            self._taken.discard(mirror)

    def clear(self) -> None:
        with self._lock:
            self._drop_idle()

    def _make_room(self) -> None:
        sizes = [mirror.nbytes for mirror in self._mirrors]
        if len(sizes) >= _MAX_MIRRORS or sum(sizes) > max(
            _ALWAYS_ROOM_FOR, _TIMES_THE_LARGEST * max(sizes, default=0)
        ):
            self._drop_idle()

    def _drop_idle(self) -> None:
        self._drop_graphs()
        self._mirrors = [mirror for mirror in self._mirrors if mirror in self._taken]
