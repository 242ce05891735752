"""Stands in for a checkpoint's tensors, with `load_format="dummy"`."""

import torch
from torch import Tensor

_DEVIATION = 0.02
_EXPONENTS = 119, 121  # With random codes, these scales give MXFP4 weights about that deviation.
_DRAWN_AT_ONCE = 1 << 18


def randomize(name: str, tensor: Tensor, seed: int, *, is_gain: bool) -> Tensor:
    """Of a contiguous tensor. The values follow from the seed, its size and the kind of its device."""
    generator = torch.Generator(tensor.device).manual_seed(seed)
    if not tensor.is_floating_point():
        return tensor.random_(*(_EXPONENTS if name.endswith("scales") else (0, 256)), generator=generator)
    if not tensor.is_cpu:
        return tensor.normal_(is_gain, _DEVIATION, generator=generator)
    for part in tensor.view(-1).split(_DRAWN_AT_ONCE):  # A CPU draws float32 several times as fast.
        part.copy_(
            torch.empty_like(part, dtype=torch.float32).normal_(is_gain, _DEVIATION, generator=generator)
        )
    return tensor
