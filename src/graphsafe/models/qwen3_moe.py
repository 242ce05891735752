"""Qwen3-MoE: Qwen3, with experts for the MLP of some or all layers."""

from typing import Any

from graphsafe.layers.block import Block
from graphsafe.layers.experts import Matrices
from graphsafe.layers.linear import RMSNorm
from graphsafe.models.decoder import Decoder
from graphsafe.models.llama import llama_like
from graphsafe.models.parts import Parts
from graphsafe.models.settings import expert_count_of, size_of, windows_of
from graphsafe.models.weights import Weights


def qwen3_moe(config: Any, weights: Weights) -> Decoder:
    parts, hidden, bias = Parts(config, weights), config.hidden_size, config.attention_bias
    count, inner = expert_count_of(config, "num_experts"), size_of(config, "moe_intermediate_size")
    sparse_step = size_of(config, "decoder_sparse_step")

    def feed_forward(index: int, at: str, norm: RMSNorm) -> Block:
        if not count or index in config.mlp_only_layers or (index + 1) % sparse_step:
            return parts.mlp(at, norm)
        up, down = weights.empty(count, 2 * inner, hidden), weights.empty(count, hidden, inner)
        if weights.has(f"{at}.experts.gate_up_proj"):  # As transformers holds them in memory.
            weights.place(f"{at}.experts.gate_up_proj", up)
            weights.place(f"{at}.experts.down_proj", down)
        else:
            for name, every in (("gate", up[:, :inner]), ("up", up[:, inner:]), ("down", down)):
                for expert, matrix in enumerate(every):
                    weights.place(f"{at}.experts.{expert}.{name}_proj.weight", matrix)
        return parts.experts(
            f"{at}.gate", norm, Matrices(up), Matrices(down), renormalize=config.norm_topk_prob
        )

    return llama_like(parts, feed_forward, windows_of(config), qkv_bias=bias, out_bias=bias, head_norms=True)
