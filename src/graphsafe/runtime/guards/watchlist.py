"""Proves in a few C loops that none of many containers, variables and tensors has been touched."""

from __future__ import annotations

import gc
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import reduce
from itertools import chain, repeat
from operator import iadd, is_
from typing import Any

import torch

from graphsafe.runtime import cpython, private
from graphsafe.runtime.structure import constant

MISSING = object()
_PLAIN = (dict, OrderedDict, list, set, deque)
_ADDRESS = torch.Tensor.data_ptr
_FEW = 32  # Up to this many objects are quicker to compare one by one.


class _Objects:
    """The very objects that were found in some places."""

    def __init__(self) -> None:
        self.seen: list[object] = []
        self._identities = b""

    def extend(self, objects: Iterable[object]) -> None:
        self.seen.extend(objects)
        self._identities = b""

    def are(self, now: list[Any]) -> bool:
        if len(self.seen) <= _FEW:
            return len(now) == len(self.seen) and all(map(is_, now, self.seen))
        self._identities = self._identities or cpython.identities(self.seen)
        return cpython.identities(now) == self._identities


class _Contents(_Objects):
    """Containers, and what they held."""

    def __init__(self) -> None:
        super().__init__()
        self.containers: list[Collection[object]] = []
        self._measured: list[Collection[object]] = []
        self._sizes: list[int] = []

    def add(self, *views: Collection[object]) -> None:
        """Those that are given together always have one size."""
        self.containers += views
        self._measured.append(views[0])
        self._sizes.append(len(views[0]))
        self.extend(chain(*views))

    def untouched(self) -> bool:
        return self._same_sizes() and self.are(reduce(iadd, self.containers, []))

    def pairs(self) -> Iterator[tuple[object, object]]:
        now = chain.from_iterable(self.containers) if self._same_sizes() else ()
        return zip(self.seen, now, strict=False)

    def _same_sizes(self) -> bool:
        return list(map(len, self._measured)) == self._sizes


class _Parts(_Objects):
    """Objects, and all that each shows the garbage collector, which asks them in one C loop."""

    def __init__(self) -> None:
        super().__init__()
        self.owners: list[object] = []

    def add(self, owner: object) -> None:
        self.owners.append(owner)
        self.extend(gc.get_referents(owner))

    def untouched(self) -> bool:
        return self.are(gc.get_referents(*self.owners))


class _Entries(_Objects):
    """Single keys of dictionaries, and what was found under each."""

    def __init__(self) -> None:
        super().__init__()
        self._spaces: list[dict[Any, object]] = []
        self._keys: list[object] = []

    def add(self, space: dict[Any, object], key: object, value: object) -> None:
        self._spaces.append(space)
        self._keys.append(key)
        self.extend((value,))

    def untouched(self) -> bool:
        return self.are(self.now())

    def now(self) -> list[object]:
        return [*map(dict.get, self._spaces, self._keys, repeat(MISSING))]


class _Versions:
    """Dictionaries have version numbers before Python 3.13. Contents count only when one has moved on."""

    def __init__(self, contents: _Contents | _Entries) -> None:
        self._contents = contents
        self._dicts: dict[int, Mapping[Any, object]] = {}
        self._versions: list[int] = []

    def add(self, mapping: Mapping[Any, object]) -> None:
        if private.dict_version and id(mapping) not in self._dicts:
            self._dicts[id(mapping)] = mapping
            self._versions.append(private.dict_version(mapping))

    def untouched(self) -> bool:
        if not self._dicts:
            return self._contents.untouched()
        if (versions := [*map(private.dict_version, self._dicts.values())]) != self._versions:
            if not self._contents.untouched():
                return False
            self._versions = versions
        return True


class Watchlist:
    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self._empty: list[Collection[object]] = []
        self._others, self._of_dicts = _Contents(), _Contents()
        self._entries, self._parts, self._cells = _Entries(), _Parts(), _Parts()
        self._dicts, self._spaces = _Versions(self._of_dicts), _Versions(self._entries)
        self._probes: list[tuple[Callable[[], object], object]] = []
        self._readings: list[tuple[Callable[[], object], object]] = []
        self._addresses: list[int] = []
        self._layouts: list[object] = []
        self._same_layouts: Callable[..., bool] | None = None

    def items(self, container: Collection[object]) -> None:
        if type(container) in _PLAIN and not container:
            self._empty.append(container)  # Most of a module's dictionaries are.
        else:
            self._others.add(container)

    def mapping(
        self, mapping: Mapping[Any, object], keys: Collection[object], values: Collection[object]
    ) -> None:
        if not keys:
            self.items(mapping if type(mapping) in _PLAIN else keys)
            return
        versioned = type(mapping) is dict  # An `OrderedDict` can change its order and keep its version.
        (self._of_dicts if versioned else self._others).add(keys, values)
        if versioned:
            self._dicts.add(mapping)

    def entry(self, space: dict[Any, object], key: object, value: object) -> None:
        self._entries.add(space, key, value)
        self._spaces.add(space)

    def parts(self, owner: object) -> None:
        """A function's code and defaults, a class's bases, or an instance's class, `__dict__` and slots."""
        self._parts.add(owner)

    def cell(self, cell: object) -> None:
        """One that is not empty."""
        self._cells.add(cell)

    def same_object(self, read: Callable[[], object]) -> object:
        self._probes.append((read, value := read()))
        return value

    def equal_value(self, read: Callable[[], object]) -> object:
        self._readings.append((read, value := read()))
        return value

    def tensor(self, tensor: torch.Tensor) -> None:
        self.tensors.append(tensor)
        self._addresses.append(tensor.data_ptr())
        self._layouts.append(_layout(tensor))
        self._same_layouts = None

    def untouched(self) -> bool:
        if not self._parts.untouched() or (self._cells.owners and not self._cells.untouched()):
            return False
        if (self._of_dicts.seen and not self._dicts.untouched()) or any(self._empty):
            return False
        if self._entries.seen and not self._spaces.untouched():
            return False
        if self._others.containers and not self._others.untouched():
            return False
        for read, value in self._probes:
            if read() is not value:
                return False
        for read, value in self._readings:
            if read() != value:
                return False
        return not self.tensors or self._tensors_untouched()

    def replaced_a_plain_value(self) -> bool:
        """True if one gave way to a different one, which needs no new walk to see."""
        cells = gc.get_referents(*self._cells.owners)
        pairs = chain(
            self._of_dicts.pairs(),
            self._others.pairs(),
            zip(self._entries.seen, self._entries.now(), strict=True),
            zip(self._cells.seen, cells if len(cells) == len(self._cells.seen) else (), strict=False),
            ((value, read()) for read, value in self._probes),
        )
        return any(old is not new and constant(old) not in (None, constant(new)) for old, new in pairs)

    def _tensors_untouched(self) -> bool:
        tensors = self.tensors
        if list(map(_ADDRESS, tensors)) != self._addresses:
            return False
        if self._same_layouts and self._same_layouts(*tensors):
            return True
        if list(map(_layout, tensors)) != self._layouts:
            return False
        self._same_layouts = private.layout_check(tensors)
        return True


def _layout(tensor: torch.Tensor) -> object:
    return type(tensor), tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad
