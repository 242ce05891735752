"""Reads config.json. transformers settles its defaults and spellings; we refuse what we cannot run."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from graphsafe.errors import CheckpointError, brief

_SIZES = (
    "vocab_size", "hidden_size", "intermediate_size", "ffn_dim", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim", "max_position_embeddings", "word_embed_proj_dim",
)  # fmt: skip
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_MAX_HEAD_WIDTH = 256


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # From bytes, it understands UTF-16 and byte order marks.
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return content


def parse_config(raw: dict[str, Any], families: Collection[str]) -> Any:
    settings = {name: value for name, value in raw.items() if name not in ("model_type", "auto_map")}
    family = _family(raw, families)
    if quantization := raw.get("quantization_config") or raw.get("quantization"):
        method = quantization.get("quant_method", "MLX") if isinstance(quantization, dict) else quantization
        raise CheckpointError(
            f"this checkpoint is quantized with {brief(method)}, which is not supported; "
            "use the model's original bf16, fp16 or fp32 checkpoint"
        )
    for name in _SIZES:
        if (size := raw.get(name)) is not None and (type(size) is not int or size < 1):
            raise CheckpointError(f"config.json: {name} must be a positive integer, not {brief(size)}")
    if isinstance(eps := raw.get("rms_norm_eps"), (int, float)) and not 0 <= eps < float("inf"):
        raise CheckpointError(f"config.json: rms_norm_eps must be a small positive number, not {eps}")
    try:
        return AutoConfig.for_model(family, **settings)
    except Exception as error:  # Its validators raise types of their own.
        raise CheckpointError(
            f"config.json is not a valid {family} config: {' '.join(str(error).split())}"
        ) from None


def _family(raw: dict[str, Any], families: Collection[str]) -> str:
    listed = raw.get("architectures") or []
    classes = [str(name) for name in (listed if isinstance(listed, list) else [listed])]
    family = raw.get("model_type") or next(
        (name.removesuffix("ForCausalLM").lower() for name in classes), None
    )
    if not isinstance(family, str) or family not in families:
        named = f"{brief(family)} ({', '.join(map(brief, classes))})" if classes else brief(family)
        raise CheckpointError(
            f"unknown architecture {named}: model_type must be one of {', '.join(families)}"
        )
    generative = {f"{family}{suffix}" for suffix in ("forcausallm", "model")}
    if classes and generative.isdisjoint(name.lower() for name in classes):
        raise CheckpointError(
            f"unknown architecture {brief(classes[0])}: only {family}'s causal LM can be run"
        )
    return family


def stored_dtype(config: Any) -> torch.dtype | None:
    dtype = config.dtype
    return dtype if dtype in (torch.float32, torch.float16, torch.bfloat16) else None


def head_width_of(config: Any) -> int:
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if not 2 <= width <= _MAX_HEAD_WIDTH:
        raise CheckpointError(f"config.json: heads must be 2 to {_MAX_HEAD_WIDTH} wide, not {width}")
    return width


def activation_of(config: Any, field: str) -> str:
    name = getattr(config, field)
    if name not in _ACTIVATIONS:
        raise CheckpointError(f"config.json: {field} {brief(name)} is not one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def windows_of(config: Any) -> list[int | None]:
    """Each layer's sliding window, or None where it sees everything."""
    window, count = config.sliding_window, config.num_hidden_layers
    if window is not None and window < 1:
        raise CheckpointError(f"config.json: sliding_window must be positive or null, not {window}")
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * count
    if len(kinds) != count or not set(kinds) <= {"full_attention", "sliding_attention"}:
        raise CheckpointError(f"config.json: layer_types must name {count} full or sliding attention layers")
    return [window if kind == "sliding_attention" else None for kind in kinds]
