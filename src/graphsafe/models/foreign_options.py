"""Options in config.json that transformers does not know for the family, and would pass over in silence."""

import logging
import re
from typing import Any

from graphsafe.errors import CheckpointError, brief

# These change the arithmetic in other families, forks or remote code, unless they have a value listed here.
_OFF = """alibi attention_bias attn_layer_idx attn_layer_indices attn_logit_softcapping clip_qkv
d_intermediate final_logit_softcapping mlp_bias n_shared_experts num_shared_experts qk_layernorm
rope_interleaved shared_expert_intermediate_size sliding_window use_alibi use_mrope use_qk_norm"""
_ONE = """attention_multiplier embedding_multiplier logit_scale logits_scaling n_group residual_multiplier
routed_scaling_factor topk_group"""
_HARMLESS_VALUES: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(_OFF.split(), (False, [])),
    **dict.fromkeys(_ONE.split(), (1,)),
    **dict.fromkeys(("mamba_use_mlp", "norm_topk_prob", "rms_norm"), (True,)),
    "normalization_function": ("rmsnorm",),
    "position_embedding_type": ("rope",),
    "scoring_func": ("softmax",),
}
# Read elsewhere, or of no consequence for inference. Published Mamba-2 configs set norm_before_gate, and the
# models were trained without it.
_ACCOUNTED_FOR = re.compile(
    r"""^(_|is_|rope_|time_step_|swiglu_|unsloth) | token | dropout | version | _config$
    | ^(torch_dtype | head_dim | layer_types | prefix | intermediate_size | max_position_embeddings
    | initial_context_length | mlp_expansion_factor | norm_before_gate | fused_add_norm | init_method
    | max_window_layers | pretraining_tp | gradient_checkpointing)$""",
    re.VERBOSE,
)
_log = logging.getLogger("graphsafe")


def check_foreign_options(settings: dict[str, Any], config: Any) -> None:
    """Refuse those that are known to matter, and name the rest."""
    known = {*vars(type(config)()), *config.attribute_map}
    unknown = []
    for name in sorted(settings.keys() - known):
        value = settings[name]
        if value is None or value in _HARMLESS_VALUES.get(name, ()) or _implies(config, name, value):
            continue
        if name in _HARMLESS_VALUES:
            raise CheckpointError(
                f"config.json: {name}={brief(value)} is not implemented for {config.model_type}; "
                "remove it only if the model was trained without it"
            )
        if value and not _ACCOUNTED_FOR.search(name):
            unknown.append(name)
    if unknown:
        _log.warning(
            "config.json has options that mean nothing for %s: %s", config.model_type, brief(unknown)
        )


def _implies(config: Any, name: str, value: object) -> bool:
    """Whether the option only spells out what the family always does."""
    if name == "sliding_window":
        return getattr(config, "use_sliding_window", True) is False
    always = {
        "attention_bias": ("qwen2", "opt"),
        "use_qk_norm": ("qwen3", "qwen3_moe"),
        "qk_layernorm": ("qwen3", "qwen3_moe"),
    }
    return value is True and config.model_type in always.get(name, ())
