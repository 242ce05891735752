"""Decides whether a call that has no graph is worth the cost of observing and capturing it."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Sequence
from itertools import zip_longest

from graphsafe.runtime.call import Call
from graphsafe.runtime.report import Fallback
from graphsafe.runtime.source import Location

_MAX_KEYS = 1024
_NEW_STATES, _HABITS = 16, 8  # Observations in a row that led to no graph, before they are spaced out.
_NEW_VALUES, _NEW_SHAPES, _NEW_KEYS_IF_STRICT = 16, 64, 256  # Keys in a row that have not come again.
_SIGHTINGS = 4  # While the cache thrashes: how often a key must come while the oldest graph lies idle.


class Misses:
    """The calls with one key since it last got a graph."""

    def __init__(self, key: Hashable, ignored: frozenset[str]) -> None:
        self.key = key
        self.ignored = ignored  # The attributes that its guards should leave to eager sections.
        self.observations = 0
        self.sightings: deque[int] = deque(maxlen=_SIGHTINGS)
        self.side_effects: list[Fallback] = []
        self.changing: str | None = None
        self.retried = False
        self.new_gradients = 0  # Observations in a row that found other `.grad` tensors.

    def out_of_patience(self) -> bool:
        self.observations += 1
        patience = _HABITS if self.side_effects else _NEW_STATES
        return self.observations > patience and self.observations.bit_count() != 1


class Admission:
    def __init__(self, names: Sequence[str], home: Location, *, strict: bool) -> None:
        self._names, self._home, self._strict = names, home, strict
        self._misses: dict[Hashable, Misses] = {}
        self._new_keys = 0
        self._described: list[tuple[str, object]] = []
        self.changing = "the key"  # How the last new key differed from the one before it.
        self.never_repeats: Fallback | None = None  # Withdrawn as soon as a key does.
        self.ignored: frozenset[str] = frozenset()

    def note(self, key: Hashable, call: Call, clock: int, *, known: bool) -> Misses:
        misses = self._misses.pop(key, None)
        if misses or known:
            self._new_keys, self.never_repeats = 0, None
        else:
            self._note_new_key(call)
        if len(self._misses) >= _MAX_KEYS:
            del self._misses[next(iter(self._misses))]
        misses = self._misses[key] = misses or Misses(key, self.ignored)
        misses.sightings.append(clock)
        return misses

    def crowded_out(self, misses: Misses, oldest_use: int | None) -> Fallback | None:
        if oldest_use is None or (len(misses.sightings) == _SIGHTINGS and misses.sightings[0] > oldest_use):
            return None
        reason = f"{self.changing} takes more values than the cache has room for, so rare ones get no graph"
        return Fallback("H27", reason, *self._home)

    def forget(self, key: Hashable) -> None:
        self._misses.pop(key, None)

    def clear(self) -> None:
        self._misses.clear()
        self._new_keys = 0

    def _note_new_key(self, call: Call) -> None:
        described, before = list(call.described(self._names)), self._described
        pairs = zip_longest(described, before)
        found = next(
            ((new or old)[0] for new, old in pairs if new != old), "the result of key=, or a torch mode,"
        )
        self._described, self.changing = described, found
        self._new_keys += 1
        of_shape = found.startswith("the shape")
        if self._new_keys > (
            _NEW_KEYS_IF_STRICT if self._strict else _NEW_SHAPES if of_shape else _NEW_VALUES
        ):
            remedy = "pad it with buckets=, or keep it in a tensor of fixed size" if of_shape else ""
            reason = f"{found} is different in every call"
            self.never_repeats = Fallback("H27" if of_shape else "H9", reason, *self._home, remedy)
