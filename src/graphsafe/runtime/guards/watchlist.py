"""Proves in a few C loops that none of many containers, variables and tensors has been touched."""

from __future__ import annotations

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

    def are(self, now: Iterable[object]) -> bool:
        """Given as many as were found."""
        if len(self.seen) <= _FEW:
            return all(map(is_, now, self.seen))
        self._identities = self._identities or cpython.identities(self.seen)
        return cpython.identities(now) == self._identities


class _Contents(_Objects):
    """Containers, and what they held."""

    def __init__(self) -> None:
        super().__init__()
        self.containers: list[Collection[object]] = []
        self._sizes: list[int] = []

    def add(self, container: Collection[object]) -> None:
        self.containers.append(container)
        self._sizes.append(len(container))
        self.extend(container)

    def untouched(self) -> bool:
        return self._same_sizes() and self.are(reduce(iadd, self.containers, []))

    def pairs(self) -> Iterator[tuple[object, object]]:
        now = chain.from_iterable(self.containers) if self._same_sizes() else ()
        return zip(self.seen, now, strict=False)

    def _same_sizes(self) -> bool:
        return list(map(len, self.containers)) == self._sizes


class _Lookups(_Objects):
    """Owners and names, and what `look_up` found under each."""

    def __init__(self, look_up: Callable[[Any, Any, object], object]) -> None:
        super().__init__()
        self._look_up = look_up
        self._owners: list[object] = []
        self._names: list[object] = []

    def add(self, owner: object, name: object, value: object) -> None:
        self._owners.append(owner)
        self._names.append(name)
        self.extend((value,))

    def untouched(self) -> bool:
        return self.are(self._now())

    def pairs(self) -> Iterator[tuple[object, object]]:
        return zip(self.seen, self._now(), strict=True)

    def _now(self) -> Iterator[object]:
        return map(self._look_up, self._owners, self._names, repeat(MISSING))


class _Versions:
    """Dictionaries have version numbers before Python 3.13. Their contents count only when one has moved on."""

    def __init__(self, contents: _Contents | _Lookups) -> None:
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
        self._entries, self._attributes = _Lookups(dict.get), _Lookups(getattr)
        self._dicts, self._spaces = _Versions(self._of_dicts), _Versions(self._entries)
        self._instances: list[object] = []
        self._classes = _Objects()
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
        for view in (keys, values):
            (self._of_dicts if versioned else self._others).add(view)
        if versioned:
            self._dicts.add(mapping)

    def entry(self, space: dict[Any, object], key: object, value: object) -> None:
        self._entries.add(space, key, value)
        self._spaces.add(space)

    def attribute(self, owner: object, name: str) -> None:
        """Looking it up must run no Python."""
        self._attributes.add(owner, name, getattr(owner, name, MISSING))

    def class_of(self, instance: object) -> None:
        self._instances.append(instance)
        self._classes.extend((type(instance),))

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
        if self._instances and not self._classes.are(map(type, self._instances)):
            return False  # First, since another class may run Python for the lookups below.
        if self._attributes.seen and not self._attributes.untouched():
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
        pairs = chain(
            self._of_dicts.pairs(),
            self._others.pairs(),
            self._entries.pairs(),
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
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad
