"""Granite 4.0: each layer is Mamba-2 or attention, and then a shared MLP, perhaps with experts beside it."""

from typing import Any

from graphsafe.errors import CheckpointError
from graphsafe.kernels.experts import Matrices
from graphsafe.layers.block import MLP, Block, SideBySide
from graphsafe.layers.experts import Experts
from graphsafe.layers.linear import RMSNorm
from graphsafe.models import settings
from graphsafe.models.decoder import Decoder
from graphsafe.models.parts import Parts
from graphsafe.models.weights import Weights

_PUBLISHED = "input_linear.weight", "output_linear.weight", "router.layer"
_IN_MEMORY = "experts.gate_up_proj", "experts.down_proj", "router"


def granite(config: Any, weights: Weights) -> Decoder:
    settings.require_setting(config, "position_embedding_type", "rope", "nope")
    parts, hidden, residual = (
        Parts(config, weights),
        config.hidden_size,
        settings.number_of(config, "residual_multiplier"),
    )
    count, inner = settings.expert_count_of(config, "num_local_experts"), config.intermediate_size
    shared = settings.size_of(config, "shared_intermediate_size", least=0 if count else 1)
    key_factor = settings.number_of(config, "attention_multiplier") * settings.head_width_of(config) ** 0.5
    if not (logits_scaling := settings.number_of(config, "logits_scaling")):
        raise CheckpointError("config.json: logits_scaling must not be 0")

    def mixer(layer: str, kind: str) -> Block:
        norm = parts.norm(f"{layer}.input_layernorm")
        if kind == "full_attention":
            bias = config.attention_bias
            return parts.attention(
                f"{layer}.self_attn",
                norm,
                qkv_bias=bias,
                out_bias=bias,
                rope=config.position_embedding_type == "rope",
                key_factor=key_factor,
                out_factor=residual,
            )
        sizes, bias = settings.mamba_settings_of(config), config.mamba_proj_bias
        biases = {"in_bias": bias, "tap_bias": config.mamba_conv_bias, "out_bias": bias}
        return parts.mamba(f"{layer}.mamba", norm, sizes, **biases, out_factor=residual)

    def experts(at: str, norm: RMSNorm) -> Experts:
        names = _IN_MEMORY if weights.has(f"{at}.{_IN_MEMORY[0]}") else _PUBLISHED

        def matrices() -> tuple[Matrices, Matrices]:
            own = parts.channels(inner)
            up = weights.take(f"{at}.{names[0]}", count, own + own, hidden)
            down = weights.take(f"{at}.{names[1]}", count, hidden, own)
            weights.scale(down, residual)
            return Matrices(up), Matrices(down)

        return parts.experts(f"{at}.{names[2]}", norm, matrices)

    def feed_forward(layer: str) -> Block:
        norm = parts.norm(f"{layer}.post_attention_layernorm")
        if not shared:
            return experts(f"{layer}.block_sparse_moe", norm)
        own = parts.channels(shared)
        up = parts.gated({f"{layer}.shared_mlp.input_linear": own + own}, norm)
        mlp = MLP(up, parts.out(f"{layer}.shared_mlp.output_linear", own, False, residual))
        return SideBySide(mlp, experts(f"{layer}.block_sparse_moe", norm)) if count else mlp

    kinds = settings.layer_kinds_of(config, "linear_attention", "full_attention")
    return parts.decoder(
        parts.layers(lambda index, layer: [mixer(layer, kinds[index]), feed_forward(layer)]),
        embedding_factor=settings.number_of(config, "embedding_multiplier"),
        logit_factor=1 / logits_scaling,
    )
