"""Ouro: all layers loop, every branch has a norm on either side, and a learned gate says when to exit."""

from typing import Any

from graphsafe.cache.state import Latents
from graphsafe.layers.linear import Linear
from graphsafe.layers.sandwich import Sandwich
from graphsafe.models.looped import Looped
from graphsafe.models.parts import Parts
from graphsafe.models.rope import ropes_of
from graphsafe.models.weights import Weights

# Random attention averages its context. At full gain, every token of a sequence would exit at one depth.
_RANDOM_ATTENTION_GAIN = 0.002


def ouro(config: Any, weights: Weights) -> Looped:
    parts = Parts(config, weights)

    def layer(_: int, at: str) -> list[Sandwich]:
        norms = [
            parts.norm(f"{at}.{it}_layernorm{end}")
            for it in ("input", "post_attention")
            for end in ("", "_2")
        ]
        weights.scale_if_random(norms[1].gain, _RANDOM_ATTENTION_GAIN)
        attention = parts.attention(f"{at}.self_attn", None, qkv_bias=False, out_bias=False, looped=True)
        return [
            Sandwich(norms[0], attention, norms[1], norms_sum=False),
            Sandwich(norms[2], parts.mlp(f"{at}.mlp", None), norms[3], norms_sum=False),
        ]

    return Looped(
        parts.vocabulary("model.embed_tokens", None),
        parts.layers(layer),
        *ropes_of(config, weights.device),
        Latents(parts.hidden, weights.dtype),
        config.loops,
        config.shared_plane,
        config.exit_threshold,
        loop_norm=parts.norm("model.norm"),
        gate=Linear(*weights.linear({"model.early_exit_gate": 1}, parts.hidden, bias=True)),
    )
