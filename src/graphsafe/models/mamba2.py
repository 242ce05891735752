"""Mamba-2: nothing but mixers."""

from typing import Any

from graphsafe.errors import CheckpointError, brief
from graphsafe.models.decoder import Decoder
from graphsafe.models.parts import Parts
from graphsafe.models.settings import mamba_settings_of
from graphsafe.models.weights import Weights

_FIELDS = "num_heads", "head_dim", "state_size", "n_groups", "conv_kernel"
# mamba_ssm's name for a setting, transformers' name, and mamba_ssm's default.
_MIXER_SETTINGS = (
    ("d_state", "state_size", 128),
    ("d_conv", "conv_kernel", 4),
    ("expand", "expand", 2),
    ("headdim", "head_dim", 64),
    ("ngroups", "n_groups", 1),
    ("bias", "use_bias", False),
    ("conv_bias", "use_conv_bias", True),
    ("dt_limit", "time_step_limit", [0.0, float("inf")]),
    ("chunk_size", "chunk_size", 256),
)
_MIXER_DEFAULTS = (("rmsnorm", True), ("norm_before_gate", False), ("D_has_hdim", False), ("d_ssm", None))


def mamba2(config: Any, weights: Weights) -> Decoder:
    parts, settings = Parts(config, weights, eps="layer_norm_epsilon"), mamba_settings_of(config, _FIELDS)
    biases = {"in_bias": config.use_bias, "tap_bias": config.use_conv_bias, "out_bias": config.use_bias}
    blocks = parts.layers(
        lambda _, at: [parts.mamba(f"{at}.mixer", parts.norm(f"{at}.norm"), settings, **biases)],
        "backbone.layers",
    )
    embedding = "backbone.embedding" if weights.has("backbone.embedding.weight") else "backbone.embeddings"
    return parts.decoder(
        blocks, embedding=embedding, norm="backbone.norm_f", wide_stream=config.residual_in_fp32
    )


def from_mamba_ssm(raw: dict[str, Any]) -> dict[str, Any]:
    """The config of the authors' own checkpoints, in transformers' spelling. Any other stays as it is."""
    rest = dict(raw)
    mixer = rest.pop("ssm_cfg", None)
    if "d_model" not in raw or not isinstance(mixer, dict):
        return raw
    if (layer := mixer.get("layer", "Mamba1")) != "Mamba2":
        raise CheckpointError(
            f"unknown architecture {brief(layer)}: of mamba_ssm's layers, only Mamba2 can be run"
        )
    for name in sorted(mixer.keys() - {"layer", *(theirs for theirs, _, _ in _MIXER_SETTINGS)}):
        if (name, mixer[name]) not in _MIXER_DEFAULTS:
            raise CheckpointError(f"config.json: {name}={brief(mixer[name])} in ssm_cfg is not implemented")
    config = {ours: mixer.get(theirs, default) for theirs, ours, default in _MIXER_SETTINGS}
    try:
        config["time_step_limit"] = [float(limit) for limit in config["time_step_limit"]]
        hidden, multiple = rest.pop("d_model"), rest.pop("pad_vocab_size_multiple", 8)
        config |= {"hidden_size": hidden, "num_heads": hidden * config["expand"] // config["head_dim"]}
        config |= {
            "num_hidden_layers": rest.pop("n_layer"),
            "vocab_size": -(-rest["vocab_size"] // multiple) * multiple,
        }
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        raise CheckpointError(
            "config.json: d_model, n_layer, vocab_size and the values in ssm_cfg must be positive numbers"
        ) from None
    tied = rest.pop("tie_embeddings", True)
    return {"eos_token_id": 0, **rest, **config, "model_type": "mamba2", "tie_word_embeddings": tied}
