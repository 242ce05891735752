"""Reads config.json. transformers settles its defaults and spellings; we refuse what we cannot run."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from transformers import AutoConfig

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


def parse_config(raw: dict[str, Any], family: str) -> Any:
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
    known_as, own = family, dict[str, Any]()
    if family in LOOPED_FAMILIES:
        known_as, (settings, own) = "llama", LOOPED_FAMILIES[family](settings)
    settings = without_foreign_options(family, known_as, settings)
    try:
        config = AutoConfig.for_model(known_as, **settings)
    except Exception as error:  # Its validators raise types of their own.
        raise CheckpointError(
            f"config.json is not a valid {family} config: {' '.join(str(error).split())}"
        ) from None
    config.update(own)
    return config


def family_of(raw: dict[str, Any], families: Collection[str]) -> str:
    listed = raw.get("architectures") or []
    classes = [str(name) for name in (listed if isinstance(listed, list) else [listed])]
    by_class = {name.replace("_", ""): name for name in families} | {"raven": "huginn_raven"}
    stems = [name.removesuffix("ForCausalLM").removesuffix("Model").lower() for name in classes]
    family = raw.get("model_type") or next((by_class.get(stem, stem) for stem in stems), None)
    if not isinstance(family, str) or family not in families:
        named = f"{brief(family)} ({', '.join(map(brief, classes))})" if classes else brief(family)
        raise CheckpointError(
            f"unknown architecture {named}: model_type must be one of {', '.join(families)}"
        )
    if classes and family not in map(by_class.get, stems):
        raise CheckpointError(
            f"unknown architecture {brief(classes[0])}: only {family}'s causal LM can be run"
        )
    return family
