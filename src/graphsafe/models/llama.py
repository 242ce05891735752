"""Llama, and the families that differ from it only in biases, head norms and windows."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from graphsafe.cache.state import KVPlane
from graphsafe.errors import CheckpointError
from graphsafe.layers.attention import Attention
from graphsafe.layers.batch import Batch
from graphsafe.layers.linear import MLP, Linear, RMSNorm
from graphsafe.models.config import activation_of, head_width_of, windows_of
from graphsafe.models.rope import rope_of
from graphsafe.models.weights import Weights


class Llama:
    def __init__(
        self,
        config: Any,
        weights: Weights,
        *,
        qkv_bias: bool,
        out_bias: bool,
        mlp_bias: bool = False,
        head_norms: bool = False,
        windows: Sequence[int | None] | None = None,
    ) -> None:
        hidden, inner, width = config.hidden_size, config.intermediate_size, head_width_of(config)
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        if heads % kv_heads:
            raise CheckpointError(f"config.json: {kv_heads} key-value heads do not divide {heads} heads")
        activation = activation_of(config, "hidden_act")

        def norm(name: str, size: int = hidden) -> RMSNorm:
            return RMSNorm(weights.take(f"{name}.weight", size), config.rms_norm_eps)

        def attention(layer: str, window: int | None) -> Attention:
            at = f"{layer}.self_attn"
            sizes = {"q": heads * width, "k": kv_heads * width, "v": kv_heads * width}
            qkv = weights.linear(
                {f"{at}.{name}_proj": size for name, size in sizes.items()}, hidden, qkv_bias
            )
            return Attention(
                Linear(*qkv, norm(f"{layer}.input_layernorm")),
                Linear(*weights.linear({f"{at}.o_proj": hidden}, heads * width, out_bias)),
                norm(f"{at}.q_norm", width) if head_norms else None,
                norm(f"{at}.k_norm", width) if head_norms else None,
                window,
            )

        def mlp(layer: str) -> MLP:
            up = weights.linear(
                {f"{layer}.mlp.{name}_proj": inner for name in ("gate", "up")}, hidden, mlp_bias
            )
            return MLP(
                Linear(*up, norm(f"{layer}.post_attention_layernorm"), activation, gated=True),
                Linear(*weights.linear({f"{layer}.mlp.down_proj": hidden}, inner, mlp_bias)),
            )

        self.vocab_size = config.vocab_size
        self.rope, self.context_length = rope_of(config, width, weights.device)
        self.embedding, head = weights.embedding_and_head(
            "model.embed_tokens.weight", self.vocab_size, hidden, tied=config.tie_word_embeddings
        )
        self.layers = [
            (attention(f"model.layers.{index}", window), mlp(f"model.layers.{index}"))
            for index, window in enumerate(windows or [None] * config.num_hidden_layers)
        ]
        self.head = Linear(head, norm=norm("model.norm"))
        self.state = [KVPlane(kv_heads, width, weights.dtype)] * len(self.layers)

    def forward(self, batch: Batch) -> Tensor:
        turns = self.rope.turns(batch)
        stream = functional.embedding(batch.token_ids, self.embedding)
        for (attention, mlp), plane in zip(self.layers, batch.state, strict=True):
            stream = mlp.add_to(attention.add_to(stream, batch, plane, turns))
        return stream

    def write_logits(self, out: Tensor, hidden: Tensor) -> None:
        self.head.write(out, hidden)


def llama(config: Any, weights: Weights) -> Llama:
    bias = config.attention_bias
    return Llama(config, weights, qkv_bias=bias, out_bias=bias, mlp_bias=config.mlp_bias)


def mistral(config: Any, weights: Weights) -> Llama:
    return Llama(config, weights, qkv_bias=False, out_bias=False, windows=windows_of(config))


def qwen2(config: Any, weights: Weights) -> Llama:
    return Llama(config, weights, qkv_bias=True, out_bias=False, windows=windows_of(config))


def qwen3(config: Any, weights: Weights) -> Llama:
    bias = config.attention_bias
    return Llama(config, weights, qkv_bias=bias, out_bias=bias, head_norms=True, windows=windows_of(config))
