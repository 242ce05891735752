"""Proves in a few C loops that none of many containers, variables and tensors has been touched."""

from __future__ import annotations

import ctypes
import gc
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import chain, repeat
from typing import Any

import torch

from graphsafe.runtime import private
from graphsafe.runtime.structure import constant

MISSING = object()
_PLAIN = (dict, OrderedDict, list, set, deque)
_WORD = ctypes.sizeof(ctypes.c_void_p)
_ITEMS_AT = list.__basicsize__ - 2 * _WORD  # A list ends in its array of items, and that array's capacity.
_ADDRESS = torch.Tensor.data_ptr


class Watchlist:
    """It holds every value that it saw, so an equal address means the same object."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self._empty: list[Collection[object]] = []
        self._sized: list[Collection[object]] = []
        self._sizes: list[int] = []
        self._dicts: list[Mapping[Any, object]] = []
        self._iterables: list[Collection[object]] = []
        self._spaces: list[dict[str, object]] = []
        self._names: list[str] = []
        self._seen: tuple[list[object], ...] = ([], [], [])  # In dictionaries, in iterables, and by name.
        self._pointers: bytes | None = None
        self._probes: list[tuple[Callable[[], object], object]] = []
        self._readings: list[tuple[Callable[[], object], object]] = []
        self._addresses: list[int] = []
        self._layouts: list[object] = []
        self._same_layouts: Callable[..., bool] | None = None

    def items(self, container: Collection[object]) -> None:
        if type(container) in _PLAIN and not container:
            self._empty.append(container)  # Most of a module's dictionaries are.
        else:
            self._add(container, self._iterables, self._seen[1], container)

    def values(self, mapping: Mapping[Any, object], view: Collection[object]) -> None:
        # The collector lists a dictionary's values several times faster than iteration does.
        found = gc.get_referents(mapping) if type(mapping) is dict else []
        if found and len(found) >= len(view):
            self._add(mapping, self._dicts, self._seen[0], found)
        else:
            self.items(view if view else mapping)

    def name(self, space: dict[str, object], name: str) -> None:
        self._spaces.append(space)
        self._names.append(name)
        self._seen[2].append(space.get(name, MISSING))
        self._pointers = None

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
        if any(self._empty) or list(map(len, self._sized)) != self._sizes:
            return False
        if self._pointers is None:
            self._pointers = _pointers([*chain(*self._seen)])
        if _pointers(self._now()) != self._pointers:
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
        if list(map(len, self._sized)) != self._sizes:
            return False
        pairs: Iterator[tuple[object, object]] = chain(
            zip(chain(*self._seen), self._now(), strict=False),
            ((value, read()) for read, value in self._probes),
        )
        return any(old is not new and constant(old) not in (None, constant(new)) for old, new in pairs)

    def _add(self, container: Any, kind: list[Any], seen: list[object], contents: Collection[object]) -> None:
        kind.append(container)
        seen.extend(contents)
        self._sized.append(container)
        self._sizes.append(len(container))
        self._pointers = None

    def _now(self) -> list[object]:
        values = gc.get_referents(*self._dicts)
        values += chain.from_iterable(self._iterables)
        values += map(dict.get, self._spaces, self._names, repeat(MISSING))
        return values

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


def _pointers(values: list[object]) -> bytes:
    """The addresses of the items, which compare many times faster than `is` in a loop."""
    if not values:
        return b""
    return ctypes.string_at(ctypes.c_size_t.from_address(id(values) + _ITEMS_AT).value, len(values) * _WORD)


def _layout(tensor: torch.Tensor) -> object:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad
