"""Where tensors lie in memory: layouts, overlaps, and copies that keep both."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch

from graphsafe.runtime import private

_ALIGNMENT = 16
# Overlapping tensors: each one's index, and its distance in bytes from the start of the group.
Group = tuple[tuple[int, int], ...]


class Layout(NamedTuple):
    """A tensor without its storage or its place in it."""

    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    conjugated: bool
    negated: bool

    @staticmethod
    def of(tensor: torch.Tensor) -> Layout:
        return Layout(
            tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
        )

    @property
    def span_bytes(self) -> int:
        return span_elements(self.shape, self.strides) * self.dtype.itemsize

    def view(self, storage: torch.UntypedStorage, offset: int) -> torch.Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=self.device)
        tensor.set_(storage, offset, self.shape, self.strides)
        tensor = tensor.conj() if self.conjugated else tensor
        return private.negated(tensor) if self.negated else tensor

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def storage_address(tensor: torch.Tensor) -> int:
    """Identifies a storage only while somebody holds it, and is 0 for all empty ones."""
    return tensor.untyped_storage().data_ptr()


@lru_cache(maxsize=4096)
def span_elements(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def span_bytes(tensor: torch.Tensor) -> int:
    return span_elements(tensor.shape, tensor.stride()) * tensor.itemsize


def overlaps(tensors: Sequence[torch.Tensor]) -> tuple[Group, ...]:
    """The groups of two or more tensors whose byte ranges intersect."""
    if len(tensors) < 2:
        return ()
    groups: list[list[tuple[int, int]]] = []
    base = end = 0
    for start, index in sorted((tensor.data_ptr(), index) for index, tensor in enumerate(tensors)):
        size = span_bytes(tensors[index])
        if not (size and start):
            continue
        if start >= end:
            groups.append([])
            base = start - start % _ALIGNMENT
        groups[-1].append((index, start - base))
        end = max(end, start + size)
    return tuple(sorted(tuple(sorted(group)) for group in groups if len(group) > 1))


def allocate(layouts: Sequence[Layout], groups: Sequence[Group]) -> list[torch.Tensor]:
    """Unfilled tensors with these layouts, which overlap each other as the groups say."""
    made: dict[int, torch.Tensor] = {}
    alone = set(range(len(layouts))).difference(index for group in groups for index, _ in group)
    for group in (*groups, *(((index, 0),) for index in alone)):
        size = max(distance + layouts[index].span_bytes for index, distance in group)
        storage = torch.UntypedStorage(size, device=layouts[group[0][0]].device)
        for index, distance in group:
            made[index] = layouts[index].view(storage, distance // layouts[index].dtype.itemsize)
    return [made[index] for index in range(len(layouts))]


def allocate_like(tensors: Sequence[torch.Tensor], groups: Sequence[Group]) -> list[torch.Tensor]:
    return allocate([Layout.of(tensor) for tensor in tensors], groups)


def copies_of(tensors: Sequence[torch.Tensor], groups: Sequence[Group]) -> list[torch.Tensor]:
    """Copies with the same layouts, which overlap each other in the same way."""
    copies = allocate_like(tensors, groups)
    for copy, tensor in zip(copies, tensors, strict=True):
        copy_values(copy, tensor)
    return copies


def is_dense(tensor: torch.Tensor) -> bool:
    """True if its values are exactly the bytes that it spans."""
    plain = not (tensor.is_conj() or tensor.is_neg() or 0 in tensor.stride())
    return plain and span_bytes(tensor) == tensor.nbytes


def copy_values(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copy between tensors of one layout. `copy_` alone refuses an expanded target."""
    strides = target.stride()
    if 0 in strides:
        first = tuple(slice(None) if stride else slice(1) for stride in strides)
        target, source = target[first], source[first]
    target.copy_(source.detach() if source.requires_grad else source)


def as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
