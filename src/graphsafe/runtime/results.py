"""Turns what a captured call returned into what each replayed call returns."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from operator import itemgetter
from typing import Any

import torch

from graphsafe.runtime import private
from graphsafe.runtime.call import Call
from graphsafe.runtime.guards import Snapshot
from graphsafe.runtime.memory import Layout, allocate_like, copy_values, overlaps, span_bytes, storage_address
from graphsafe.runtime.structure import Flattener, TooDeepError, is_plain_object, rebuild

Tensors = Sequence[torch.Tensor]


def _flattener(state: Snapshot) -> Flattener:
    return Flattener(opens=lambda value: state.number_of(value) is None and is_plain_object(value))


def unrepeatable_part(result: object, state: Snapshot) -> str | None:
    flattener = _flattener(state)
    try:
        flattener.shape_of(result)
    except TooDeepError:
        return "a value that contains itself"
    if not all(map(private.is_plain, flattener.tensors)):
        return "a sparse, nested, quantized or subclassed tensor"
    strangers = (it for it in flattener.objects if state.number_of(it) is None and not isinstance(it, type))
    return next((f"a new {type(stranger).__name__}" for stranger in strangers), None)


class Results:
    """New tensors come back as copies. Arguments, state and views of them come back as they would eagerly."""

    def __init__(self, result: object, captured: Call, state: Snapshot, lasting: Collection[int]) -> None:
        flattener = _flattener(state)
        self._shape = flattener.shape_of(result)
        self._objects = [_object_source(value, captured, state) for value in flattener.objects]
        self._aliases: dict[int, Callable[[Tensors], torch.Tensor]] = {}
        self.owned: list[torch.Tensor] = []
        for index, tensor in enumerate(flattener.tensors):
            if alias := _alias_source(tensor, captured.tensors, lasting):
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
        return rebuild(self._shape, tensors, [source(call, state) for source in self._objects])


def _is_dense(tensor: torch.Tensor) -> bool:
    plain = not (tensor.is_conj() or tensor.is_neg() or 0 in tensor.stride())
    return plain and span_bytes(tensor) == tensor.nbytes


def _object_source(value: object, captured: Call, state: Snapshot) -> Callable[[Call, Snapshot], object]:
    position = next((at for at, given in enumerate(captured.objects) if given is value), None)
    if position is not None:
        return lambda call, _: call.objects[position]
    number = state.number_of(value)
    return (lambda *_: value) if number is None else (lambda _, now: now.objects[number])


def _alias_source(
    tensor: torch.Tensor, arguments: Tensors, lasting: Collection[int]
) -> Callable[[Tensors], torch.Tensor] | None:
    for index, argument in enumerate(arguments):
        if argument is tensor:
            return itemgetter(index)
    for index, argument in enumerate(arguments):
        distance = tensor.data_ptr() - argument.data_ptr()
        if tensor.numel() and 0 <= distance < span_bytes(argument):
            return _view_of_argument(index, Layout.of(tensor), distance)
    if tensor.numel() and storage_address(tensor) in lasting:
        return lambda _: tensor if isinstance(tensor, torch.nn.Parameter) else tensor.detach()
    return None


def _view_of_argument(index: int, layout: Layout, distance: int) -> Callable[[Tensors], torch.Tensor]:
    def view(given: Tensors) -> torch.Tensor:
        start = int(given[index].storage_offset()) * given[index].itemsize + distance
        return layout.view(given[index].untyped_storage(), start // layout.dtype.itemsize)

    return view
