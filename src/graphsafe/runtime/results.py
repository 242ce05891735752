"""Turns what a captured call returned into what each replayed call returns."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from graphsafe.runtime import private
from graphsafe.runtime.call import Call
from graphsafe.runtime.guards import Snapshot
from graphsafe.runtime.memory import Layout, allocate_like, copy_values, overlaps, span_bytes, storage_address
from graphsafe.runtime.structure import Builder, Flattener, TooDeepError, is_plain_object

Tensors = Sequence[torch.Tensor]


def _flattener(call: Call, state: Snapshot) -> Flattener:
    """It leaves alone all that existed before the call, which must come back as the very same object."""
    given = {id(value) for value in _given(call)}
    return Flattener(lambda value: id(value) in given or state.number_of(value) is not None, is_plain_object)


def _given(call: Call) -> list[object]:
    return [*call.tensors, *call.containers, *call.objects]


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
    strangers = (it for it in flattener.objects if _object_source(it, call, state) is None)
    return next((f"a new {type(stranger).__name__}" for stranger in strangers), None)


class Results:
    """New tensors come back as copies. Arguments, state and views of them come back as they would eagerly."""

    def __init__(self, result: object, captured: Call, state: Snapshot) -> None:
        flattener = _flattener(captured, state)
        self._shape = flattener.shape_of(result)
        self._objects = [
            source for it in flattener.objects if (source := _object_source(it, captured, state))
        ]
        self._aliases: dict[int, Callable[[Tensors], torch.Tensor]] = {}
        self.owned: list[torch.Tensor] = []
        for index, tensor in enumerate(flattener.tensors):
            if alias := _alias_source(tensor, captured.tensors, state.storages):
                self._aliases[index] = alias
            else:
                self.owned.append(tensor.detach())
        self._groups = overlaps(self.owned)
        self._clone_keeps_layout = not self._groups and all(map(_is_dense, self.owned))

    def hand_out(self, call: Call, state: Snapshot, *, borrow: bool) -> Any:
        if borrow:
            tensors = [tensor.detach() for tensor in self.owned]
        elif self._clone_keeps_layout:
            tensors = [tensor.clone() for tensor in self.owned]
        else:
            tensors = allocate_like(self.owned, self._groups)
            for copy, tensor in zip(tensors, self.owned, strict=True):
                copy_values(copy, tensor)
        for index, alias in self._aliases.items():
            tensors.insert(index, alias(call.tensors))
        return Builder(tensors, [source(call, state) for source in self._objects]).build(self._shape)


def _is_dense(tensor: torch.Tensor) -> bool:
    plain = not (tensor.is_conj() or tensor.is_neg() or 0 in tensor.stride())
    return plain and span_bytes(tensor) == tensor.nbytes


def _object_source(
    value: object, captured: Call, state: Snapshot
) -> Callable[[Call, Snapshot], object] | None:
    position = next((at for at, given in enumerate(_given(captured)) if given is value), None)
    if position is not None:
        return lambda call, _: _given(call)[position]
    if (number := state.number_of(value)) is not None:
        return lambda _, now: now.objects[number]
    return (lambda *_: value) if isinstance(value, type) else None


def _alias_source(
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
