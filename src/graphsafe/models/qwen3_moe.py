"""Qwen3-MoE: Qwen3, with experts for the MLP of some or all layers."""

from typing import Any

from graphsafe.kernels.experts import Matrices
from graphsafe.layers.block import Block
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

    def matrices(at: str) -> tuple[Matrices, Matrices]:
        own = parts.channels(inner)
        if weights.has(f"{at}.gate_up_proj"):  # As transformers holds them in memory.
            up = weights.take(f"{at}.gate_up_proj", count, own + own, hidden)
            return Matrices(up), Matrices(weights.take(f"{at}.down_proj", count, hidden, own))
        up, down = weights.empty(count, own + own, hidden), weights.empty(count, hidden, own)
        for name, every in zip(("gate", "up", "down"), (*up.chunk(2, 1), down), strict=True):
            shape = (hidden, own) if every is down else (own, hidden)
            for expert, matrix in enumerate(every):
                weights.place(f"{at}.{expert}.{name}_proj.weight", matrix, shape)
        return Matrices(up), Matrices(down)

    def feed_forward(index: int, at: str, norm: RMSNorm) -> Block:
        if not count or index in config.mlp_only_layers or (index + 1) % sparse_step:
            return parts.mlp(at, norm)
        return parts.experts(
            f"{at}.gate", norm, lambda: matrices(f"{at}.experts"), renormalize=config.norm_topk_prob
        )

    return llama_like(parts, feed_forward, windows_of(config), qkv_bias=bias, out_bias=bias, head_norms=True)
