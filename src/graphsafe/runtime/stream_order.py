"""Follows the CUDA streams that a function uses itself, and finds what a graph could not keep in order."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from graphsafe.runtime.report import Fallback
from graphsafe.runtime.source import Location

Clock = dict[Hashable, int]  # For each stream, how many of its operations are known to be over.


class Access(NamedTuple):
    buffer: int
    start: int
    end: int
    writes: bool


class StreamOrder:
    """`home` is the stream that the function was called on. Others take part once they wait for it."""

    def __init__(self, home: Hashable) -> None:
        self._home = home
        self._clocks: dict[Hashable, Clock] = {home: {}}
        self._events: dict[int, tuple[object, Clock | None]] = {}
        self._forks: dict[Hashable, Location] = {}
        self._accesses: dict[int, list[tuple[Access, Hashable, int, Location]]] = {}

    @property
    def forked(self) -> bool:
        """True from the first event on, since any may be where a branch begins."""
        return bool(self._events)

    def record(self, event: object, stream: Hashable) -> None:
        clock = self._clocks.get(stream)
        self._events[id(event)] = event, None if clock is None else dict(clock)

    def wait(self, event: object, stream: Hashable, location: Location) -> Fallback | None:
        _, reached = self._events.get(id(event), (None, None))
        if reached is None:
            outside = Fallback("H7", "a stream waits for work that is not part of the call", *location)
            return outside if stream in self._clocks else None
        if stream not in self._clocks:
            self._clocks[stream], self._forks[stream] = {stream: 1}, location
        clock = self._clocks[stream]
        clock.update({other: max(count, clock.get(other, 0)) for other, count in reached.items()})
        return None

    def run(self, stream: Hashable, accesses: Iterable[Access], location: Location) -> Fallback | None:
        clock = self._clocks.get(stream)
        if clock is None:
            return Fallback("H7", "this runs on a stream that has not waited for the caller's", *location)
        count = clock[stream] = clock.get(stream, 0) + 1
        found = None
        for access in accesses if self.forked else ():
            earlier = self._accesses.setdefault(access.buffer, [])
            for other, where, when, line in earlier:
                meet = access.start < other.end and other.start < access.end
                if meet and (access.writes or other.writes) and when > clock.get(where, 0):
                    reason = f"this and {line.file}:{line.line} race for the same memory on two streams"
                    found = Fallback("H21", reason, *location)
            earlier.append((access, stream, count, location))
        return found

    def unjoined(self) -> Iterator[Fallback]:
        for stream, fork in self._forks.items():
            if self._clocks[stream][stream] > self._clocks[self._home].get(stream, 0):
                yield Fallback("H7", "the stream that is forked here is not joined again", *fork)
