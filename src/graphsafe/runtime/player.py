"""Runs a tape again, without the Python that made it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from graphsafe.runtime import private
from graphsafe.runtime.collectives import run_logged
from graphsafe.runtime.memory import as_bytes
from graphsafe.runtime.operators import changes_only_layout, tensors_in
from graphsafe.runtime.report import Fallback
from graphsafe.runtime.tape import Literal, Operation, Place, places_in

if TYPE_CHECKING:
    from graphsafe.runtime.parallel.schedule import Schedule

Storages = Mapping[int, torch.UntypedStorage]
Buffers = dict[int, torch.Tensor]


@dataclass(slots=True)
class _Step:
    operation: Operation
    args: list[Any]
    kwargs: dict[str, Any]
    late: list[tuple[int | str, Callable[[Buffers], Any]]]  # The arguments that are intermediate results.
    buffers: set[int]
    dead: set[int]


class Player:
    """Runs operations on the `given` buffers, and leaves the `results` in fixed storages."""

    schedules: Sequence[Schedule] = ()

    def __init__(self, operations: Iterable[Operation], given: Storages, results: Storages) -> None:
        self._given, self._results = given, dict(results)
        self._as_made: dict[int, Place] = {}
        self._steps = [
            self._step(operation)
            for operation in operations
            if not changes_only_layout(operation.operator, made_any=bool(operation.made))
        ]
        self._free_after_last_use()

    def replay(self) -> None:
        buffers = self._begin()
        # The log is already cast, and may write inference tensors whatever the caller's mode.
        with torch.inference_mode(), private.without_autocast():
            for step in self._steps:
                self._run(step, buffers)
            for number, storage in self._results.items():
                as_bytes(storage).copy_(as_bytes(buffers[number].untyped_storage()))

    def _begin(self) -> Buffers:
        return {}

    @staticmethod
    def _run(step: _Step, buffers: Buffers) -> None:
        args, kwargs = step.args.copy(), step.kwargs.copy()
        for where, fetch in step.late:
            if isinstance(where, int):
                args[where] = fetch(buffers)
            else:
                kwargs[where] = fetch(buffers)
        operation = step.operation
        if operation.switches is None:
            result = run_logged(operation.operator, args, kwargs)
        else:
            with operation.switches.applied():
                result = run_logged(operation.operator, args, kwargs)
        if operation.made:
            tensors = tensors_in(result)
            for index, place in operation.made:
                buffers[place.buffer] = tensors[index]
                if tensors[index].shape != place.layout.shape:
                    reason = f"{operation.operator} returned a shape that depends on its data"
                    raise Fallback("H1", reason, *operation.location).error()
        for number in step.dead:
            del buffers[number]

    def _step(self, operation: Operation) -> _Step:
        late = []

        def bind(where: int | str, value: Any) -> Any:
            if any(place.buffer not in self._given for place in places_in(value)):
                late.append((where, self._fetcher(value)))
                return None
            return self._fetcher(value)({})

        args = [bind(position, value) for position, value in enumerate(operation.args)]
        kwargs = {name: bind(name, value) for name, value in operation.kwargs.items()}
        self._as_made.update((place.buffer, place) for _, place in operation.made)
        places = (*operation.places(), *(place for _, place in operation.made))
        return _Step(operation, args, kwargs, late, {place.buffer for place in places}, set())

    def _fetcher(self, value: Any) -> Callable[[Buffers], Any]:
        if type(value) is list:
            fetchers = [self._fetcher(item) for item in value]
            return lambda buffers: [fetch(buffers) for fetch in fetchers]
        if type(value) is Literal:
            return lambda _: value.tensor
        if type(value) is not Place:
            return lambda _: value
        number, layout, offset = value.buffer, value.layout, value.offset
        if number in self._given:
            view = layout.view(self._given[number], offset).requires_grad_(value.requires_grad)
            return lambda _: view
        made = self._as_made[number]
        if value == made:  # Never true for a written tensor, which its operator might resize.
            return lambda buffers: buffers[number]
        if layout._replace(shape=made.layout.shape, strides=made.layout.strides) == made.layout:
            return lambda buffers: buffers[number].as_strided(layout.shape, layout.strides, offset)
        return lambda buffers: layout.view(buffers[number].untyped_storage(), offset)

    def _free_after_last_use(self) -> None:
        seen = {*self._results, *self._given}
        for step in reversed(self._steps):
            step.dead = step.buffers - seen
            seen |= step.dead
