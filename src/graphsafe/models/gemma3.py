"""Gemma 3: a norm on either side of every branch, and a RoPE each for its sliding and its full layers."""

from typing import Any

import torch

from graphsafe.errors import CheckpointError
from graphsafe.models import Decoder, Parts, Weights, number_of, require_setting, windows_of

_OF_THE_WHOLE = "dtype", "torch_dtype", "eos_token_id", "quantization", "quantization_config"


def gemma3(config: Any, weights: Weights) -> Decoder:
    for field in ("attn_logit_softcapping", "final_logit_softcapping"):
        require_setting(config, field, None)
    require_setting(config, "use_bidirectional_attention", False)
    parts = Parts(config, weights, activation="hidden_activation", gain_offset=1.0)
    if parts.dtype == torch.float16:
        raise CheckpointError("Gemma 3's activations overflow float16; set dtype to bfloat16 or float32")
    windows, bias = windows_of(config), config.attention_bias
    key_factor = (config.head_dim / number_of(config, "query_pre_attn_scalar", least=1)) ** 0.5

    def layer(index: int, at: str) -> list[Any]:
        attention = parts.attention(
            f"{at}.self_attn",
            None,
            qkv_bias=bias,
            out_bias=bias,
            head_norms=True,
            window=windows[index],
            rope=config.layer_types[index],
            key_factor=key_factor,
        )
        mlp = parts.mlp(f"{at}.mlp", None)
        return [
            parts.sandwich(f"{at}.input_layernorm", attention, f"{at}.post_attention_layernorm"),
            parts.sandwich(f"{at}.pre_feedforward_layernorm", mlp, f"{at}.post_feedforward_layernorm"),
        ]

    return parts.decoder(parts.layers(layer), embedding_factor=config.hidden_size**0.5)


def from_multimodal_gemma3(raw: dict[str, Any]) -> dict[str, Any]:
    """The config of the text model within one that also sees. Any other stays as it is."""
    if raw.get("model_type") != "gemma3":
        return raw
    if not isinstance(text := raw.get("text_config"), dict):
        raise CheckpointError("config.json: a gemma3 model must have an object as its text_config")
    whole = {name: raw[name] for name in _OF_THE_WHOLE if raw.get(name) is not None}
    classes = raw.get("architectures")
    generates = classes == ["Gemma3ForConditionalGeneration"]
    return text | whole | {"model_type": "gemma3_text", "architectures": None if generates else classes}
