"""Huginn: a core that refines a random state, and is shown the prelude's result again in every loop."""

from typing import Any

from graphsafe.cache.state import Latents
from graphsafe.layers.attention import Attention
from graphsafe.layers.block import MLP
from graphsafe.layers.linear import Linear
from graphsafe.layers.sandwich import Sandwich
from graphsafe.models.looped import Looped
from graphsafe.models.parts import Parts
from graphsafe.models.rope import rope_of
from graphsafe.models.settings import head_width_of
from graphsafe.models.weights import Weights

_STAGES = "prelude", "core_block", "coda"


def huginn(config: Any, weights: Weights) -> Looped:
    parts, hidden = Parts(config, weights), config.hidden_size
    rope, context_length = rope_of(config, head_width_of(config), weights.device)
    prelude, core, coda = (
        [it for index in range(count) for it in _layer(parts, f"transformer.{stage}.{index}", stage)]
        for stage, count in zip(_STAGES, config.stages, strict=True)
    )
    table, head = weights.embedding_and_head(
        "transformer.wte.weight", config.vocab_size, hidden, tied=config.tie_word_embeddings
    )
    last_norm = parts.norm("transformer.ln_f")
    return Looped(
        table,
        core,
        Linear(head, norm=last_norm),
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


def _layer(parts: Parts, at: str, stage: str) -> list[Sandwich]:
    inner, norms = parts.config.intermediate_size, [parts.norm(f"{at}.norm_{it}") for it in "1234"]
    mlp = MLP(parts.gated({f"{at}.mlp.fc": 2 * inner}, None), parts.out(f"{at}.mlp.proj", inner, bias=False))
    return [
        Sandwich(norms[0], _attention(parts, at, looped=stage == "core_block"), norms[1], norms_sum=True),
        Sandwich(norms[2], mlp, norms[3], norms_sum=True),
    ]


def _attention(parts: Parts, at: str, *, looped: bool) -> Attention:
    """Huginn turns neighbouring channels, and our kernels turn a head's halves. So channels are reordered."""
    weights, hidden, heads = parts.weights, parts.hidden, parts.config.num_attention_heads
    qkv, out, pairs = weights.empty(3 * hidden, hidden), weights.empty(hidden, hidden), hidden // heads // 2
    weights.place(f"{at}.attn.Wqkv.weight", qkv.view(-1, 2, pairs, hidden).transpose(1, 2), tuple(qkv.shape))
    weights.place(f"{at}.attn.proj.weight", out.view(hidden, -1, 2, pairs).mT, tuple(out.shape))
    bias = None
    if parts.config.qk_bias:
        bias = weights.empty(3 * hidden).zero_()
        weights.place(
            f"{at}.attn.qk_bias", bias[: 2 * hidden].view(-1, 2, pairs).mT, (2, 1, heads, 2 * pairs)
        )
    return Attention(Linear(qkv, bias), Linear(out), parts.plane(looped=looped))
