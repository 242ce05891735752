"""Turns what a captured call returned into what each replayed call returns."""

from __future__ import annotations

import logging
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
    if any(it.is_leaf and it.grad is not None for it in flattener.tensors):
        return "a new tensor that has a `.grad`"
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
        self._with_gradients = [at for at, it in enumerate(flattener.tensors) if it.requires_grad]
        inference = []
        for index, tensor in enumerate(flattener.tensors):
            if alias := alias_source(tensor, captured.tensors, state.storages):
                self._aliases[index] = alias
            else:
                self.owned.append(tensor.detach())
                inference.append(tensor.is_inference())
        # Copies are inference tensors if the caller's mode says so, but the function may have had its own.
        self._inference = inference if set(inference) - {torch.is_inference_mode_enabled()} else []
        self._groups = overlaps(self.owned)
        self._clone_keeps_layout = not self._groups and all(map(is_dense, self.owned))
        is_plain = self._clone_keeps_layout and not (self._with_gradients or self._inference)
        self._is_one_tensor = self._shape[0] == "tensor" and bool(self.owned) and is_plain

    def hand_out(self, call: Call, state: Snapshot, loans: Loans | None) -> Any:
        """With `loans`, the graph's own tensors are lent, not copied."""
        if loans is not None:
            return self._assemble(loans.lend(self.owned), call, state)
        if self._is_one_tensor:
            return self.owned[0].clone()
        return self._assemble(self._copies_in_modes() if self._inference else self._copies(), call, state)

    def as_they_are(self, call: Call, state: Snapshot) -> Any:
        """After a capture that failed, when no graph owns them."""
        return self._assemble(list(self.owned), call, state)

    def _copies(self) -> list[torch.Tensor]:
        if self._clone_keeps_layout:
            return [tensor.clone() for tensor in self.owned]
        return copies_of(self.owned, self._groups)

    def _copies_in_modes(self) -> list[torch.Tensor]:
        first = self._inference[0]
        with torch.inference_mode(first):
            copies = self._copies()
        for index, inference in enumerate(self._inference):
            if inference != first:
                with torch.inference_mode(inference):
                    it = copies[index]
                    copies[index] = Layout.of(it).view(it.untyped_storage(), int(it.storage_offset()))
        return copies

    def _assemble(self, tensors: list[torch.Tensor], call: Call, state: Snapshot) -> Any:
        for index, alias in self._aliases.items():
            tensors.insert(index, alias(call.tensors))
        for index in self._with_gradients:
            with torch.inference_mode():  # The only mode that may ask this of both kinds of tensor.
                tensors[index].requires_grad_()
        return Builder(tensors, [source(call, state) for source in self._objects]).build(self._shape)


def object_source(
    value: object, captured: Call, state: Snapshot
) -> Callable[[Call, Snapshot], object] | None:
    position = next((at for at, given in enumerate(_given(captured)) if given is value), None)
    if position is not None:
        return lambda call, _: _given(call)[position]
    if (number := state.number_of(value)) is not None:
        return lambda _, now: now.objects[number]
    return (lambda *_: value) if isinstance(value, type) or _is_named_logger(value) else None


def _is_named_logger(value: object) -> bool:
    known = logging.Logger.manager.loggerDict
    return isinstance(value, logging.Logger) and (value is logging.root or known.get(value.name) is value)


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
        base = given[index]
        start = (int(base.storage_offset()) * base.itemsize + distance) // layout.dtype.itemsize
        is_alike = base.dtype == layout.dtype and (base.is_conj(), base.is_neg()) == layout[-2:]
        if is_alike and type(base) in (torch.Tensor, torch.nn.Parameter):
            # A true view shares the argument's version, and is an inference tensor only if that is.
            return base.detach().as_strided(layout.shape, layout.strides, start)
        return layout.view(base.untyped_storage(), start)

    return view
