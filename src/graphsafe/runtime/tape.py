"""A log of operator calls that can be run again without the Python that made them.

Tensors are logged as a place in a numbered buffer, so views cost nothing and aliasing is exact.
A buffer is internal if a logged operator made it; the log never keeps those alive.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from graphsafe.runtime import private
from graphsafe.runtime.collectives import with_weak_groups
from graphsafe.runtime.flags import Switches
from graphsafe.runtime.memory import Layout, allocate_like, as_bytes, copies_of, copy_values
from graphsafe.runtime.operators import LIFT, Routine, draws, tensors_in, written_tensors
from graphsafe.runtime.source import Location
from graphsafe.runtime.structure import constant


@dataclass(frozen=True, slots=True)
class Place:
    """A tensor's place in a buffer. External buffers have negative numbers."""

    buffer: int
    layout: Layout
    offset: int
    written: bool = False
    requires_grad: bool = False  # Even without gradients, some operators choose their kernel by it.


class Literal:
    """The value of a host tensor that follows from Python values alone, which the key and guards fix."""

    def __init__(self, tensor: torch.Tensor) -> None:
        with private.unseen_by_modes():
            (self.tensor,) = allocate_like([tensor], ())
            as_bytes(self.tensor.untyped_storage()).zero_()  # Any gaps are compared too.
            copy_values(self.tensor, tensor)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Literal)
            and Layout.of(self.tensor) == Layout.of(other.tensor)
            and torch.equal(*(as_bytes(it.tensor.untyped_storage()) for it in (self, other)))
        )

    def __repr__(self) -> str:
        return repr(self.tensor.tolist()) if self.tensor.numel() < 8 else str(Layout.of(self.tensor))


class _FromData(Routine):
    def __call__(self, value: torch.Tensor) -> torch.Tensor:
        return value.clone() if value.is_contiguous() else copies_of([value], ())[0]

    def __str__(self) -> str:
        return "a tensor built from Python data"


FROM_DATA = _FromData()


@dataclass(slots=True)
class Operation:
    operator: Any  # One of torch's, or a Routine.
    args: list[Any]
    kwargs: dict[str, Any]
    location: Location
    made: tuple[tuple[int, Place], ...] = ()  # New buffers, by their index among the result's tensors.
    constant: bool = False  # It runs on the host, and has the same result in every call.
    switches: Switches | None = None  # The flags that the function had set round it.

    def places(self) -> list[Place]:
        return places_in([*self.args, *self.kwargs.values()])

    def signature(self, *, with_buffers: bool) -> object:
        """Equal for the same work. It leaves out where external buffers lie: inputs move."""
        values = _signature([*self.args, *self.kwargs.values()], with_buffers)
        return self.operator, tuple(self.kwargs), values


def places_in(value: Any) -> list[Place]:
    found = []
    for item in value if type(value) is list else (value,):
        if type(item) is Place:
            found.append(item)
        elif type(item) is list:
            found += places_in(item)
    return found


def _signature(value: Any, with_buffers: bool) -> object:
    if type(value) is Place:
        return (
            (value.buffer, value.layout, value.offset) if with_buffers and value.buffer >= 0 else value.layout
        )
    if type(value) is list:
        return tuple([_signature(item, with_buffers) for item in value])
    return value if type(value) is Literal else constant(value) or type(value)


