"""A mixture of experts: choosing each token's experts, and adding what they make of it."""

import torch
from torch import Tensor
from torch.nn import functional

from graphsafe.kernels.linear import ACTIVATIONS
from graphsafe.kernels.registry import operator

NO_EXPERT = -1
MXFP4_BLOCK = 32  # Weights that share a scale.
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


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
) -> None:
    """`stream += sum(share * down[expert] @ gated(up[expert] @ rms_norm(stream, gain)))`.

    up: [experts, 2 inner, hidden], the gates first. down: [experts, hidden, inner].
    A matrix with scales is MXFP4: uint8 with two weights a byte, and one scale for MXFP4_BLOCK of them.
    The activation "clamped" is gpt-oss's, and the only one that reads `alpha` and `limit`.
    """

    def times(x: Tensor, expert: int, weight: Tensor, scales: Tensor | None, bias: Tensor | None) -> Tensor:
        matrix = (
            weight[expert] if scales is None else unpack_mxfp4(weight[expert], scales[expert]).to(x.dtype)
        )
        return functional.linear(x, matrix, None if bias is None else bias[expert])

    normed, total = functional.rms_norm(stream, gain.shape, gain, eps), stream.to(torch.float32, copy=True)
    for expert in sorted(set(experts.flatten().tolist()) - {NO_EXPERT}):
        tokens, choices = (experts == expert).nonzero(as_tuple=True)
        gate, value = times(normed[tokens], expert, up, up_scales, up_bias).chunk(2, 1)
        if activation == "clamped":
            gate = gate.clamp(max=limit)
            inner = gate * (alpha * gate).sigmoid() * (value.clamp(-limit, limit) + 1)
        else:
            inner = ACTIVATIONS[activation](gate) * value
        made = times(inner, expert, down, down_scales, down_bias)
        total.index_add_(0, tokens, made * shares[tokens, choices, None])
    stream.copy_(total)


def unpack_mxfp4(packed: Tensor, scales: Tensor) -> Tensor:
    """In float32. A byte's low half comes first, and a scale is an exponent with a bias of 127."""
    values = torch.tensor(
        [*_MAGNITUDES, *(-it for it in _MAGNITUDES)], dtype=torch.float32, device=packed.device
    )
    by_byte = torch.cartesian_prod(values, values).flip(1).view(torch.int64).flatten()  # Two values an item.
    blocks = (
        by_byte.index_select(0, packed.flatten().int()).view(torch.float32).view(*scales.shape, MXFP4_BLOCK)
    )
    return blocks.mul_(torch.exp2(scales.float() - 127)[..., None]).flatten(-2)
