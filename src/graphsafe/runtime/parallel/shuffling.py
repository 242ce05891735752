"""Streams on the tape: each replay takes another of the orders that the plan allows."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from typing import Any

import torch

from graphsafe.runtime.backend import Executable, TapeBackend
from graphsafe.runtime.declarations import early_reads_of
from graphsafe.runtime.memory import Layout, allocate
from graphsafe.runtime.parallel.inspection import run_inspected
from graphsafe.runtime.parallel.plan import Plan, Task
from graphsafe.runtime.parallel.schedule import Label, Schedule, checked_plan
from graphsafe.runtime.parallel.tasks import does_work, logical_tasks, only_allocates
from graphsafe.runtime.player import Player
from graphsafe.runtime.tape import Operation, Tape
from graphsafe.runtime.trace import segments_of

_SEED = 0
_SHUFFLED = "each replay takes a random order that the plan allows"
_IN_ORDER = "serial, because a CPU gains nothing from its plan"


class ShufflingRecording(TapeBackend):
    def __init__(self, streams: int, *, timed: bool) -> None:
        """The tape runs one operation at a time, so timing would always choose the program's own order."""
        self._streams, self._shuffles = streams, not timed
        self._barriers: dict[int, Task] = {}

    def run(
        self, tape: Tape, operation: Operation, run: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        # A declared operator may draw without saying so, which only on the tape depends on the order.
        is_declared = early_reads_of(operation.operator) is not None
        state = torch.get_rng_state() if is_declared else None
        result, reason = run_inspected(operation, run, args, kwargs)
        if state is not None and not torch.equal(state, torch.get_rng_state()):
            reason = "it draws random numbers"
        if reason:
            self._barriers[len(tape.operations)] = Task(barrier=reason)
        return result

    def finish(self, tape: Tape) -> Executable:
        addresses = {number: storage.data_ptr() for number, storage in tape.externals.items()}
        schedules = [Schedule(segment) for segment in segments_of(tape.operations)]
        for schedule in schedules:
            try:
                found = logical_tasks(tape.operations, schedule.operations, addresses)
                tasks = {index: self._barriers.get(index, task) for index, task in found.items()}
                schedule.labels = [Label(index, task.barrier) for index, task in tasks.items()]
                if plan := checked_plan([*tasks.values()], self._streams):
                    schedule.plan, schedule.in_use = plan, self._shuffles
                    schedule.verdict = _SHUFFLED if self._shuffles else _IN_ORDER
            except Exception as error:
                schedule.refuse(error)
        shuffled = any(schedule.in_use for schedule in schedules)
        player = _ShuffledPlayer(tape) if shuffled else super().finish(tape)
        player.schedules = schedules
        return player


class _Buffers(dict[int, torch.Tensor]):
    """`empty` is no task, as it launches nothing on a GPU. Whoever comes first makes its buffer."""

    def __init__(self, empties: dict[int, Layout]) -> None:
        self._empties = empties

    def __missing__(self, number: int) -> torch.Tensor:
        (self[number],) = allocate([self._empties[number]], ())
        return self[number]


class _ShuffledPlayer(Player):
    def __init__(self, tape: Tape) -> None:
        super().__init__(tape.operations, tape.externals, tape.alive)
        self._random = random.Random(_SEED)
        step_of = {id(step.operation): step for step in self._steps}
        self._work = {at: step_of[id(it)] for at, it in enumerate(tape.operations) if does_work(it)}
        self._empties = {
            place.buffer: place.layout
            for it in filter(only_allocates, tape.operations)
            for _, place in it.made
        }

    def _begin(self) -> dict[int, torch.Tensor]:
        order = dict(zip(self._work, self._work, strict=True))
        for schedule in self.schedules:
            if schedule.plan:
                own = [label.operation for label in schedule.labels]
                order.update(
                    zip(own, (own[it] for it in legal_order(schedule.plan, self._random)), strict=True)
                )
        self._steps = [self._work[index] for index in order.values()]
        self._free_after_last_use()
        return _Buffers(self._empties)


def legal_order(plan: Plan, chance: random.Random) -> Iterator[int]:
    """Each stream gets a pace of its own, since it is one that runs far ahead which shows a missing wait."""
    paces = [chance.random() ** 4 + 1e-6 for _ in range(plan.streams)]
    waiting, followers = [*map(len, plan.after)], [list[int]() for _ in plan.after]
    for task, after in enumerate(plan.after):
        for earlier in after:
            followers[earlier].append(task)
    ready = [task for task, count in enumerate(waiting) if not count]
    while ready:
        (task,) = chance.choices(ready, [paces[plan.stream[it]] for it in ready])
        ready.remove(task)
        yield task
        for follower in followers[task]:
            waiting[follower] -= 1
            if not waiting[follower]:
                ready.append(follower)
