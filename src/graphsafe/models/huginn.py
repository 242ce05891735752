"""Huginn: a core that refines a random state, and is shown the prelude's result again in every loop."""

from functools import partial
from typing import Any

from graphsafe.cache.state import Latents
from graphsafe.layers.attention import Attention
from graphsafe.layers.block import MLP
from graphsafe.layers.linear import Linear
from graphsafe.layers.rope import ONLY_ROPE
from graphsafe.layers.sandwich import Sandwich
from graphsafe.models.looped import Looped
from graphsafe.models.parts import Parts
from graphsafe.models.rope import ropes_of
from graphsafe.models.settings import head_width_of
from graphsafe.models.weights import Weights

_STAGES = "prelude", "core_block", "coda"


def huginn(config: Any, weights: Weights) -> Looped:
    parts, hidden = Parts(config, weights), config.hidden_size
    rope, context_length = ropes_of(config, weights.device)
    prelude, core, coda = (
        parts.layers(partial(_layer, parts, looped=stage == "core_block"), f"transformer.{stage}", count)
        for stage, count in zip(_STAGES, config.stages, strict=True)
    )
    last_norm = parts.norm("transformer.ln_f")
    return Looped(
        parts.vocabulary("transformer.wte", last_norm),
        core,
        rope,
        context_length,
        Latents(2 * hidden, weights.dtype),
        config.loops,
        config.shared_plane,
        exit_threshold=0.0,
        prelude=prelude,
        adapter=Linear(weights.take("transformer.adapter.weight", hidden, 2 * hidden)),
        coda_norm=last_norm,
        coda=coda,
        embedding_factor=hidden**0.5,
    )


def _layer(parts: Parts, _: int, at: str, *, looped: bool) -> list[Sandwich]:
    inner, norms = (
        parts.channels(parts.config.intermediate_size),
        [parts.norm(f"{at}.norm_{it}") for it in "1234"],
    )
    mlp = MLP(
        parts.gated({f"{at}.mlp.fc": inner + inner}, None), parts.out(f"{at}.mlp.proj", inner, bias=False)
    )
    return [
        Sandwich(norms[0], _attention(parts, at, looped=looped), norms[1], norms_sum=True),
        Sandwich(norms[2], mlp, norms[3], norms_sum=True),
    ]


def _attention(parts: Parts, at: str, *, looped: bool) -> Attention:
    """Huginn turns neighbouring channels, and our kernels turn a head's halves. So channels are reordered."""
    weights, hidden, heads, width = parts.weights, parts.hidden, parts.heads(), head_width_of(parts.config)
    own, pairs = heads * width, width // 2
    qkv, out = weights.empty(own + own + own, hidden), weights.empty(hidden, own)
    by_pair = qkv.view(-1, 2, pairs, hidden).transpose(1, 2)
    weights.place(f"{at}.attn.Wqkv.weight", by_pair, (own + own + own, hidden))
    weights.place(f"{at}.attn.proj.weight", out.view(hidden, -1, 2, pairs).mT, (hidden, own))
    bias = None
    if parts.config.qk_bias:
        bias = weights.empty(len(qkv)).zero_()
        weights.place(f"{at}.attn.qk_bias", bias[: 2 * int(own)].view(-1, 2, pairs).mT, (2, 1, heads, width))
    plane = parts.plane(heads, looped=looped)
    return Attention(Linear(qkv, bias), Linear(out, ranks=weights.ranks), plane, ONLY_ROPE)
