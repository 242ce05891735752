"""Llama, and the families that differ from it only in biases, head norms, windows and the MLP."""

from collections.abc import Callable, Sequence
from typing import Any

from graphsafe.layers.block import Block
from graphsafe.layers.linear import RMSNorm
from graphsafe.models.decoder import Decoder
from graphsafe.models.parts import Parts
from graphsafe.models.settings import windows_of
from graphsafe.models.weights import Weights

FeedForward = Callable[[int, str, RMSNorm], Block]  # From the layer's index, the block's name and its norm.


def llama_like(
    parts: Parts,
    feed_forward: FeedForward | None = None,
    windows: Sequence[int | None] | None = None,
    **attention: Any,
) -> Decoder:
    def layer(index: int, at: str) -> list[Block]:
        norm, window = parts.norm(f"{at}.input_layernorm"), windows[index] if windows else None
        mixer = parts.attention(f"{at}.self_attn", norm, window=window, **attention)
        mlp = f"{at}.mlp", parts.norm(f"{at}.post_attention_layernorm")
        return [mixer, feed_forward(index, *mlp) if feed_forward else parts.mlp(*mlp)]

    return parts.decoder(parts.layers(layer))


def llama(config: Any, weights: Weights) -> Decoder:
    parts, bias = Parts(config, weights), config.attention_bias
    return llama_like(
        parts, lambda _, at, norm: parts.mlp(at, norm, bias=config.mlp_bias), qkv_bias=bias, out_bias=bias
    )


def mistral(config: Any, weights: Weights) -> Decoder:
    return llama_like(Parts(config, weights), windows=windows_of(config), qkv_bias=False, out_bias=False)


def qwen2(config: Any, weights: Weights) -> Decoder:
    return llama_like(Parts(config, weights), windows=windows_of(config), qkv_bias=True, out_bias=False)


def qwen3(config: Any, weights: Weights) -> Decoder:
    parts, bias = Parts(config, weights), config.attention_bias
    return llama_like(parts, windows=windows_of(config), qkv_bias=bias, out_bias=bias, head_norms=True)
