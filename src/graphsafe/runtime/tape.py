"""A log of operator calls that can be run again without the Python that made them.

Tensors are logged as a place in a numbered buffer, so views cost nothing and aliasing is exact.
A buffer is internal if a logged operator made it; the log never keeps those alive.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from graphsafe.runtime import private
from graphsafe.runtime.memory import Layout, as_bytes
from graphsafe.runtime.operators import changes_only_layout, tensors_in, written_tensors
from graphsafe.runtime.report import Fallback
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


@dataclass(slots=True)
class Operation:
    operator: private.Operator
    args: list[Any]
    kwargs: dict[str, Any]
    location: Location
    made: tuple[tuple[int, Place], ...] = ()  # New buffers, by their index among the result's tensors.

    def places(self) -> Iterator[Place]:
        for value in (*self.args, *self.kwargs.values()):
            yield from (item for item in (value if type(value) is list else (value,)) if type(item) is Place)

    def signature(self) -> object:
        """Equal for the same work. It leaves out where external buffers lie: inputs move."""
        return self.operator, _signature(self.args), tuple(self.kwargs), _signature([*self.kwargs.values()])


def _signature(value: Any) -> object:
    if type(value) is Place:
        return value.layout if value.buffer < 0 else (value.buffer, value.layout, value.offset)
    if type(value) is list:
        return tuple(map(_signature, value))
    if isinstance(value, torch.Generator):
        return private.generator_identity(value)
    return constant(value) or type(value)


class Tape:
    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.externals: dict[int, torch.UntypedStorage] = {}
        self.written: set[int] = set()  # The addresses of the external storages that were written.
        # Not weak dictionaries: Python discards a Ctrl-C that lands in one of their callbacks.
        self._internals: list[weakref.ref[torch.UntypedStorage]] = []
        self._numbers: dict[int, int] = {}  # By id, which a later storage may reuse.

    @property
    def alive(self) -> dict[int, torch.UntypedStorage]:
        """The internal buffers that somebody still holds."""
        return {at: storage for at, held in enumerate(self._internals) if (storage := held()) is not None}

    def describe(
        self, operator: private.Operator, args: Sequence[Any], kwargs: Mapping[str, Any], location: Location
    ) -> Operation:
        """Log form of a call that is about to run."""
        written = {id(tensor) for tensor in written_tensors(operator, args, kwargs)}
        named = {name: self._logged(value, written) for name, value in kwargs.items()}
        return Operation(operator, self._logged(args, written), named, location)

    def append(self, operation: Operation, result: object) -> None:
        made = []
        for index, tensor in enumerate(tensors_in(result)):
            if self.buffer_of(tensor) is None:
                storage = tensor.untyped_storage()
                self._numbers[id(storage)] = len(self._internals)
                self._internals.append(weakref.ref(storage))
                made.append((index, self._place(tensor)))
        operation.made = tuple(made)
        self.operations.append(operation)

    def buffer_of(self, tensor: torch.Tensor) -> int | None:
        storage = tensor.untyped_storage()
        number = self._numbers.get(id(storage))
        return number if number is None or number < 0 or self._internals[number]() is storage else None

    def _logged(self, value: Any, written: Collection[int]) -> Any:
        if isinstance(value, (list, tuple)):
            return [self._logged(item, written) for item in value]
        if not isinstance(value, torch.Tensor):
            return value
        storage = value.untyped_storage()
        if self.buffer_of(value) is None:
            self._numbers[id(storage)] = -1 - len(self.externals)
            self.externals[self._numbers[id(storage)]] = storage
        if id(value) in written and self._numbers[id(storage)] < 0:
            self.written.add(storage.data_ptr())
        return self._place(value, id(value) in written)

    def _place(self, tensor: torch.Tensor, written: bool = False) -> Place:
        number = self._numbers[id(tensor.untyped_storage())]
        return Place(number, Layout.of(tensor), int(tensor.storage_offset()), written, tensor.requires_grad)


Buffers = dict[int, torch.Tensor]


@dataclass(slots=True)
class _Step:
    operation: Operation
    args: list[Any]
    kwargs: dict[str, Any]
    late: list[tuple[int | str, Callable[[Buffers], Any]]]  # The arguments that are intermediate results.
    dead: list[int]


class Player:
    """Runs a tape on its external buffers, and leaves the chosen internal ones in fixed storages."""

    def __init__(self, tape: Tape, results: Mapping[int, torch.UntypedStorage]) -> None:
        self._externals, self._results = tape.externals, dict(results)
        self._as_made: dict[int, Place] = {}
        self._steps = [
            self._step(operation)
            for operation in tape.operations
            if not changes_only_layout(operation.operator, made_any=bool(operation.made))
        ]
        self._free_after_last_use(self._results)

    def replay(self) -> None:
        buffers: Buffers = {}
        # The log is already cast, and may write inference tensors whatever the caller's mode.
        with torch.inference_mode(), private.without_autocast():
            for step in self._steps:
                self._run(step, buffers)
                for number in step.dead:
                    del buffers[number]
            for number, storage in self._results.items():
                as_bytes(storage).copy_(as_bytes(buffers[number].untyped_storage()))

    @staticmethod
    def _run(step: _Step, buffers: Buffers) -> None:
        args, kwargs = step.args.copy(), step.kwargs.copy()
        for where, fetch in step.late:
            if isinstance(where, int):
                args[where] = fetch(buffers)
            else:
                kwargs[where] = fetch(buffers)
        operation = step.operation
        result = operation.operator(*args, **kwargs)
        if operation.made:
            tensors = tensors_in(result)
            for index, place in operation.made:
                buffers[place.buffer] = tensors[index]
                if tensors[index].shape != place.layout.shape:
                    reason = f"{operation.operator} returned a shape that depends on its data"
                    raise Fallback("H1", reason, *operation.location).error()

    def _step(self, operation: Operation) -> _Step:
        late = []

        def bind(where: int | str, value: Any) -> Any:
            items = value if type(value) is list else (value,)
            if any(type(item) is Place and item.buffer >= 0 for item in items):
                late.append((where, self._fetcher(value)))
                return None
            return self._fetcher(value)({})

        args = [bind(position, value) for position, value in enumerate(operation.args)]
        kwargs = {name: bind(name, value) for name, value in operation.kwargs.items()}
        self._as_made.update((place.buffer, place) for _, place in operation.made)
        return _Step(operation, args, kwargs, late, [])

    def _fetcher(self, value: Any) -> Callable[[Buffers], Any]:
        if type(value) is list:
            fetchers = [self._fetcher(item) for item in value]
            return lambda buffers: [fetch(buffers) for fetch in fetchers]
        if type(value) is not Place:
            return lambda _: value
        number, layout, offset = value.buffer, value.layout, value.offset
        if number < 0:
            view = layout.view(self._externals[number], offset).requires_grad_(value.requires_grad)
            return lambda _: view
        made = self._as_made[number]
        if value == made:  # Never true for a written tensor, which its operator might resize.
            return lambda buffers: buffers[number]
        if layout._replace(shape=made.layout.shape, strides=made.layout.strides) == made.layout:
            return lambda buffers: buffers[number].as_strided(layout.shape, layout.strides, offset)
        return lambda buffers: layout.view(buffers[number].untyped_storage(), offset)

    def _free_after_last_use(self, kept: Collection[int]) -> None:
        seen = set(kept)
        for step in reversed(self._steps):
            for place in (*step.operation.places(), *(place for _, place in step.operation.made)):
                if place.buffer >= 0 and place.buffer not in seen:
                    seen.add(place.buffer)
                    step.dead.append(place.buffer)
