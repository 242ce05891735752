"""Builds the rotary embedding that a config asks for."""

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from graphsafe.errors import CheckpointError, brief, first_line
from graphsafe.layers.rope import DynamicRope, LongRope, Rope

_SCALINGS = ("default", "linear", "dynamic", "yarn", "longrope", "llama3")


def rope_of(config: Any, head_width: int, device: torch.device) -> tuple[Rope, int]:
    """The embedding, and the longest context that it allows."""
    settings = config.rope_parameters
    kind = settings.get("rope_type", "default")
    if kind not in _SCALINGS:
        raise CheckpointError(f"config.json: RoPE type {brief(kind)} is not one of {', '.join(_SCALINGS)}")
    if settings.get("partial_rotary_factor") not in (None, 1) or head_width % 2:
        raise CheckpointError(
            "config.json: RoPE must turn whole heads of even width (partial_rotary_factor=1)"
        )
    try:
        rope, length = _build(config, kind, head_width, device)
    except (KeyError, TypeError, ValueError, RuntimeError, ZeroDivisionError) as error:
        raise CheckpointError(
            f"config.json: the {kind} RoPE settings are unusable: {first_line(error)}"
        ) from None
    return rope, length


def _build(config: Any, kind: str, head_width: int, device: torch.device) -> tuple[Rope, int]:
    settings, length, host = config.rope_parameters, config.max_position_embeddings, torch.device("cpu")
    if kind == "default":
        exponents = torch.arange(0, head_width, 2, dtype=torch.float32, device=host) / head_width
        frequencies, magnitude = 1 / settings["rope_theta"] ** exponents, 1.0
    else:
        frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](config, host)
    if not frequencies.isfinite().all():
        raise ValueError("they give frequencies that are not finite")
    basics = frequencies.to(device), torch.tensor(magnitude, dtype=torch.float32, device=device)
    trained = settings.get("original_max_position_embeddings") or length
    if kind == "longrope":
        long_frequencies, _ = ROPE_INIT_FUNCTIONS[kind](config, host, seq_len=trained + 1)
        return LongRope(*basics, long_frequencies.to(device), trained), length
    if kind == "dynamic":
        return DynamicRope(*basics, settings["factor"], length), int(length * settings["factor"])
    if kind in ("linear", "yarn"):  # These are often switched on without raising max_position_embeddings.
        length = max(length, int(trained * (settings.get("factor") or 1)))
    return Rope(*basics), length
