"""What there is to say about a function's graphs, with nothing of how it looks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from graphsafe.errors import brief
from graphsafe.runtime.memory import Layout
from graphsafe.runtime.parallel.plan import Plan
from graphsafe.runtime.parallel.schedule import Label, Schedule
from graphsafe.runtime.parallel.tasks import does_work
from graphsafe.runtime.report import INDIVISIBLE, GraphStats
from graphsafe.runtime.router import Router
from graphsafe.runtime.section import Section
from graphsafe.runtime.source import Location
from graphsafe.runtime.trace import Trace, segments_of
from graphsafe.runtime.variant import Variant

MAX_GRAPHS = 8
_NATIVE = "it is launched outside the dispatcher"


class Row(NamedTuple):
    name: str
    result: str
    location: Location | None
    barrier: str = ""
    launches: int = 1


@dataclass(frozen=True)
class Segment:
    rows: Sequence[Row]
    plan: Plan
    verdict: str

    def starts(self) -> list[int]:
        """When each row could begin, if every launch took one unit of time."""
        starts: list[int] = []
        for after in self.plan.after:
            starts.append(max((starts[it] + self.rows[it].launches for it in after), default=0))
        return starts

    def critical_path(self) -> list[int]:
        ends = [start + row.launches for start, row in zip(self.starts(), self.rows, strict=True)]
        path, before = list[int](), self.plan.joined
        while before:
            path.append(max(before, key=ends.__getitem__))
            before = self.plan.after[path[-1]]
        return path[::-1]


class GraphOutline(NamedTuple):
    arguments: str
    parts: Sequence[Segment | Row]  # A row alone is a step on the host.


class Outline(NamedTuple):
    name: str
    stats: GraphStats
    graphs: Sequence[GraphOutline]  # The latest first.


def outline_of(name: str, router: Router, streams: int | str) -> Outline:
    graphs = [_graph(variant, streams) for variant in router.cache.captured[:MAX_GRAPHS]]
    return Outline(name, router.stats(), graphs)


def _graph(variant: Variant, streams: int | str) -> GraphOutline:
    verdict = variant.streams_verdict() if variant.stays_serial else INDIVISIBLE
    unplanned = "serial, as asked" if streams == 1 else verdict
    assert variant.graph is not None
    trace, call = variant.trace, variant.graph.inputs.captured
    schedules = {schedule.operations.start: schedule for schedule in variant.graph.executable.schedules}
    parts: list[Segment | Row] = []
    for operations in segments_of(trace.operations, trace.on_host):
        segment = _segment(trace, schedules.get(operations.start) or Schedule(operations, verdict=unplanned))
        parts += [segment] if segment.rows else []
        if operations.stop < len(trace.operations):
            is_section = isinstance(trace.operations[operations.stop].operator, Section)
            why = "its Python runs in every call" if is_section else "it uses another device"
            parts.append(_row(trace, Label(operations.stop, why)))
    named = (f"{name}={_argument(value)}" for name, value in call.kwargs.items())
    return GraphOutline(", ".join([*map(_argument, call.args), *named]), parts)


def _segment(trace: Trace, schedule: Schedule) -> Segment:
    labels, plan = schedule.labels, schedule.plan
    if plan is None:
        labels = labels or [*_serial_labels(trace, schedule.operations)]
        after = tuple((index - 1,) if index else () for index in range(len(labels)))
        plan = Plan((0,) * len(labels), after, (len(labels) - 1,))
    return Segment([_row(trace, label) for label in labels], plan, schedule.verdict)


def _serial_labels(trace: Trace, operations: range) -> Iterator[Label]:
    for index in (*operations, operations.stop):
        if index in trace.launches:
            yield Label(index, _NATIVE, logged=False)
        if index in operations and does_work(operation := trace.operations[index]):
            yield from () if operation.constant and trace.device.type == "cuda" else [Label(index)]


def _row(trace: Trace, label: Label) -> Row:
    if not label.logged:
        where = max((index for index in trace.launches if index <= label.operation), default=-1)
        return Row("native work", "", trace.launches.get(where), label.barrier, label.launches)
    operation = trace.operations[label.operation]
    results = [*(place for _, place in operation.made), *(it for it in operation.places() if it.written)]
    name = str(operation.operator).removeprefix("aten.").removesuffix(".default")
    result = _layout(results[0].layout) if results and 0 not in results[0].layout.shape else ""
    return Row(name, result, operation.location, label.barrier, label.launches)


def _argument(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return _layout(Layout.of(value))
    plain = isinstance(value, (int, float, str, type(None))) or hasattr(value, "_fields")
    has_tensors = isinstance(value, tuple) and not all(isinstance(it, (int, float, str)) for it in value)
    return brief(value) if plain and not has_tensors else type(value).__name__


def _layout(layout: Layout) -> str:
    return str(layout).removeprefix("torch.")
