"""For every byte, the latest tasks that wrote or read it."""

from __future__ import annotations

from bisect import bisect_left
from typing import NamedTuple

from graphsafe.runtime.parallel.plan import Access

_CROWD = 64


class _Comb(NamedTuple):
    """Of every `period` bytes, at most `width` are touched, from `phase` on. Columns of a matrix, say."""

    period: int
    phase: int
    width: int


class Ledger:
    """The address space in pieces. A stream runs in order, so a piece need only recall the last of each."""

    def __init__(self, streams: int) -> None:
        self._crowd = _CROWD + streams
        self._starts = [0]
        self._pieces: list[dict[tuple[int, bool, _Comb | None], int]] = [{}]

    def simplified(self, access: Access) -> Access:
        """Among very many earlier accesses, one that writes its whole span. That keeps planning linear."""
        first, last = self._span(access)
        if last - first > self._crowd or sum(map(len, self._pieces[first:last])) > self._crowd:
            return Access.of_block(access.start, access.end - access.start)
        return access

    def conflicts(self, access: Access) -> list[int]:
        first, last = self._span(access)
        comb = _comb_of(access)
        return [
            task
            for piece in self._pieces[first:last]
            for (_, wrote, other), task in piece.items()
            if (wrote or access.writes) and not (comb and other and _interleave(comb, other))
        ]

    def note(self, access: Access, task: int, stream: int) -> None:
        first, last = self._span(access)
        key = stream, access.writes, _comb_of(access)
        if access.writes and key[2] is None:  # Whoever comes later waits for this, and so for all before it.
            del self._starts[first + 1 : last]
            self._pieces[first:last] = [{key: task}]
        else:
            for piece in self._pieces[first:last]:
                piece[key] = task

    def _span(self, access: Access) -> tuple[int, int]:
        return self._piece_from(access.start), self._piece_from(access.end)

    def _piece_from(self, address: int) -> int:
        at = bisect_left(self._starts, address)
        if at == len(self._starts) or self._starts[at] != address:
            self._starts.insert(at, address)
            self._pieces.insert(at, dict(self._pieces[at - 1]))
        return at


def _comb_of(access: Access) -> _Comb | None:
    width = access.run
    for at, (count, stride) in enumerate(access.repeats):
        if width < stride and all(outer % stride == 0 for _, outer in access.repeats[at + 1 :]):
            return _Comb(stride, access.start % stride, width)
        width += (count - 1) * stride
    return None


def _interleave(one: _Comb, other: _Comb) -> bool:
    distance = (other.phase - one.phase) % one.period
    return one.period == other.period and one.width <= distance <= one.period - other.width
