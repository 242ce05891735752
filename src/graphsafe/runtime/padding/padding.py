"""Decides which calls are padded to their buckets, and cuts their results back."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from graphsafe.runtime.call import Call
from graphsafe.runtime.memory import overlaps
from graphsafe.runtime.padding.buckets import Lengths, Padder, corner, is_laid_out_plainly
from graphsafe.runtime.padding.cutting import Pair, cut
from graphsafe.runtime.padding.output_sizes import Rule, Shapes
from graphsafe.runtime.report import Fallback
from graphsafe.runtime.source import Location
from graphsafe.runtime.structure import Builder, Flattener, Shape, take_apart
from graphsafe.runtime.variant import Variant

_MAX_FAMILIES = 256
_FIRST_LENGTHS, _MAX_LENGTHS = 512, 1 << 16


@dataclass
class Family:
    """Calls that differ only in their lengths."""

    clean: bool = False  # Its last run without padding had no side effect that padding could have spoilt.
    refused: bool = False  # Padding has changed one of its results.
    unpadded: set[Lengths] = field(default_factory=set)
    unprepared: set[Lengths] = field(default_factory=set)  # Sizes whose first call must be a real one.
    effects: Counter[Lengths] = field(default_factory=Counter)
    checks: int = 0  # That passed since a shape rule was last derived.
    # Each rule that was derived, or None where that failed, with the variant whose guards it rests on.
    rules: list[tuple[Rule | None, weakref.ref[Variant]]] = field(default_factory=list)
    seen: set[Lengths] = field(default_factory=set)  # Those that no shape rule covered.

    def is_worth_a_check(self, lengths: Lengths) -> bool:
        """A check costs many eager calls. Once there have been many, a length must come twice to get one."""
        is_worth = len(self.seen) < _FIRST_LENGTHS or lengths in self.seen
        if len(self.seen) < _MAX_LENGTHS:
            self.seen.add(lengths)
        return is_worth

    def note_effects(self, lengths: Lengths, *, is_sure: bool) -> bool:
        """True if such calls are no longer padded. Once is set-up, twice is a habit."""
        self.effects[lengths] += 1
        if is_sure or self.effects[lengths] > 1:
            self.unpadded.add(lengths)
        return lengths in self.unpadded

    def note_unpadded_run(self, sizes: Lengths, *, clean: bool) -> None:
        self.clean = clean
        self.unprepared.discard(sizes)

    def pads(self, lengths: Lengths, sizes: Lengths) -> bool:
        return self.clean and not (self.refused or lengths in self.unpadded or sizes in self.unprepared)


@dataclass
class Padded:
    """One call, padded if it has any `pairs`."""

    real: Call
    call: Call
    lengths: Lengths
    sizes: Lengths
    family: Family
    pairs: list[Pair] = field(default_factory=list)

    @property
    def cuts(self) -> list[tuple[int, int]]:
        """Each padded size beside the real one."""
        return [pair for pair in zip(self.sizes, self.lengths, strict=True) if pair[0] != pair[1]]

    def write_back(self, written: Collection[int]) -> None:
        """Given the indices of the padded call's tensors that were written."""
        if written:
            changed = {id(self.call.tensors[index]) for index in written}
            with torch.inference_mode():
                for original, stand_in in self.pairs:
                    if id(stand_in) in changed:
                        original.copy_(corner(stand_in, original.shape))

    @property
    def is_laid_out_plainly(self) -> bool:
        """Otherwise `contiguous` and `reshape` copy a real argument, where they do not copy its stand-in."""
        return all(is_laid_out_plainly(real) for real, _ in self.pairs)

    def unpadded(self) -> Padded:
        return Padded(self.real, self.real, self.lengths, self.lengths, self.family)

    def tensors_of(self, result: Any) -> list[torch.Tensor]:
        return self._taken_apart(result)[1].tensors

    def cut(self, result: Any, shapes: Shapes) -> Any:
        shape, parts = self._taken_apart(result)
        return Builder(cut(parts.tensors, shapes, self.pairs), parts.objects).build(shape)

    def _taken_apart(self, result: Any) -> tuple[Shape, Flattener]:
        given = set(map(id, self.call.objects))
        return take_apart(result, lambda it: id(it) in given or isinstance(it, torch.nn.Module))


class Padding:
    def __init__(self, padder: Padder, home: Location) -> None:
        self.padder, self._home = padder, home
        self.spare = [tensor for bucket in padder.buckets for tensor in bucket.spare]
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
        shares_memory = any(
            id(call.tensors[at]) in varying for group in overlaps(call.tensors) for at, _ in group
        )
        if shares_memory or not family.pads(lengths, sizes):
            return Padded(call, call, lengths, lengths, family)
        return self.resized(call, lengths, sizes, family)

    def resized(self, call: Call, lengths: Lengths, sizes: Lengths, family: Family) -> Padded:
        args, kwargs = list(call.args), dict(call.kwargs)
        pairs = self.padder.resize(args, kwargs, sizes)
        return Padded(call, call.like(args, kwargs) if pairs else call, lengths, sizes, family, pairs)

    def _family(self, call: Call, own_key: Hashable, varying: Mapping[int, Collection[int]]) -> Family:
        fixed = [
            tuple([size for dim, size in enumerate(it.shape) if dim not in varying.get(id(it), ())])
            for it in call.tensors
        ]
        key = call.structure, tuple(fixed), own_key, torch.is_grad_enabled()
        if key not in self._families:
            if len(self._families) >= _MAX_FAMILIES:
                del self._families[next(iter(self._families))]
            self._families[key] = Family()
        return self._families[key]
