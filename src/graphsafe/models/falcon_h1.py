"""Falcon-H1: attention and Mamba-2 side by side in every layer, with a multiplier on nearly everything."""

from dataclasses import replace
from functools import partial
from typing import Any

from graphsafe.layers.block import Block, SideBySide
from graphsafe.models.decoder import Decoder
from graphsafe.models.parts import Parts
from graphsafe.models.settings import mamba_settings_of, number_of, numbers_of
from graphsafe.models.weights import Weights


def falcon_h1(config: Any, weights: Weights) -> Decoder:
    parts, number = Parts(config, weights), partial(number_of, config)
    settings = replace(mamba_settings_of(config), norm_before_gate=bool(config.mamba_norm_before_gate))

    def blocks(_: int, layer: str) -> list[Block]:
        norm = parts.norm(f"{layer}.input_layernorm")
        attention = parts.attention(
            f"{layer}.self_attn",
            norm,
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            in_factor=number("attention_in_multiplier"),
            key_factor=number("key_multiplier"),
            out_factor=number("attention_out_multiplier"),
        )
        mamba = parts.mamba(
            f"{layer}.mamba",
            norm,
            settings,
            in_bias=config.mamba_proj_bias,
            tap_bias=config.mamba_conv_bias,
            out_bias=config.projectors_bias,
            normed=config.mamba_rms_norm,
            in_factor=number("ssm_in_multiplier"),
            factors=numbers_of(config, "ssm_multipliers", 5),
            out_factor=number("ssm_out_multiplier"),
        )
        norm, factors = parts.norm(f"{layer}.pre_ff_layernorm"), numbers_of(config, "mlp_multipliers", 2)
        mlp = parts.mlp(f"{layer}.feed_forward", norm, bias=config.mlp_bias, factors=factors)
        return [SideBySide(attention, mamba), mlp]

    return parts.decoder(
        parts.layers(blocks),
        norm="model.final_layernorm",
        embedding_factor=number("embedding_multiplier"),
        logit_factor=number("lm_head_multiplier"),
    )
