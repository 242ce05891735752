"""Ouro: all layers loop, every branch has a norm on either side, and a learned gate says when to exit."""

from typing import Any

from graphsafe.cache.state import Latents
from graphsafe.layers.linear import Linear
from graphsafe.layers.sandwich import Sandwich
from graphsafe.models.looped import Looped
from graphsafe.models.parts import Parts
from graphsafe.models.rope import rope_of
from graphsafe.models.settings import head_width_of
from graphsafe.models.weights import Weights

# Random attention averages its context. At full gain, every token of a sequence would exit at one depth.
_RANDOM_ATTENTION_GAIN = 0.002


def ouro(config: Any, weights: Weights) -> Looped:
    parts = Parts(config, weights)
    core = []
    for layer in parts.layers():
        before, after = (parts.norm(f"{layer}.input_layernorm{suffix}") for suffix in ("", "_2"))
        weights.scale_if_random(after.gain, _RANDOM_ATTENTION_GAIN)
        attention = parts.attention(f"{layer}.self_attn", None, qkv_bias=False, out_bias=False, looped=True)
        core.append(Sandwich(before, attention, after, norms_sum=False))
        before, after = (parts.norm(f"{layer}.post_attention_layernorm{suffix}") for suffix in ("", "_2"))
        core.append(Sandwich(before, parts.mlp(f"{layer}.mlp", None), after, norms_sum=False))
    table, head = weights.embedding_and_head(
        "model.embed_tokens.weight", config.vocab_size, parts.hidden, tied=config.tie_word_embeddings
    )
    return Looped(
        table,
        core,
        Linear(head),
        *rope_of(config, head_width_of(config), weights.device),
        Latents(parts.hidden, weights.dtype),
        config.loops,
        config.shared_plane,
        config.exit_threshold,
        loop_norm=parts.norm("model.norm"),
        gate=Linear(*weights.linear({"model.early_exit_gate": 1}, parts.hidden, bias=True)),
    )
