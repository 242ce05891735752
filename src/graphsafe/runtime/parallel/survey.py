"""Follows one segment of a CUDA capture: the nodes that each operation adds, and where its memory lies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from graphsafe.runtime import private
from graphsafe.runtime.operators import tensors_in
from graphsafe.runtime.parallel import driver
from graphsafe.runtime.parallel.allocations import Allocations, Block
from graphsafe.runtime.parallel.inspection import run_inspected
from graphsafe.runtime.parallel.plan import Access, Task
from graphsafe.runtime.parallel.quarantine import Quarantine
from graphsafe.runtime.parallel.schedule import reason_of
from graphsafe.runtime.parallel.tasks import task_of
from graphsafe.runtime.tape import Operation, Tape


class Launch(NamedTuple):
    """An operation, between the nodes that its stream had reached before it and after it."""

    operation: int
    task: Task
    before: frozenset[int]
    after: frozenset[int]


class Survey:
    """It only watches. If it fails, it keeps the reason and stops, and the capture goes on."""

    def __init__(self, device: torch.device, quarantine: Quarantine) -> None:
        self.launches: list[Launch] = []
        # Blocks that outlive an operation and are not among its results, with the operation that made each.
        self.workspaces: list[tuple[int, Block]] = []
        self.failure = ""  # Not the exception, whose frames hold the function's tensors.
        self._device, self._quarantine = device, quarantine
        self._allocations: Allocations | None = None

    def start(self, pool: Any) -> None:
        try:
            self._allocations = Allocations(self._device.index, pool)
            self._allocations.restart()
        except Exception as error:
            self.stop(error)

    def run(
        self, tape: Tape, operation: Operation, run: Callable[..., Any], args: Sequence[Any], kwargs: Any
    ) -> Any:
        index, before = len(tape.operations), frozenset[int]()
        try:
            if self._allocations:
                self._quarantine.before(index)
                before = self._frontier()
        except Exception as error:
            self.stop(error)
        if self._allocations is None:
            return run(*args, **kwargs)
        result, barrier = run_inspected(operation, run, args, kwargs, self._launched)
        try:
            touched = self._follow_memory(self._allocations, tape, operation, result)
            if (after := self._frontier()) != before:
                task = Task(barrier=barrier) if barrier else task_of(operation, tape.address_of, touched)
                self.launches.append(Launch(index, task, before, after))
        except Exception as error:
            self.stop(error)
        return result

    def disregard_allocations(self) -> None:
        if self._allocations:
            self._allocations.restart()

    def stop(self, error: Exception | None = None) -> None:
        self.failure = self.failure or (reason_of(error) if error else "")
        self._quarantine.release_all()
        if self._allocations:
            self._allocations.close()
            self._allocations = None

    def _launched(self) -> object:
        try:
            return self._frontier()
        except RuntimeError:  # The capture is broken, which the operator will hear of by itself.
            return object()

    def _frontier(self) -> frozenset[int]:
        return driver.frontier(private.raw_current_stream(self._device.index))

    def _follow_memory(
        self, allocations: Allocations, tape: Tape, operation: Operation, result: object
    ) -> list[Access]:
        """The results and temporaries of the operation that has just run."""
        index, quarantine = len(tape.operations), self._quarantine
        storages = {
            position: it.untyped_storage()
            for position, it in enumerate(tensors_in(result))
            if it.device == self._device and private.is_plain(it) and tape.buffer_of(it) is None
        }
        made = {it.data_ptr(): it.nbytes() for it in storages.values() if it.nbytes()}
        temporaries, workspaces = allocations.hidden(made)
        if workspaces:
            resized = {tape.address_of(place.buffer) for place in operation.places()}
            self.workspaces += [(index, block) for block in workspaces if block.address not in resized]
            quarantine.budget.note_workspaces(sum(block.nbytes for _, block in self.workspaces))
        if temporaries:
            allocate = partial(torch.UntypedStorage, device=self._device)
            quarantine.plug(index, [block.nbytes for block in temporaries], allocate)
            self.disregard_allocations()
        quarantine.after(index, storages)
        return [Access.of_block(*block) for block in (*made.items(), *temporaries)]
