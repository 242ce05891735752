"""Cuts a serial CUDA graph into the nodes of each task, and joins those again as a plan says.

Nodes are plain numbers here.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from typing import NamedTuple

from graphsafe.runtime.parallel.driver import DEPENDENT, FULL, Edge
from graphsafe.runtime.parallel.plan import Plan, Task
from graphsafe.runtime.parallel.schedule import Label
from graphsafe.runtime.parallel.survey import Launch

_UNLOGGED = "work that is launched outside the dispatcher, or on streams that the function forks itself"


class Unit(NamedTuple):
    """Nodes that move together, and keep the edges among them."""

    label: Label
    task: Task
    nodes: Sequence[int]
    entries: Sequence[int]
    exits: frozenset[int]


class _Cut(NamedTuple):
    """A place where every node before it must end before any after it begins."""

    position: int
    exits: frozenset[int]
    entries: Sequence[int]


def units_of(nodes: Sequence[int], edges: Sequence[Edge], launches: Sequence[Launch], end: int) -> list[Unit]:
    """Every node is in one. Whatever is not exactly one operation's, between two cuts, is a barrier."""
    order, cuts = _cuts(nodes, edges)
    cut_after, waits_itself = (
        {it.exits: it for it in cuts},
        {it.target for it in edges if it.data == DEPENDENT},
    )
    units, reached = list[Unit](), cuts[0]

    def add(until: _Cut, operation: int, task: Task | None) -> None:
        nonlocal reached
        own = order[reached.position : until.position]
        if own:
            logged, task = task is not None, task or Task(barrier=_UNLOGGED)
            if len(reached.entries) > 1 or reached.entries[0] not in waits_itself:
                task = task._replace(may_be_dependent=False)
            label = Label(operation, task.barrier, len(own), logged)
            units.append(Unit(label, task, own, reached.entries, until.exits))
        reached = until

    for launch in launches:
        first, last = cut_after.get(launch.before), cut_after.get(launch.after)
        if first and last and reached.position <= first.position < last.position:
            add(first, launch.operation, None)
            add(last, launch.operation, launch.task)
    add(cuts[-1], end, None)
    return units


def planned_edges(units: Sequence[Unit], edges: Sequence[Edge], plan: Plan, kernels: set[int]) -> list[Edge]:
    unit_of = {node: index for index, unit in enumerate(units) for node in unit.nodes}
    inner = [edge for edge in edges if unit_of[edge.source] == unit_of[edge.target]]
    return [*inner, *_between(units, plan, kernels, same_stream=True), *_between(units, plan, kernels)]


def _between(
    units: Sequence[Unit], plan: Plan, kernels: set[int], same_stream: bool = False
) -> Iterator[Edge]:
    """CUDA tends to keep a node's first follower on its stream, so edges along a stream are given first."""
    for index, unit in enumerate(units):
        for earlier in plan.after[index]:
            if (plan.stream[earlier] == plan.stream[index]) == same_stream:
                exits = units[earlier].exits
                early = index in plan.dependent and len(exits) == 1 and exits <= kernels
                for entry in unit.entries:
                    yield from (Edge(node, entry, DEPENDENT if early else FULL) for node in exits)


def _cuts(nodes: Sequence[int], edges: Sequence[Edge]) -> tuple[list[int], list[_Cut]]:
    """An order that the edges allow. Cuts lie at the same positions in every such order."""
    before, behind = defaultdict[int, set[int]](set), defaultdict[int, set[int]](set)
    for source, target, _ in edges:
        before[target].add(source)
        behind[source].add(target)
    waiting = {node: len(before[node]) for node in nodes}
    ready = sorted(node for node in nodes if not waiting[node])
    order, cuts, exits = list[int](), list[_Cut](), frozenset[int]()
    while True:
        if all(exits <= before[node] for node in ready):
            cuts.append(_Cut(len(order), exits, tuple(ready)))
        if not ready:
            return order, cuts
        order.append(node := heappop(ready))
        exits = exits - before[node] | {node}
        for follower in behind[node]:
            waiting[follower] -= 1
            if not waiting[follower]:
                heappush(ready, follower)
