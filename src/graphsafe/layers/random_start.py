"""Random numbers that follow from a seed and a position alone, so that no schedule can change them."""

import math

import torch
from torch import Tensor

from graphsafe.kernels.sampling import MIX_FIRST, MIX_SECOND

_WORD = 0xFFFFFFFF
_TRUNCATED_SHARE = math.erf(3 / math.sqrt(2))


def random_start(seeds: Tensor, positions: Tensor, width: int) -> Tensor:
    """float32 [tokens, width], standard normal and truncated at 3. Seeds are int64, one for each token."""
    keys = _mix(_mix(positions + (seeds & _WORD)) ^ (seeds >> 32))[:, None]
    bits = _mix(_mix(torch.arange(width, device=seeds.device)) ^ _mix(keys + positions[:, None]))
    centred = ((bits >> 8).float() - (2**23 - 0.5)) * (2.0**-23 * _TRUNCATED_SHARE)
    return centred.erfinv() * math.sqrt(2)


def _mix(x: Tensor) -> Tensor:
    x = x & _WORD
    x = (x ^ (x >> 16)) * MIX_FIRST & _WORD
    x = (x ^ (x >> 13)) * MIX_SECOND & _WORD
    return x ^ (x >> 16)