class Tape:
    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.externals: dict[int, torch.UntypedStorage] = {}
        self.written: set[int] = set()  # The addresses of the external storages that were written.
        # Not weak dictionaries: Python discards a Ctrl-C that lands in one of their callbacks.
        self._internals: list[weakref.ref[torch.UntypedStorage]] = []
        self._numbers: dict[int, int] = {}  # By id, which a later storage may reuse.
        self._constants: set[int] = set()

    @property
    def alive(self) -> dict[int, torch.UntypedStorage]:
        """The internal buffers that somebody still holds."""
        return {at: storage for at, held in enumerate(self._internals) if (storage := held()) is not None}

    def describe(
        self,
        operator: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        location: Location,
        written: Sequence[torch.Tensor] | None = None,
    ) -> Operation:
        """Log form of a call that is about to run. A routine says itself what it writes."""
        if operator is LIFT:
            return Operation(FROM_DATA, [Literal(args[0])], {}, location)
        changed = set(map(id, written_tensors(operator, args, kwargs) if written is None else written))
        folds = bool(self._constants) and operator.namespace == "aten" and _leaves_the_host(args, kwargs)
        named = {name: self._logged(value, changed, folds) for name, value in kwargs.items()}
        return Operation(
            operator, self._logged(with_weak_groups(operator, args), changed, folds), named, location
        )

    def append(self, operation: Operation, result: object) -> None:
        made = []
        for index, tensor in enumerate(tensors_in(result)):
            if self.buffer_of(tensor) is None:
                storage = tensor.untyped_storage()
                self._numbers[id(storage)] = len(self._internals)
                self._internals.append(weakref.ref(storage))
                made.append((index, self._place(tensor)))
        operation.made = tuple(made)
        self._follow_constants(operation)
        self.operations.append(operation)

    def add_results(self, tensors: Sequence[torch.Tensor]) -> None:
        """A result that no operator made or used is external too."""
        for tensor in tensors:
            if self.buffer_of(tensor) is None:
                self.add_external(tensor.untyped_storage())

    def add_external(self, storage: torch.UntypedStorage) -> None:
        self._numbers[id(storage)] = -1 - len(self.externals)
        self.externals[self._numbers[id(storage)]] = storage

    def buffer_of(self, tensor: torch.Tensor) -> int | None:
        return self._number_of(tensor.untyped_storage())

    def address_of(self, buffer: int) -> int:
        """Where a buffer that is in use lies now."""
        storage = self.externals[buffer] if buffer < 0 else self._internals[buffer]()
        assert storage is not None
        return storage.data_ptr()

    def _number_of(self, storage: torch.UntypedStorage) -> int | None:
        number = self._numbers.get(id(storage))
        return number if number is None or number < 0 or self._internals[number]() is storage else None

    def _follow_constants(self, operation: Operation) -> None:
        operator, places = operation.operator, operation.places()
        operation.constant = operator is FROM_DATA or (
            operator.namespace == "aten"
            and all(place.buffer in self._constants for place in places)
            and all(place.layout.device.type == "cpu" for _, place in operation.made)
            and not draws(operator)
        )
        if operation.constant:
            self._constants.update(place.buffer for _, place in operation.made)
        elif self._constants:
            changes = isinstance(operator, Routine)
            self._constants.difference_update(place.buffer for place in places if place.written or changes)

    def _logged(self, value: Any, written: Collection[int], folds: bool) -> Any:
        if isinstance(value, (list, tuple)):
            return [self._logged(item, written, folds) for item in value]
        if isinstance(value, torch.UntypedStorage):
            if self._number_of(value) is None:
                self.add_external(value)
            return None  # Only `set_` takes one, and a log of layouts has no need to run that.
        if not isinstance(value, torch.Tensor):
            return value
        storage, number = value.untyped_storage(), self.buffer_of(value)
        if number is None:
            self.add_external(storage)
        elif folds and number in self._constants and id(value) not in written:
            return Literal(value)
        if id(value) in written and self._numbers[id(storage)] < 0:
            self.written.add(storage.data_ptr())
        return self._place(value, id(value) in written)

    def _place(self, tensor: torch.Tensor, written: bool = False) -> Place:
        number = self._numbers[id(tensor.untyped_storage())]
        return Place(number, Layout.of(tensor), int(tensor.storage_offset()), written, tensor.requires_grad)


def _leaves_the_host(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    devices = [tensor.device for tensor in tensors_in([*args, *kwargs.values()])]
    return any(device and device.type == "cuda" for device in (*devices, kwargs.get("device")))
