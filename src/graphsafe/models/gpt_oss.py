"""gpt-oss: attention with sinks and windows, and experts with biases, plain or in MXFP4."""

from typing import Any

import torch
from torch import Tensor

from graphsafe.errors import CheckpointError
from graphsafe.kernels.experts import MXFP4_BLOCK, Matrices
from graphsafe.layers.experts import Experts
from graphsafe.layers.linear import RMSNorm
from graphsafe.models.decoder import Decoder
from graphsafe.models.layout import Size
from graphsafe.models.llama import llama_like
from graphsafe.models.parts import Parts
from graphsafe.models.settings import expert_count_of, number_of, require_setting, windows_of
from graphsafe.models.weights import Weights


def gpt_oss(config: Any, weights: Weights) -> Decoder:
    require_setting(config, "hidden_act", "silu")
    require_setting(config, "experts_per_token", config.num_experts_per_tok)
    parts, hidden, inner = Parts(config, weights), config.hidden_size, config.intermediate_size
    count, bias = expert_count_of(config, "num_local_experts", least=1), config.attention_bias
    alpha, limit = number_of(config, "swiglu_alpha", 1.702), number_of(config, "swiglu_limit", 7.0, least=0)
    said_packed = bool(getattr(config, "quantization_config", None))

    def is_packed(name: str) -> bool:
        """A model that was unpacked and saved again often keeps its quantization_config."""
        packed = weights.has(f"{name}_blocks") or (said_packed and not weights.has(name))
        if packed and (odd := [it for it in (hidden, inner) if it % MXFP4_BLOCK]):
            raise CheckpointError(
                f"config.json: MXFP4 needs widths in multiples of {MXFP4_BLOCK}, not {odd[0]}"
            )
        return packed

    def projection(name: str, halves: int, outputs: Size, inputs: Size) -> Matrices:
        """The checkpoint alternates the rows of two halves. We keep one half after the other."""

        def take(suffix: str, *tail: Size, dtype: torch.dtype | None = None) -> Tensor:
            whole = weights.empty(count, halves, outputs, *tail, dtype=dtype)
            weights.place(name + suffix, whole.transpose(1, 2), (count, outputs * halves, *tail))
            return whole.flatten(1, 2)

        if is_packed(name):
            blocks = take("_blocks", inputs // MXFP4_BLOCK, MXFP4_BLOCK // 2, dtype=torch.uint8)
            return Matrices(
                blocks.flatten(2), take("_scales", inputs // MXFP4_BLOCK, dtype=torch.uint8), take("_bias")
            )
        weight = weights.empty(count, halves, outputs, inputs)
        weights.place(name, weight.permute(0, 3, 2, 1), (count, inputs, outputs * halves))
        return Matrices(weight.flatten(1, 2), None, take("_bias"))

    def experts(_: int, at: str, norm: RMSNorm) -> Experts:
        up, down = f"{at}.experts.gate_up_proj", f"{at}.experts.down_proj"
        own = parts.channels(inner, MXFP4_BLOCK if is_packed(down) else None)
        return parts.experts(
            f"{at}.router",
            norm,
            lambda: (projection(up, 2, own, hidden), projection(down, 1, hidden, own)),
            router_bias=True,
            activation="clamped",
            alpha=alpha,
            limit=limit,
        )

    return llama_like(parts, experts, windows_of(config), qkv_bias=bias, out_bias=bias, sinks=True)
