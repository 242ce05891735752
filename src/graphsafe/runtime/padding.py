"""Pads calls to their buckets, once it is known that their outputs can be cut back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from graphsafe.runtime.buckets import Lengths, Padder, corner, memory_format_of
from graphsafe.runtime.call import Call
from graphsafe.runtime.memory import overlaps
from graphsafe.runtime.output_sizes import OutputSizes, Shapes
from graphsafe.runtime.report import Fallback
from graphsafe.runtime.source import Location
from graphsafe.runtime.structure import take_apart
from graphsafe.runtime.trace import Trace

_MAX_FAMILIES = 256
_MAX_SURPRISES = 2  # One may be a change of state, such as another head on the model.


@dataclass
class Family:
    """Calls that differ only in their lengths."""

    sizes: OutputSizes
    clean: bool = False  # Run without padding, it had no side effect that padding could have spoilt.
    surprises: int = 0


@dataclass
class Padded:
    """One call, padded unless its `lengths` are its `sizes`."""

    call: Call
    lengths: Lengths
    sizes: Lengths
    family: Family
    pairs: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)


class Padding:
    def __init__(self, padder: Padder, home: Location, record: Callable[[Fallback], None]) -> None:
        self.padder, self._home, self._record = padder, home, record
        self._families: dict[Hashable, Family] = {}

    def clear(self) -> None:
        self._families.clear()

    def pad(self, call: Call, own_key: Hashable) -> Padded | Fallback:
        lengths, varying = self.padder.measure(call.args, call.kwargs)
        sizes = self.padder.round_up(lengths)
        if sizes is None:
            reason = "a call is longer than the largest bucket"
            return Fallback("H27", reason, *self._home, "add a larger size")
        family = self._family(call, own_key, varying)
        known = family.clean and family.surprises < _MAX_SURPRISES and family.sizes.at(lengths) is not None
        shares_memory = any(
            id(call.tensors[at]) in varying for group in overlaps(call.tensors) for at, _ in group
        )
        if shares_memory or not (known or sizes == lengths):
            return Padded(call, lengths, lengths, family)
        args, kwargs = list(call.args), dict(call.kwargs)
        pairs = self.padder.resize(args, kwargs, sizes)
        return Padded(call.like(args, kwargs) if pairs else call, lengths, sizes, family, pairs)

    def finish(self, padded: Padded, result: Any, trace: Trace, written: Collection[int]) -> bool:
        """Cut the result back, in place. False if its shapes were not the expected ones."""
        family, call = padded.family, padded.call
        if written:
            changed = {id(call.tensors[index]) for index in written}
            with torch.inference_mode():
                for original, stand_in in padded.pairs:
                    if id(stand_in) in changed:
                        original.copy_(corner(stand_in, original.shape))
        given = set(map(id, call.objects))
        structure, parts = take_apart(result, lambda it: id(it) in given or isinstance(it, torch.nn.Module))
        if not family.sizes.add(padded.sizes, structure, tuple(tuple(it.shape) for it in parts.tensors)):
            family.surprises += 1
            if family.surprises == _MAX_SURPRISES:
                self._record(self.uncuttable())
        if padded.sizes == padded.lengths:
            family.clean = not (trace.blockers or trace.side_effects)
            return True
        shapes = family.sizes.at(padded.lengths)
        if shapes is not None:
            _cut(parts.tensors, shapes)
        return shapes is not None

    def uncuttable(self) -> Fallback:
        reason = (
            "its outputs follow the padded length in a way that cannot be cut back, so calls are not padded"
        )
        remedy = "return sizes that are fixed, or a multiple, an even fraction or an offset of one length"
        return Fallback("H23", reason, *self._home, remedy)

    def _family(self, call: Call, own_key: Hashable, varying: dict[int, set[int]]) -> Family:
        fixed = [
            tuple([size for dim, size in enumerate(it.shape) if dim not in varying.get(id(it), ())])
            for it in call.tensors
        ]
        key = call.structure, tuple(fixed), own_key, torch.is_grad_enabled()
        if key not in self._families:
            if len(self._families) >= _MAX_FAMILIES:
                del self._families[next(iter(self._families))]
            self._families[key] = Family(OutputSizes([bucket.sizes for bucket in self.padder.buckets]))
        return self._families[key]


def _cut(tensors: list[torch.Tensor], shapes: Shapes) -> None:
    for tensor, shape in zip(tensors, shapes, strict=True):
        if tensor.shape != shape:
            layout, part = memory_format_of(tensor), corner(tensor, shape)
            tensor.data = (
                part.contiguous(memory_format=layout) if tensor.is_contiguous(memory_format=layout) else part
            )
