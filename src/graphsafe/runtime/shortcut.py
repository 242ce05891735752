"""Serves a call that is just like the last one, without building its key. Small graphs are all overhead."""

from __future__ import annotations

import copy
from operator import is_
from typing import Any

import torch

from graphsafe.runtime import private
from graphsafe.runtime.call import Call
from graphsafe.runtime.memory import overlaps
from graphsafe.runtime.structure import constant
from graphsafe.runtime.variant import Variant

_Tensor = torch.Tensor


class Shortcut:
    """For calls whose arguments are distinct plain tensors and immutable values."""

    def __init__(self, variant: Variant, call: Call, own_key: object) -> None:
        values = (*call.args, *call.kwargs.values())
        self._read_modes = private.general_modes if variant.trace.is_pointwise else private.ambient_modes
        self.variant, self._own_key, self._modes = variant, own_key, self._read_modes()
        self._types, self._names = [*map(type, values)], tuple(call.kwargs)
        self._constants = [it for it in values if type(it) is not _Tensor]
        self._same_layouts, self._groups = private.layout_check(call.tensors), overlaps(call.tensors)
        self._call = copy.copy(call)
        self._call.args, self._call.kwargs, self._call.tensors = (), {}, []

    @staticmethod
    def suits(call: Call) -> bool:
        values = (*call.args, *call.kwargs.values())
        tensors = [it for it in values if type(it) is _Tensor]
        flat = all(type(it) is _Tensor or constant(it) for it in values) and not call.objects
        return flat and len(tensors) == len(call.tensors) and all(map(is_, tensors, call.tensors))

    def match(self, args: tuple[Any, ...], kwargs: dict[str, Any], own_key: object) -> Call | None:
        """Enough of a `Call` for a replay. Empty its `tensors` afterwards."""
        values = (*args, *kwargs.values()) if kwargs else args
        if [*map(type, values)] != self._types or tuple(kwargs) != self._names or own_key != self._own_key:
            return None
        tensors = [*values]
        if self._constants:
            if not all(map(is_, [it for it in values if type(it) is not _Tensor], self._constants)):
                return None
            tensors = [it for it in values if type(it) is _Tensor]
        if not self._same_layouts(*tensors) or self._read_modes() != self._modes:
            return None
        for tensor in tensors:
            if tensor.__dict__:
                return None
        if len(tensors) > 1 and (
            len({*map(id, tensors)}) < len(tensors) or overlaps(tensors) != self._groups
        ):
            return None
        call, variant = self._call, self.variant
        call.tensors = tensors
        if variant.storage_changed(call) or not variant.untouched(call):
            call.tensors = []
            return None
        return call
