"""Cuts a padded call's outputs to their real sizes. Those that shared memory still do."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from graphsafe.runtime.memory import is_dense, overlaps, span_bytes
from graphsafe.runtime.padding.buckets import corner
from graphsafe.runtime.padding.output_sizes import Shapes

Pair = tuple[torch.Tensor, torch.Tensor]  # A real tensor, and the padded one that stands for it.


def cut(tensors: Sequence[torch.Tensor], shapes: Shapes, arguments: Sequence[Pair]) -> list[torch.Tensor]:
    bases, made = list(arguments), list(tensors)
    shared = {index for group in overlaps(tensors) for index, _ in group}
    order = sorted(range(len(tensors)), key=lambda index: -tensors[index].nbytes if index in shared else 0)
    for index in order:
        tensor, shape = tensors[index], shapes[index]
        base = next((pair for pair in bases if _lies_in(tensor, pair[1])), None)
        if base:
            made[index] = base[0] if tensor is base[1] else _same_view(tensor, shape, *base)
        elif tensor.shape != shape:
            part = corner(tensor, shape)
            made[index] = part.clone() if is_dense(tensor) and not is_dense(part) else part
            if index in shared and is_dense(tensor):
                bases.append((made[index], tensor))
    return made


def _lies_in(tensor: torch.Tensor, base: torch.Tensor) -> bool:
    distance = tensor.data_ptr() - base.data_ptr()
    return tensor is base or (0 <= distance < span_bytes(base) and tensor.dtype == base.dtype)


def _same_view(
    view: torch.Tensor, shape: Sequence[int], real: torch.Tensor, padded: torch.Tensor
) -> torch.Tensor:
    """What is to `real` as `view` is to `padded`, which is dense."""
    sizes = zip(padded.stride(), real.stride(), padded.shape, strict=True)
    steps = sorted(((old, new) for old, new, size in sizes if size > 1), reverse=True)

    def moved(distance: int) -> int:
        total = 0
        for old, new in steps:
            count, distance = divmod(distance, old)
            total += count * new
        return total

    start = int(real.storage_offset()) + moved((view.data_ptr() - padded.data_ptr()) // view.itemsize)
    return real.as_strided(shape, [*map(moved, view.stride())], start)
