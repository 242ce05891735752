"""`Bucket`: a dimension that varies, and how the arguments are padded along it."""

from __future__ import annotations

import numbers
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from graphsafe.errors import InputError, brief, require_integer
from graphsafe.runtime.call import argument_at, replace_argument
from graphsafe.runtime.padding.output_sizes import Lengths
from graphsafe.runtime.signature import Places, Signature

_FORM = 'Bucket(sizes=[32, 64], pad={"input_ids": (1, 0)})'


@dataclass(frozen=True, eq=False)
class Bucket:
    """One dimension that varies. Calls are padded to the next of `sizes`, and their outputs are cut back.

    pad: for each argument that has the dimension, `(dim, value)`. `dim` may be several, as for a square mask.
    spare: parts of the state that padding is aimed at, and that its checks therefore disregard.
    """

    sizes: Sequence[int]
    pad: Mapping[Any, tuple[int | Sequence[int], float]]
    spare: Sequence[torch.Tensor] = ()

    def __post_init__(self) -> None:
        sizes = list(self.sizes) if isinstance(self.sizes, Iterable) else []
        if not sizes:
            raise InputError(f"buckets need a list of sizes, not {brief(self.sizes)}")
        object.__setattr__(
            self, "sizes", sorted({require_integer("each size of buckets", it, 1) for it in sizes})
        )
        if not isinstance(self.pad, Mapping) or not self.pad:
            raise InputError(f"buckets need the arguments to pad, as in {_FORM}, not {brief(self.pad)}")
        for name, rule in self.pad.items():
            whole = isinstance(rule, (tuple, list)) and len(rule) == 2 and isinstance(rule[1], numbers.Number)
            if not whole or not _dims(rule[0]) or not all(type(dim) is int for dim in _dims(rule[0])):
                raise InputError(
                    f"buckets need (dimension, padding value) for {brief(name)}, not {brief(rule)}"
                )
        if not isinstance(self.spare, (list, tuple)) or not all(map(torch.is_tensor, self.spare)):
            raise InputError(f"the spare of buckets must be a list of tensors, not {brief(self.spare)}")


def _dims(dims: Any) -> tuple[int, ...]:
    return tuple(dims) if isinstance(dims, (tuple, list)) else (dims,)


class _Rule(NamedTuple):
    axis: int
    dim: int
    value: float
    name: object


