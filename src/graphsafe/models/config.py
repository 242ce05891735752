"""Reads config.json. transformers settles its defaults and spellings; we refuse what we cannot run."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig

from graphsafe.errors import CheckpointError, brief
from graphsafe.models.foreign_options import without_foreign_options
from graphsafe.models.looped_config import LOOPED_FAMILIES

_SIZES = (
    "vocab_size", "hidden_size", "intermediate_size", "ffn_dim", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim", "max_position_embeddings", "word_embed_proj_dim",
)  # fmt: skip
_MAX_LAYERS = 1024


def read_json(path: Path) -> dict[str, Any]:
    try:
        # From bytes, it understands UTF-16 and byte order marks.
        content = json.loads(path.read_bytes(), object_hook=_special_float)
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return content


def _special_float(value: dict[str, Any]) -> Any:
    """transformers writes infinity as an object."""
    special = len(value) == 1 and value.get("__float__") in ("Infinity", "-Infinity", "NaN")
    return float(value["__float__"]) if special else value


def parse_config(raw: dict[str, Any], family: str, options: Collection[str]) -> Any:
    """`options` are kept, though transformers' config lacks them."""
    settings = {name: value for name, value in raw.items() if name not in ("model_type", "auto_map")}
    if quantization := raw.get("quantization_config") or raw.get("quantization"):
        method = quantization.get("quant_method", "MLX") if isinstance(quantization, dict) else quantization
        if (family, method) != ("gpt_oss", "mxfp4"):
            raise CheckpointError(
                f"this checkpoint is quantized with {brief(method)}, which is not supported for {family}; "
                "use the model's original bf16, fp16 or fp32 checkpoint"
            )
    for name in _SIZES:
        if (size := raw.get(name)) is not None and (type(size) is not int or size < 1):
            raise CheckpointError(f"config.json: {name} must be a positive integer, not {brief(size)}")
    if (raw.get("num_hidden_layers") or 0) > _MAX_LAYERS:
        raise CheckpointError(f"config.json: num_hidden_layers must be at most {_MAX_LAYERS}")
    known_as, own = family if family in CONFIG_MAPPING else "llama", dict[str, Any]()
    if family in LOOPED_FAMILIES:
        known_as, (settings, own) = "llama", LOOPED_FAMILIES[family](settings)
    settings = without_foreign_options(family, known_as, settings, options)
    try:
        config = AutoConfig.for_model(known_as, **settings)
    except Exception as error:  # Its validators raise types of their own.
        raise CheckpointError(
            f"config.json is not a valid {family} config: {' '.join(str(error).split())}"
        ) from None
    config.update(own)
    return config
