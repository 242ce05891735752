"""Keeps dead buffers from being reused until their branch is joined, within a budget.

Nothing here bears on safety. Plans are made from real addresses, so reuse that comes too soon is
one more dependency, and costs only parallelism.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from heapq import heappop, heappush
from itertools import accumulate, count
from typing import NamedTuple

from torch import UntypedStorage as Storage

from graphsafe.runtime.parallel.plan import Plan
from graphsafe.runtime.tape import Operation

_LIMIT = 1.5  # Times the serial graph's memory.
_PACKING = 0.85  # The share of a pool that blocks of mixed sizes can be counted on to fill.
# torch's allocator has two pools, and cuts all but the largest blocks from segments of these sizes.
_SMALL_BLOCK, _SMALL_SEGMENT, _SHARED_BLOCK, _LARGE_SEGMENT, _GRAIN = (
    1 << 20,
    2 << 20,
    10 << 20,
    20 << 20,
    512,
)


class _Size(NamedTuple):
    """What a block takes from each of the pools."""

    small: int
    large: int

    @staticmethod
    def of(nbytes: int) -> _Size:
        nbytes = max(_round_up(nbytes, _GRAIN), _GRAIN)
        if nbytes <= _SMALL_BLOCK:
            return _Size(_SMALL_SEGMENT // (_SMALL_SEGMENT // nbytes), 0)
        return _Size(0, _LARGE_SEGMENT // (_LARGE_SEGMENT // nbytes) if nbytes < _SHARED_BLOCK else nbytes)

    def plus(self, other: _Size, sign: int = 1) -> _Size:
        return _Size(self.small + sign * other.small, self.large + sign * other.large)

    def at_least(self, other: _Size) -> _Size:
        return _Size(max(self.small, other.small), max(self.large, other.large))


_NOTHING = _Size(0, 0)


class Quarantine:
    """`plan` is the one that the trace would get if no memory were reused, for the operations `planned`."""

    def __init__(self, operations: Sequence[Operation], planned: Sequence[int], plan: Plan) -> None:
        heights = dict(zip(planned, _heights(plan), strict=True))
        self._heights = [heights.get(index, 0) for index in range(len(operations))]
        # A buffer is joined once all that is left to do lies nearer to the end than any of its users.
        self._horizons = [*accumulate(reversed(self._heights), max)][::-1]
        self._fates: dict[tuple[int, int], tuple[int, int]] = {}  # Its last user, and its lowest.
        self._shares = self._has_own_segments = False  # The kinds of block that the large pool has.
        self._live = self._follow_buffers(operations, heights)
        self._serial = _Size(*map(max, zip(_NOTHING, *self._live, strict=True)))
        self._workspaces, self._held, self._scratch, self._most = 0, _NOTHING, _NOTHING, _NOTHING
        self._dying = defaultdict[int, list[tuple[Storage, int]]](list)
        self._dead = OrderedDict[int, tuple[Storage, _Size]]()
        self._joins: list[tuple[int, int]] = []
        self._keys = count()

    def before(self, index: int) -> None:
        """Let go of what is joined, and of the oldest of the rest until the operation has room."""
        while self._joins and -self._joins[0][0] > self._horizons[index]:
            self._release(heappop(self._joins)[1])
        needed = self._live[index].plus(self._scratch)
        while self._dead and not self._fits(needed.plus(self._held)):
            self._release(next(iter(self._dead)))
        self._most = self._most.at_least(needed.plus(self._held))

    def after(self, index: int, results: Mapping[int, Storage]) -> None:
        """`results` are its new storages, by their positions among its tensors."""
        for position, storage in results.items():
            if fate := self._fates.get((index, position)):
                self._dying[fate[0]].append((storage, fate[1]))
        for storage, height in self._dying.pop(index, ()):
            self._hold(storage, height)

    def plug(self, index: int, temporaries: Sequence[int], allocate: Callable[[int], Storage]) -> None:
        """An operator frees its temporaries itself. Asking for the same sizes gets the same blocks back."""
        scratch = _NOTHING
        for nbytes in temporaries:
            scratch = scratch.plus(self._size_of(nbytes))
        self._scratch = self._scratch.at_least(scratch)
        self._serial = self._serial.at_least(self._live[index].plus(scratch))
        if index + 1 < len(self._horizons) and self._heights[index] <= self._horizons[index + 1]:
            for nbytes in temporaries:
                if self._fits(self._live[index].plus(self._held).plus(_Size.of(nbytes))):
                    self._hold(allocate(nbytes), self._heights[index])

    def note_workspaces(self, nbytes: int) -> None:
        """The serial graph has these too."""
        self._workspaces += nbytes

    def release_all(self) -> None:
        self._dying.clear()
        self._dead.clear()
        self._joins.clear()
        self._held = _NOTHING

    def _fits(self, wanted: _Size) -> bool:
        """Pools never shrink, so each counts at the most that it ever held."""
        serial, most = self._serial, self._most.at_least(wanted)
        small = _round_up(serial.small, _SMALL_SEGMENT)
        large = serial.large if self._has_own_segments else _round_up(serial.large, _LARGE_SEGMENT)
        limit = _LIMIT * (small + large + self._workspaces)
        if most.small > serial.small:
            small = _round_up(int(most.small / _PACKING), _SMALL_SEGMENT)
        if most.large > serial.large:
            large = _round_up(int(most.large / _PACKING), _LARGE_SEGMENT) if self._shares else most.large
        return small + large + self._workspaces <= limit

    def _size_of(self, nbytes: int) -> _Size:
        self._shares |= _SMALL_BLOCK < nbytes < _SHARED_BLOCK
        self._has_own_segments |= nbytes >= _SHARED_BLOCK
        return _Size.of(nbytes)

    def _hold(self, storage: Storage, height: int) -> None:
        key, size = next(self._keys), _Size.of(storage.nbytes())
        self._dead[key], self._held = (storage, size), self._held.plus(size)
        heappush(self._joins, (-height, key))

    def _release(self, key: int) -> None:
        if found := self._dead.pop(key, None):
            self._held = self._held.plus(found[1], -1)

    def _follow_buffers(self, operations: Sequence[Operation], heights: dict[int, int]) -> list[_Size]:
        """What the serial graph needs during each operation, at the least."""
        users = defaultdict[int, list[int]](list)
        for index, operation in enumerate(operations):
            for place in (*operation.places(), *(place for _, place in operation.made)):
                users[place.buffer].append(index)
        changes = [_NOTHING] * (len(operations) + 1)
        for index, operation in enumerate(operations):
            for position, place in operation.made:
                own, nbytes = users[place.buffer], place.layout.span_bytes
                if place.layout.device.type != "cpu" and nbytes:
                    lowest = min((heights[it] for it in own if it in heights), default=len(operations))
                    self._fates[index, position] = own[-1], lowest
                    size = self._size_of(nbytes)
                    changes[index] = changes[index].plus(size)
                    changes[own[-1] + 1] = changes[own[-1] + 1].plus(size, -1)
        return [*accumulate(changes, _Size.plus)]


def _heights(plan: Plan) -> list[int]:
    """For each task, the length of the longest chain that begins with it."""
    heights = [1] * len(plan.after)
    for task in reversed(range(len(heights))):
        for earlier in plan.after[task]:
            heights[earlier] = max(heights[earlier], heights[task] + 1)
    return heights


def _round_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit
