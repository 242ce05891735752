"""A mixture of experts: choosing each token's experts, and adding what they make of it."""

from collections import Counter
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from graphsafe.kernels.alone import each_token
from graphsafe.kernels.linear import ACTIVATIONS, times
from graphsafe.kernels.registry import operator

NO_EXPERT = -1
MXFP4_BLOCK = 32  # Weights that share a scale.
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_UNPACKED_AT_ONCE_BYTES = 2 << 20  # What this becomes stays in the processor's cache.


class Matrices(NamedTuple):
    """One projection of every expert. With scales, the weight is MXFP4."""

    weight: Tensor
    scales: Tensor | None = None
    bias: Tensor | None = None


@operator(writes=("loads",), early_reads=("slots",))
def route(
    logits: Tensor, slots: Tensor, loads: Tensor, top_k: int, renormalize: bool
) -> tuple[Tensor, Tensor]:
    """Each token's experts (int32, the best first) and their shares (float32), from its own logits alone.

    Shares are a softmax over the chosen experts, or over all without `renormalize`. In a tie, the first
    wins. A padding token, which has slot 0, gets NO_EXPERT. `loads` counts the tokens of each expert.
    """
    experts = logits.nan_to_num(-torch.inf).sort(dim=1, descending=True, stable=True).indices[:, :top_k]
    shares = logits.gather(1, experts).softmax(1) if renormalize else logits.softmax(1).gather(1, experts)
    padding = slots == 0
    loads += experts[~padding].flatten().bincount(minlength=len(loads))
    return experts.masked_fill(padding[:, None], NO_EXPERT).int(), shares.masked_fill(padding[:, None], 0)


@operator(writes=("stream",), early_reads=("gain", "down", "down_scales", "down_bias"))
def mix_experts(
    stream: Tensor,
    experts: Tensor,
    shares: Tensor,
    gain: Tensor,
    up: Tensor,
    up_scales: Tensor | None,
    up_bias: Tensor | None,
    down: Tensor,
    down_scales: Tensor | None,
    down_bias: Tensor | None,
    eps: float,
    activation: str,
    alpha: float,
    limit: float,
    accumulate: bool,
    deterministic: bool,
) -> None:
    """`stream (+)= sum(share * down[expert] @ gated(up[expert] @ rms_norm(stream, gain)))`.

    up: [experts, 2 inner, hidden], the gates first. down: [experts, hidden, inner].
    A matrix with scales is MXFP4: uint8 with two weights a byte, and one scale for MXFP4_BLOCK of them.
    The activation "clamped" is gpt-oss's, and the only one that reads `alpha` and `limit`.
    """
    normed = functional.rms_norm(stream, gain.shape, gain, eps)
    matrices = Matrices(up, up_scales, up_bias), Matrices(down, down_scales, down_bias)
    total = mix_on_host(normed, experts, shares, *matrices, activation, alpha, limit, deterministic)
    stream.copy_(total.add_(stream) if accumulate else total)


def mix_on_host(
    normed: Tensor,
    experts: Tensor,
    shares: Tensor,
    up: Matrices,
    down: Matrices,
    activation: str,
    alpha: float,
    limit: float,
    deterministic: bool,
) -> Tensor:
    """The sum that `mix_experts` adds, in float32. Only the products are done an expert at a time."""
    if deterministic:
        alone, rest = each_token(normed, experts, shares), (up, down, activation, alpha, limit, False)
        return torch.cat([mix_on_host(x, chosen, share, *rest) for x, chosen, share in alone])
    chosen, total = experts.flatten().tolist(), torch.zeros_like(normed, dtype=torch.float32)
    order = sorted((pair for pair, it in enumerate(chosen) if it != NO_EXPERT), key=chosen.__getitem__)
    if not order:
        return total
    counts, pairs = Counter(map(chosen.__getitem__, order)), torch.tensor(order, device=normed.device)
    tokens = pairs // experts.shape[1]

    def by_expert(x: Tensor, matrices: Matrices) -> Tensor:
        groups = zip(x.split_with_sizes([*counts.values()]), counts, strict=True)
        return torch.cat([_times_expert(rows, expert, *matrices) for rows, expert in groups])

    gate, value = by_expert(normed.index_select(0, tokens), up).chunk(2, 1)
    if activation == "clamped":
        gate = gate.clamp(max=limit)
        inner = gate * (alpha * gate).sigmoid() * (value.clamp(-limit, limit) + 1)
    else:
        inner = ACTIVATIONS[activation](gate) * value
    return total.index_add_(0, tokens, by_expert(inner, down) * shares.take(pairs)[:, None])


def _times_expert(
    x: Tensor, expert: int, weight: Tensor, scales: Tensor | None, bias: Tensor | None
) -> Tensor:
    if scales is None:
        y = times(x, weight[expert])
    else:
        rows = max(1, _UNPACKED_AT_ONCE_BYTES // weight.shape[2])
        parts = zip(weight[expert].split(rows), scales[expert].split(rows), strict=True)
        y = torch.cat([times(x, unpack_mxfp4(*part).to(x.dtype)) for part in parts], 1)
    return y if bias is None else y.add_(bias[expert])


def unpack_mxfp4(packed: Tensor, scales: Tensor) -> Tensor:
    """In bfloat16, which is exact. A byte's low half comes first, and a scale is a float's exponent bits."""
    table = _four_weights_by_code().expand(*packed.shape[:-1], -1)
    blocks = table.gather(-1, packed.view(torch.uint16).long()).view(torch.bfloat16)
    factors = (scales.to(torch.int16) << 7).view(torch.bfloat16)
    return blocks.view(*scales.shape, MXFP4_BLOCK).mul_(factors[..., None]).flatten(-2)


@cache
def _four_weights_by_code() -> Tensor:
    values = torch.tensor([*_MAGNITUDES, *(-it for it in _MAGNITUDES)], dtype=torch.bfloat16, device="cpu")
    return torch.cartesian_prod(*[values] * 4).flip(1).view(torch.int64).flatten()
