"""Finds the first operation at which a graph and an eager run part ways."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable
from typing import Any

import torch

from graphsafe.runtime import closeness
from graphsafe.runtime.observer import Observer
from graphsafe.runtime.operators import is_view, tensors_in
from graphsafe.runtime.padding.buckets import corner
from graphsafe.runtime.source import Location
from graphsafe.runtime.tape import Operation, Place
from graphsafe.runtime.trace import Trace

Finding = tuple[str, Location]


def in_logs(graph: Trace, eager: Trace) -> Finding | None:
    """For runs on the same shapes, where any difference in the work is a hazard."""
    for ours, theirs in zip(graph.operations, eager.operations, strict=False):
        if ours.signature(with_buffers=False) != theirs.signature(with_buffers=False):
            return (
                f"the graph runs {_spelt(ours)} where the eager call runs {_spelt(theirs)}",
                theirs.location,
            )
        for mine, other in zip(ours.places(), theirs.places(), strict=True):
            addresses = graph.addresses.get(mine.buffer), eager.addresses.get(other.buffer)
            if (
                addresses[0] in graph.touched
                and addresses[1] in eager.touched
                and addresses[0] != addresses[1]
            ):
                return f"{ours.operator} is given another tensor than when it was captured", theirs.location
    shared = min(len(graph.operations), len(eager.operations))
    for trace, name in ((graph, "graph"), (eager, "eager call")):
        for operation in trace.operations[shared:]:
            return f"only the {name} runs {_spelt(operation)}", operation.location
    return None


def _spelt(operation: Operation) -> str:
    def spell(value: Any) -> str:
        if type(value) is list:
            return f"[{', '.join(map(spell, value))}]"
        return str(value.layout).removeprefix("torch.") if type(value) is Place else repr(value)

    return f"{operation.operator}({', '.join(map(spell, [*operation.args, *operation.kwargs.values()]))})"


class Values(Observer):
    """Keeps each operation's results, or, given those of a padded run, compares its own with them."""

    def __init__(
        self, budget: int, padded: Values | None = None, cuts: Collection[tuple[int, int]] = ()
    ) -> None:
        super().__init__()
        self._room, self._padded, self._cuts = budget, padded, cuts
        self._results: dict[Hashable, list[torch.Tensor]] = {}
        self._counts: Counter[Hashable] = Counter()
        self.finding: Finding | None = None

    def log(self, operation: Operation, result: object) -> None:
        super().log(operation, result)
        name, tensors = str(operation.operator), tensors_in(result)
        if is_view(operation.operator) or "empty" in name:
            return
        self._counts[name, operation.location] += 1
        key = name, operation.location, self._counts[name, operation.location]
        if self._padded is None:
            self._room -= sum(tensor.nbytes for tensor in tensors)
            self._results[key] = [tensor.clone() for tensor in tensors] if self._room >= 0 else []
            return
        for theirs, ours in zip(self._padded._results.get(key, ()), tensors, strict=False):
            pairs = zip(theirs.shape, ours.shape, strict=False)
            if (
                self.finding is None
                and theirs.ndim == ours.ndim
                and all(a == b or (a, b) in self._cuts for a, b in pairs)
            ):
                found = closeness.difference(corner(theirs, ours.shape), ours, same_kernels=False)
                self.finding = (
                    (f"{name} is the first operation whose result {found}", operation.location)
                    if found
                    else None
                )
