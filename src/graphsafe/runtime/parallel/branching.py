"""Streams on CUDA: capture on one stream as ever, and then give the graph the plan's edges.

No stream or event is made, and the serial graph is ready before planning begins. So a plan that is rejected,
or that CUDA refuses, has nothing to leave behind.
"""

from __future__ import annotations

import struct
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from graphsafe.runtime.cuda import CudaBackend, CudaGraph, CudaRecording, Step
from graphsafe.runtime.parallel import driver, wiring
from graphsafe.runtime.parallel.allocations import Block
from graphsafe.runtime.parallel.plan import Access, Task
from graphsafe.runtime.parallel.quarantine import Quarantine
from graphsafe.runtime.parallel.schedule import NoPlanError, Schedule, checked_plan
from graphsafe.runtime.parallel.survey import Survey
from graphsafe.runtime.parallel.trial import Rewired
from graphsafe.runtime.tape import Operation, Tape
from graphsafe.runtime.trace import Trace, segments_of


class _Segment(NamedTuple):
    graph: torch.cuda.CUDAGraph
    first_operation: int
    step: int
    survey: Survey
    draws: bool


class BranchingRecording(CudaRecording):
    holds_memory = True

    def __init__(
        self,
        backend: CudaBackend,
        generators: Sequence[torch.Generator],
        trace: Trace,
        quarantine: Quarantine,
        streams: int,
        *,
        timed: bool,
    ) -> None:
        self._trace, self._quarantine, self._streams, self._timed = trace, quarantine, streams, timed
        self._survey = Survey(backend.device, quarantine)
        self._surveyed: list[_Segment] = []
        super().__init__(backend, generators)

    def run(
        self, tape: Tape, operation: Operation, run: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        result = self._survey.run(tape, operation, run, args, kwargs)
        if len(tape.operations) + 1 == len(self._trace.operations):
            self._quarantine.release_all()  # What is still alive after this was kept by the function.
        return result

    def insert(self, step: Step, first_time: Step, tape: Tape) -> None:
        super().insert(step, first_time, tape)
        self._survey.disregard_allocations()  # They are the step's results, which the tape knows.

    def finish(self, tape: Tape) -> CudaGraph:
        self._close_segment()
        self._mark_done(tape)  # Whatever fails from here on, the call's work must not be done again.
        ranges = {it.start: it for it in segments_of(self._trace.operations, self._trace.on_host)}
        schedules = []
        for segment in self._surveyed:
            schedule = Schedule(ranges[segment.first_operation])
            try:
                rewired = self._rewire(segment, schedule)
            except Exception as error:
                rewired = None
                schedule.refuse(error)
            if rewired:
                # Emptied, torch's graph still owns the memory, and its replay still advances the generators.
                segment.graph.instantiate()
                self._steps[segment.step] = rewired.replay
                self._held.append(rewired)
            schedules.append(schedule)
        return self._graph_of_segments(schedules)

    def resume(self) -> None:
        super().resume()
        self._survey = Survey(self._backend.device, self._quarantine)
        self._survey.start(self._backend.pool)

    def close(self) -> None:
        self._survey.stop()
        super().close()

    def _new_graph(self) -> torch.cuda.CUDAGraph:
        return torch.cuda.CUDAGraph(keep_graph=True)

    def _end(self) -> None:
        self._survey.stop()
        super()._end()
        self._graph.instantiate()

    def _replay_first(self) -> None:
        generators = [torch.cuda.default_generators[self._backend.device.index], *self._generators]
        offsets = [it.get_offset() for it in generators]
        super()._replay_first()
        draws = offsets != [it.get_offset() for it in generators]
        self._surveyed.append(_Segment(self._graph, self._done, len(self._steps), self._survey, draws))

    def _rewire(self, segment: _Segment, schedule: Schedule) -> Rewired | None:
        if segment.survey.failure:
            raise NoPlanError(segment.survey.failure)
        graph = segment.graph.raw_cuda_graph()
        nodes, edges = driver.nodes_of(graph), driver.edges_of(graph)
        units = wiring.units_of(nodes, edges, segment.survey.launches, schedule.operations.stop)
        tasks = [_with_workspaces(unit, segment.survey.workspaces) for unit in units]
        schedule.labels = [
            it.label._replace(barrier=task.barrier) for it, task in zip(units, tasks, strict=True)
        ]
        plan = schedule.plan = checked_plan(tasks, self._streams)
        if plan is None:
            schedule.verdict += " within the limit on memory"
            return None
        instantiate = partial(driver.Instance, graph, self._caller.cuda_stream)
        serial = instantiate() if self._timed else None
        ahead = (node for index in plan.dependent for node in units[plan.after[index][0]].exits)
        kernels = set(filter(driver.is_kernel, ahead))
        driver.replace_edges(graph, edges, wiring.planned_edges(units, edges, plan, kernels))
        parallel = instantiate()
        driver.remove_nodes(graph)
        prologue = segment.graph.replay if segment.draws else None
        return Rewired(schedule, parallel, serial, prologue, self._backend.device)


def _with_workspaces(unit: wiring.Unit, workspaces: Sequence[tuple[int, Block]]) -> Task:
    """A kernel can use a library's workspace only if it is given an address in it."""
    if unit.task.barrier:
        return unit.task
    used, existing = set(), [block for made, block in workspaces if made <= unit.label.operation]
    for node in unit.nodes:
        if not driver.is_plain(node):
            return Task(barrier="it launches something other than kernels, copies and fills")
        given = driver.parameters_of(node) if existing else b""
        words = sorted(struct.unpack(f"{len(given) // 8}Q", given))
        for block in existing:
            if bisect_left(words, block.address) < bisect_left(words, block.address + block.nbytes):
                used.add(Access.of_block(*block))
    return unit.task._replace(accesses=(*unit.task.accesses, *used))
