"""transformers has no config for the looped families, so each is read as Llama's and a few settings more."""

import logging
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from graphsafe.errors import CheckpointError, brief
from graphsafe.models.settings import number_of, require_setting, size_of

MAX_LOOPS = 256  # Each loop has cache planes of its own.
_MAX_STAGE_LAYERS = 256
_HUGINN_DEFAULTS = {
    "n_embd": 5280, "n_heads": 55, "intermediate_size": 17920, "n_layers_in_prelude": 2,
    "n_layers_in_recurrent_block": 4, "n_layers_in_coda": 2, "mean_recurrence": 32, "block_size": 4096,
    "vocab_size": 65536, "norm_eps": 1e-6, "rope_base": 50_000, "qk_bias": True, "tie_embeddings": True,
}  # fmt: skip
_HUGINN_FIXED = {
    "architecture_class_name": "RecurrentGPT", "block_class_name": "SandwichBlock", "bias": False,
    "norm_class_name": "RMSNorm_llama", "mlp_class_name": "GatedMLP", "nonlin_name": "SiLU",
    "injection_type": "linear", "state_init": "like-init", "test_time_noise": 0,
}  # fmt: skip
_HUGINN_UNUSED = """activation_checkpoint_impl effective_expected_depth init_orthogonal init_strategy
init_values mean_backprop_depth n_layers padded_vocab_size padding_multiple sampling_scheme
test_time_noise_type"""
_log = logging.getLogger("graphsafe")

Settings = dict[str, Any]


def _ouro(settings: Settings) -> tuple[Settings, Settings]:
    defaults = {"total_ut_steps": 4, "early_exit_threshold": 1.0}
    raw = SimpleNamespace(**defaults | _given(settings))
    for field in ("attention_bias", "mlp_bias", "use_weighted_exit"):
        require_setting(raw, field, False)
    if hasattr(raw, "early_exit_step"):
        raise CheckpointError("config.json: early_exit_step is not implemented; remove it, and set max_loops")
    own = {
        "loops": size_of(raw, "total_ut_steps", most=MAX_LOOPS),
        "exit_threshold": number_of(raw, "early_exit_threshold", least=0),
        "shared_plane": False,
    }
    read = (*defaults, "use_weighted_exit", "use_sliding_window")
    llama = {name: value for name, value in settings.items() if name not in read}
    if not settings.get("use_sliding_window"):
        llama.pop("sliding_window", None)
    return llama, own


def _huginn(settings: Settings) -> tuple[Settings, Settings]:
    given = _given(settings)
    if "num_attention_heads" in given:
        given.setdefault("n_heads", given["num_attention_heads"])
    raw = SimpleNamespace(**_HUGINN_DEFAULTS | given)
    for field, value in _HUGINN_FIXED.items():
        require_setting(raw, field, value)
    for field in ("qk_bias", "tie_embeddings"):
        require_setting(raw, field, True, False)
    width, heads = size_of(raw, "n_embd"), size_of(raw, "n_heads")
    if width % heads:
        raise CheckpointError(f"config.json: n_heads={heads} does not divide n_embd={width}")
    for field in ("num_attention_heads", "num_key_value_heads"):
        require_setting(raw, field, heads)
    require_setting(raw, "head_dim", width // heads)
    stages = [
        size_of(raw, f"n_layers_in_{stage}", least=least, most=_MAX_STAGE_LAYERS)
        for stage, least in (("prelude", 0), ("recurrent_block", 1), ("coda", 0))
    ]
    _warn_of_other_scale(given.get("init_values"), width)
    read = {*_HUGINN_DEFAULTS, *_HUGINN_FIXED, *_HUGINN_UNUSED.split()}
    llama = {"eos_token_id": None} | {name: value for name, value in settings.items() if name not in read}
    llama |= {
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_hidden_layers": sum(stages),
        "intermediate_size": size_of(raw, "intermediate_size"),
        "max_position_embeddings": size_of(raw, "block_size"),
        "vocab_size": size_of(raw, "padded_vocab_size" if "padded_vocab_size" in given else "vocab_size"),
        "rms_norm_eps": number_of(raw, "norm_eps", least=0),
        "tie_word_embeddings": bool(raw.tie_embeddings),
    }
    for field in ("dtype", "torch_dtype"):  # It is published in float32, and meant to run in bf16.
        if llama.get(field) == "float32":
            llama[field] = "bfloat16"
    return llama, {
        "loops": size_of(raw, "mean_recurrence", most=MAX_LOOPS),
        "rope_parameters": {"rope_type": "default", "rope_theta": number_of(raw, "rope_base", least=1)},
        "stages": stages,
        "qk_bias": raw.qk_bias,
        "shared_plane": False,
    }


def _given(settings: Settings) -> Settings:
    return {name: value for name, value in settings.items() if value is not None}


def _warn_of_other_scale(init_values: object, width: int) -> None:
    scale = init_values.get("embed_scale") if isinstance(init_values, dict) else None
    if isinstance(scale, (int, float)) and not math.isclose(scale, math.sqrt(width), rel_tol=1e-4):
        _log.warning(
            "config.json: init_values.embed_scale=%s is ignored for the root of n_embd", brief(scale)
        )


# Each gives the settings that Llama's config takes, and those to add to it.
LOOPED_FAMILIES: dict[str, Callable[[Settings], tuple[Settings, Settings]]] = {
    "huginn_raven": _huginn,
    "ouro": _ouro,
}
