"""What operators allocate behind the dispatcher's back, from the history of torch's allocator."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

from graphsafe.runtime import private
from graphsafe.runtime.parallel.schedule import NoPlanError


class Block(NamedTuple):
    address: int
    nbytes: int


class Allocations:
    """Reading the history is slow, so it is read only when the allocator's count shows a surprise."""

    def __init__(self, device: int, pool: Any) -> None:
        if private.records_memory_history():
            raise NoPlanError("the allocator's history, which shows temporaries, is being recorded by others")
        self._device, self._pool = device, pool
        self._at_start = self._explained = 0

    def restart(self) -> None:
        """Begin to record, and disregard all so far."""
        private.restart_memory_history()
        self._at_start = self._explained = private.allocation_count(self._device)

    def hidden(self, results: Collection[int]) -> tuple[list[Block], list[Block]]:
        """Since the last call, but for `results`: the blocks that were freed again, and the rest."""
        before, self._explained = self._explained, private.allocation_count(self._device)
        if self._explained - before == len(results):
            return [], []
        segments, history = private.memory_history(self._device, self._pool)
        allocated = [at for at, (action, _, _) in enumerate(history) if action == "alloc"]
        if len(allocated) < self._explained - self._at_start:
            raise NoPlanError("the allocator's history was cleared during the capture")
        freed, kept = list[Block](), dict[int, Block]()
        for action, address, nbytes in history[allocated[before - self._at_start] :]:
            if action == "alloc" and any(address in segment for segment in segments):
                kept[address] = Block(address, nbytes)
            elif action == "free_requested" and address in kept:
                freed.append(kept.pop(address))
        self.restart()
        return freed, [block for address, block in kept.items() if address not in results]

    def close(self) -> None:
        private.stop_memory_history()
