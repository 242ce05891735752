"""How much memory a parallel graph may take: a rough model of torch's allocator, for both graphs at once."""

from __future__ import annotations

from dataclasses import dataclass

_LIMIT = 1.5  # Times the serial graph's memory.
_PACKING = 0.85  # The share of a pool that blocks of mixed sizes can be counted on to fill.
# The allocator has two pools, and cuts all but the largest blocks from segments of a fixed size.
_GRAIN, _SMALL_BLOCK, _SMALL_SEGMENT = 512, 1 << 20, 2 << 20
_SHARED_BLOCK, _LARGE_SEGMENT = 10 << 20, 20 << 20


@dataclass(slots=True)
class Size:
    """Bytes in each of the pools. Never changed, but a frozen one takes three times as long to make."""

    small: int
    large: int

    def __add__(self, other: Size) -> Size:
        return Size(self.small + other.small, self.large + other.large)

    def __sub__(self, other: Size) -> Size:
        return Size(self.small - other.small, self.large - other.large)

    def at_least(self, other: Size) -> Size:
        return Size(max(self.small, other.small), max(self.large, other.large))


NOTHING = Size(0, 0)


class Budget:
    """Pools never shrink, so each counts at the most that it ever held."""

    def __init__(self) -> None:
        self._workspace_bytes = 0
        self._serial = self._parallel = NOTHING
        self._shares_segments = self._has_own_segments = False  # The kinds of block in the large pool.

    def size_of(self, nbytes: int) -> Size:
        """With its share of what is left over in its segment."""
        nbytes = _round_up(nbytes, _GRAIN)
        if nbytes <= _SMALL_BLOCK:
            return Size(nbytes and _SMALL_SEGMENT // (_SMALL_SEGMENT // nbytes), 0)
        if nbytes < _SHARED_BLOCK:
            self._shares_segments = True
            return Size(0, _LARGE_SEGMENT // (_LARGE_SEGMENT // nbytes))
        self._has_own_segments = True
        return Size(0, _round_up(nbytes, _SMALL_SEGMENT))

    def note(self, needed: Size, held: Size) -> None:
        """At some moment both graphs need the one, and the parallel graph holds the other too."""
        self._serial, self._parallel = self._serial.at_least(needed), self._parallel.at_least(needed + held)

    def note_workspaces(self, nbytes: int) -> None:
        """Those of one segment, which both graphs have. The next segment makes its own in the same memory."""
        self._workspace_bytes = max(self._workspace_bytes, nbytes)

    def allows(self, wanted: Size) -> bool:
        serial, most = self._serial, self._parallel.at_least(wanted)
        small = _round_up(serial.small, _SMALL_SEGMENT)
        large = serial.large if self._has_own_segments else _round_up(serial.large, _LARGE_SEGMENT)
        limit = _LIMIT * (small + large + self._workspace_bytes)
        if most.small > serial.small:
            small = _round_up(int(most.small / _PACKING), _SMALL_SEGMENT)
        if most.large > serial.large:
            packed = _round_up(int(most.large / _PACKING), _LARGE_SEGMENT)
            large = packed if self._shares_segments else most.large
        return small + large + self._workspace_bytes <= limit


def _round_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit
