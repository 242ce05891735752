"""Accounts for calls of `functools.lru_cache` functions, which run no Python when they find their result."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from types import FrameType
from typing import Any

import torch

from graphsafe.runtime import cpython
from graphsafe.runtime.guards.watchlist import MISSING
from graphsafe.runtime.report import Fallback
from graphsafe.runtime.source import user_line
from graphsafe.runtime.structure import constant
from graphsafe.runtime.tracing.listener import Listener
from graphsafe.runtime.tracing.reads import Reads


class Caches:
    """A hit is guarded by its entry. A miss is set-up, since the next call will hit."""

    def __init__(self, listener: Listener, reads: Reads) -> None:
        self.filling: int | None = None  # The id of the frame whose present call is such set-up.
        self._listener, self._reads = listener, reads
        self._fills: list[tuple[Any, Hashable, Fallback]] = []
        self._operations = 0  # How many had run when the latest fill began.
        self._evicting: set[tuple[int, Hashable]] = set()

    def on_call(self, frame: FrameType, cached: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """True if its function will run, and must be accounted for like any other."""
        state, info = self._reads.state, cached.cache_info()
        if state.number_of(cached) is None or info.maxsize == 0:
            return True
        key: Any = cpython.cache_key(cached, args, kwargs)
        try:
            is_hit = key in cpython.cache_entries(cached)
        except TypeError:
            return False  # The call will raise that too.
        comes_again = self.comes_again((*args, *kwargs.values()))
        if is_hit:
            if (id(cached), key) not in self._evicting:
                self._guard(cached, key)
            return False
        if comes_again and info.currsize == info.maxsize:  # If it is too small, every call misses alike.
            self._evicting.add((id(cached), key))
            state.guard_value(f"the cache of {cached.__name__}", id(cached), partial(_keys, cached))
            return True
        reason = f"it adds an entry to the cache of `{cached.__name__}`, which a replay would not do"
        effect = Fallback(
            "H12", reason, *user_line(frame), "give it arguments that come again, or drop the cache"
        )
        if not comes_again:
            self._listener.effect(effect)
            return True
        self._fills.append((cached, key, effect))
        self.filling, self._operations = id(frame), self._listener.operation_count
        return False

    def end_fill(self) -> None:
        if self.filling is not None and self._operations != self._listener.operation_count:
            self._listener.effect(self._fills[-1][2])
        self.filling = None

    def finish(self) -> None:
        """After a fill that gave a plain value and ran no operator, the next call is like this one."""
        self.end_fill()
        for cached, key, effect in self._fills:
            if constant(_entry(cached, key)):
                self._guard(cached, key)
            else:
                self._listener.effect(effect)

    def comes_again(self, value: Any) -> bool:
        """True if its hash will be the same in the next call, guarded if that rests on its identity."""
        if type(value) in (tuple, frozenset):
            return all([*map(self.comes_again, value)])
        if constant(value) or type(value).__hash__ not in (object.__hash__, torch.Tensor.__hash__):
            return True
        self._reads.identify(value)
        return self._reads.state.number_of(value) is not None or isinstance(value, type)

    def _guard(self, cached: Any, key: Hashable) -> None:
        path, state = f"{cached.__name__}()", self._reads.state
        if cached.cache_info().maxsize is None:
            state.guard_entry(path, cpython.cache_entries(cached), key, deep=True)
        else:
            state.guard_result(path, (id(cached), key), partial(_entry, cached, key))


def _entry(cached: Any, key: Hashable) -> object:
    return cpython.cache_entries(cached).get(key, MISSING)


def _keys(cached: Any) -> list[object]:
    return [*cpython.cache_entries(cached)]