class Padder:
    def __init__(self, buckets: object, signature: Signature, static: Places) -> None:
        listed: Any = buckets if isinstance(buckets, (list, tuple)) else [buckets]
        if not listed or not all(isinstance(it, Bucket) for it in listed):
            raise InputError(f"buckets must be one {_FORM} or a list of them, not {brief(buckets)}")
        self.buckets: list[Bucket] = list(listed)
        self._rules: dict[int | str, list[_Rule]] = {}
        # Those whose names only a `**kwargs` could take, until a call shows that it does.
        self._unconfirmed = {
            axis for axis, bucket in enumerate(self.buckets) if not any(map(signature.declares, bucket.pad))
        }
        for axis, bucket in enumerate(self.buckets):
            for name, (dims, value) in bucket.pad.items():
                for place in signature.places("buckets", [name]):
                    rules = self._rules.setdefault(place, [])
                    if place in static or any(rule.dim in _dims(dims) for rule in rules):
                        raise InputError(
                            f"buckets pad {brief(name)}, which is static, data or already padded there"
                        )
                    rules += [_Rule(axis, dim, value, name) for dim in _dims(dims)]

    def measure(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Lengths, dict[int, dict[int, int]]]:
        """The lengths of a call, and for each tensor, by its id, the bucket of each dimension that varies."""
        lengths: dict[int, tuple[int, _Rule]] = {}
        varying: dict[int, dict[int, int]] = {}
        for place, rules in self._rules.items():
            tensor = argument_at(place, args, kwargs)
            for rule in rules if tensor is not None else ():
                if not isinstance(tensor, torch.Tensor) or not -tensor.ndim <= rule.dim < tensor.ndim:
                    found = (
                        f"has shape {list(tensor.shape)}"
                        if torch.is_tensor(tensor)
                        else f"is {brief(tensor)}"
                    )
                    raise InputError(f"buckets pad dimension {rule.dim} of {brief(rule.name)}, which {found}")
                length, first = lengths.setdefault(rule.axis, (tensor.shape[rule.dim], rule))
                if tensor.shape[rule.dim] != length:
                    raise InputError(
                        f"{brief(first.name)} and {brief(rule.name)} share a bucket, "
                        f"but have lengths {length} and {tensor.shape[rule.dim]}"
                    )
                varying.setdefault(id(tensor), {})[rule.dim % tensor.ndim] = rule.axis
        if self._unconfirmed:
            self._confirm(lengths, kwargs)
        return tuple(lengths[axis][0] if axis in lengths else 0 for axis in range(len(self.buckets))), varying

    def _confirm(self, found: Collection[int], kwargs: dict[str, Any]) -> None:
        if found:  # The other buckets may be for arguments that only some calls have.
            self._unconfirmed.clear()
        for axis in self._unconfirmed:
            if not any(name in kwargs for name in self.buckets[axis].pad):
                names = ", ".join(map(brief, self.buckets[axis].pad))
                given = f"its keywords are ({', '.join(kwargs)})" if kwargs else "it has no keywords"
                raise InputError(f"buckets name {names}, but the call has no such argument: {given}")

    def round_up(self, lengths: Lengths) -> Lengths | None:
        pairs = list(zip(self.buckets, lengths, strict=True))
        if any(length > bucket.sizes[-1] for bucket, length in pairs):
            return None
        return tuple(length and bucket.sizes[bisect_left(bucket.sizes, length)] for bucket, length in pairs)

    def resize(
        self, args: list[Any], kwargs: dict[str, Any], lengths: Lengths, *, tiled: bool = False
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Pad or cut the arguments in place. Returns each old tensor beside the one that replaced it.

        `tiled` lengthens them with their own elements, in place of padding.
        """
        made: dict[object, tuple[torch.Tensor, torch.Tensor]] = {}
        for place, rules in self._rules.items():
            if (tensor := argument_at(place, args, kwargs)) is not None:
                how = id(tensor), tuple(rule[:3] for rule in rules)
                if how not in made:
                    made[how] = tensor, (_tiled if tiled else _resized)(tensor, rules, lengths)
                replace_argument(place, made[how][1], args, kwargs)
        return [pair for pair in made.values() if pair[0] is not pair[1]]


def corner(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """The leading elements, as far as both shapes reach."""
    return tensor.as_strided([*map(min, tensor.shape, shape)], tensor.stride())


def is_laid_out_plainly(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous(memory_format=_memory_format(tensor))


def _memory_format(tensor: torch.Tensor) -> torch.memory_format:
    may_be_last = tensor.ndim == 4 and not tensor.is_contiguous()
    is_last = may_be_last and tensor.is_contiguous(memory_format=torch.channels_last)
    return torch.channels_last if is_last else torch.contiguous_format


def _tiled(tensor: torch.Tensor, rules: list[_Rule], lengths: Lengths) -> torch.Tensor:
    for rule in rules:
        places = torch.arange(lengths[rule.axis], device=tensor.device) % tensor.shape[rule.dim]
        tensor = tensor.index_select(rule.dim, places)
    return tensor


def _resized(tensor: torch.Tensor, rules: list[_Rule], lengths: Lengths) -> torch.Tensor:
    """Its strides follow from its shape alone, or one bucket would need several graphs."""
    shape = list(tensor.shape)
    for rule in rules:
        shape[rule.dim] = lengths[rule.axis]
    resized = torch.empty(
        shape, dtype=tensor.dtype, device=tensor.device, memory_format=_memory_format(tensor)
    )
    if resized.shape == tensor.shape and resized.stride() == tensor.stride():
        return tensor
    for rule in rules:
        if (spare := shape[rule.dim] - tensor.shape[rule.dim]) > 0:
            resized.narrow(rule.dim, tensor.shape[rule.dim], spare).fill_(rule.value)
    corner(resized, tensor.shape).copy_(corner(tensor, shape))
    if attributes := vars(tensor):
        resized.__dict__ = attributes
    return resized
