"""Turns what a captured call returned into what each replayed call returns."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import torch

from graphsafe.runtime import private
from graphsafe.runtime.call import Call
from graphsafe.runtime.guards import Snapshot
from graphsafe.runtime.loans import Loans
from graphsafe.runtime.memory import Layout, copies_of, is_dense, overlaps, span_bytes, storage_address
from graphsafe.runtime.structure import Builder, Flattener, TooDeepError, is_plain_object

Tensors = Sequence[torch.Tensor]


def _flattener(call: Call, state: Snapshot) -> Flattener:
    """It leaves alone all that existed before the call, which must come back as the very same object."""
    given = {id(value) for value in _given(call)}
    return Flattener(lambda value: id(value) in given or state.number_of(value) is not None, is_plain_object)


def returned_tensors(result: object, call: Call, state: Snapshot) -> list[torch.Tensor]:
    flattener = _flattener(call, state)
    with suppress(TooDeepError):
        flattener.shape_of(result)
    return [tensor for tensor in flattener.tensors if private.is_plain(tensor)]


def _given(call: Call) -> list[object]:
    return [*call.tensors, *call.containers, *call.objects, *call.generators]


def unrepeatable_part(result: object, call: Call, state: Snapshot) -> str | None:
    flattener = _flattener(call, state)
    try:
        flattener.shape_of(result)
    except TooDeepError:
        return "a value that contains itself"
    if not all(
        type(it) is torch.Tensor and private.is_plain(it) and not vars(it) for it in flattener.tensors
    ):
        return "a sparse, nested or subclassed tensor, or one with attributes"
    strangers = (it for it in flattener.objects if object_source(it, call, state) is None)
    return next((f"a new {type(stranger).__name__}" for stranger in strangers), None)


class Results:
    """New tensors come back as copies. Arguments, state and views of them come back as they would eagerly."""

    def __init__(self, result: object, captured: Call, state: Snapshot) -> None:
        flattener = _flattener(captured, state)
        self._shape = flattener.shape_of(result)
        self._objects = [source for it in flattener.objects if (source := object_source(it, captured, state))]
        self._aliases: dict[int, Callable[[Tensors], torch.Tensor]] = {}
        self.owned: list[torch.Tensor] = []
        for index, tensor in enumerate(flattener.tensors):
            if alias := alias_source(tensor, captured.tensors, state.storages):
                self._aliases[index] = alias
            else:
                self.owned.append(tensor.detach())
        self._groups = overlaps(self.owned)
        self._clone_keeps_layout = not self._groups and all(map(is_dense, self.owned))
        self._is_one_tensor = self._shape[0] == "tensor" and bool(self.owned) and self._clone_keeps_layout

    def hand_out(self, call: Call, state: Snapshot, loans: Loans | None) -> Any:
        """With `loans`, the graph's own tensors are lent, not copied."""
        if loans is not None:
            return self._assemble(loans.lend(self.owned), call, state)
        if self._is_one_tensor:
            return self.owned[0].clone()
        if self._clone_keeps_layout:
            return self._assemble([tensor.clone() for tensor in self.owned], call, state)
        return self._assemble(copies_of(self.owned, self._groups), call, state)

    def as_they_are(self, call: Call, state: Snapshot) -> Any:
        """After a capture that failed, when no graph owns them."""
        return self._assemble(list(self.owned), call, state)

    def _assemble(self, tensors: list[torch.Tensor], call: Call, state: Snapshot) -> Any:
        for index, alias in self._aliases.items():
            tensors.insert(index, alias(call.tensors))
        return Builder(tensors, [source(call, state) for source in self._objects]).build(self._shape)


def object_source(
    value: object, captured: Call, state: Snapshot
) -> Callable[[Call, Snapshot], object] | None:
    position = next((at for at, given in enumerate(_given(captured)) if given is value), None)
    if position is not None:
        return lambda call, _: _given(call)[position]
    if (number := state.number_of(value)) is not None:
        return lambda _, now: now.objects[number]
    return (lambda *_: value) if isinstance(value, type) else None


def alias_source(
    tensor: torch.Tensor, arguments: Tensors, lasting: Collection[int]
) -> Callable[[Tensors], torch.Tensor] | None:
    for index, argument in enumerate(arguments):
        distance = tensor.data_ptr() - argument.data_ptr()
        if tensor.numel() and 0 <= distance < span_bytes(argument):
            return _view_of_argument(index, Layout.of(tensor), distance)
    if tensor.numel() and storage_address(tensor) in lasting:
        return lambda _: tensor.detach()
    return None


def _view_of_argument(index: int, layout: Layout, distance: int) -> Callable[[Tensors], torch.Tensor]:
    def view(given: Tensors) -> torch.Tensor:
        start = int(given[index].storage_offset()) * given[index].itemsize + distance
        return layout.view(given[index].untyped_storage(), start // layout.dtype.itemsize)

    return view
