"""Proves in a few C loops that none of many containers, variables and tensors has been touched."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import chain, repeat
from operator import is_
from typing import Any, cast

import torch

from graphsafe.runtime import private
from graphsafe.runtime.structure import constant

MISSING = object()
_PLAIN = (dict, OrderedDict, list, set, deque)
_ADDRESS = torch.Tensor.data_ptr


class _Contents:
    """Containers, and the very objects that they held."""

    def __init__(self) -> None:
        self.containers: list[Collection[object]] = []
        self._sizes: list[int] = []
        self._seen: list[object] = []

    def add(self, container: Collection[object]) -> None:
        self.containers.append(container)
        self._sizes.append(len(container))
        self._seen.extend(container)

    def untouched(self) -> bool:
        return self._same_sizes() and all(map(is_, chain.from_iterable(self.containers), self._seen))

    def pairs(self) -> Iterator[tuple[object, object]]:
        now = chain.from_iterable(self.containers) if self._same_sizes() else ()
        return zip(self._seen, now, strict=False)

    def _same_sizes(self) -> bool:
        return list(map(len, self.containers)) == self._sizes


class Watchlist:
    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self._empty: list[Collection[object]] = []
        self._others = _Contents()
        # Dictionaries have version numbers. Their contents are compared only when one has moved on.
        self._dicts: list[dict[Any, object]] = []
        self._versions: list[int] = []
        self._of_dicts = _Contents()
        self._spaces: list[dict[str, object]] = []
        self._names: list[str] = []
        self._named: list[object] = []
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
        versioned = private.dict_version is not None and type(mapping) is dict
        for view in (keys, values):
            (self._of_dicts if versioned else self._others).add(view)
        if versioned:
            self._dicts.append(cast(dict[Any, object], mapping))
            self._versions.append(private.dict_version(mapping))

    def name(self, space: dict[str, object], name: str) -> None:
        self._spaces.append(space)
        self._names.append(name)
        self._named.append(space.get(name, MISSING))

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
        if self._dicts and (versions := [*map(private.dict_version, self._dicts)]) != self._versions:
            if not self._of_dicts.untouched():
                return False
            self._versions = versions
        if any(self._empty) or (self._others.containers and not self._others.untouched()):
            return False
        if self._names and not all(map(is_, self._by_name(), self._named)):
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
            zip(self._named, self._by_name(), strict=True),
            ((value, read()) for read, value in self._probes),
        )
        return any(old is not new and constant(old) not in (None, constant(new)) for old, new in pairs)

    def _by_name(self) -> Iterator[object]:
        return map(dict.get, self._spaces, self._names, repeat(MISSING))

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
