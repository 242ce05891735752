"""Builds the rotary embeddings that a config asks for."""

from collections.abc import Iterable
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from graphsafe.errors import CheckpointError, brief, first_line
from graphsafe.layers.rope import ONLY_ROPE, DynamicRope, LongRope, Rope, Ropes
from graphsafe.models.settings import head_width_of

_SCALINGS = ("default", "linear", "dynamic", "yarn", "longrope", "llama3")
_ENDLESS_CONTEXT = 1 << 20  # For a model that has no positions.


def ropes_of(config: Any, device: torch.device, names: Iterable[str] = (ONLY_ROPE,)) -> tuple[Ropes, int]:
    """The embeddings, and the longest context that all of them allow."""
    built = {name: _rope_of(config, None if name == ONLY_ROPE else name, device) for name in names}
    unturned = getattr(config, "max_position_embeddings", None) or _ENDLESS_CONTEXT
    longest = min((length for _, length in built.values()), default=unturned)
    return Ropes({name: rope for name, (rope, _) in built.items()}), longest


def _rope_of(config: Any, layer_type: str | None, device: torch.device) -> tuple[Rope, int]:
    settings = getattr(config, "rope_parameters", None) or {}
    settings, head_width = settings.get(layer_type) if layer_type else settings, head_width_of(config)
    if not settings or not isinstance(settings, dict):
        raise CheckpointError(f"config.json: rope_parameters has nothing for {layer_type or 'its layers'}")
    if any(isinstance(it, dict) for it in settings.values()):
        raise CheckpointError("config.json: rope_parameters by layer type is not implemented for this family")
    kind = settings.get("rope_type", "default")
    if kind not in _SCALINGS:
        raise CheckpointError(f"config.json: RoPE type {brief(kind)} is not one of {', '.join(_SCALINGS)}")
    if settings.get("partial_rotary_factor") not in (None, 1) or head_width % 2:
        raise CheckpointError(
            "config.json: RoPE must turn whole heads of even width (partial_rotary_factor=1)"
        )
    try:
        return _build(config, settings, layer_type, device)
    except (KeyError, TypeError, ValueError, RuntimeError, ZeroDivisionError) as error:
        raise CheckpointError(
            f"config.json: the {kind} RoPE settings are unusable: {first_line(error)}"
        ) from None


def _build(
    config: Any, settings: dict[str, Any], layer_type: str | None, device: torch.device
) -> tuple[Rope, int]:
    kind, head_width = settings.get("rope_type", "default"), head_width_of(config)
    length, host = config.max_position_embeddings, torch.device("cpu")
    if kind == "default":
        exponents = torch.arange(0, head_width, 2, dtype=torch.float32, device=host) / head_width
        frequencies, magnitude = 1 / settings["rope_theta"] ** exponents, 1.0
    else:
        frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](config, host, layer_type=layer_type)
    if not frequencies.isfinite().all():
        raise ValueError("they give frequencies that are not finite")
    basics = frequencies.to(device), torch.tensor(magnitude, dtype=torch.float32, device=device)
    trained = settings.get("original_max_position_embeddings") or length
    if kind == "longrope":
        long_frequencies, _ = ROPE_INIT_FUNCTIONS[kind](
            config, host, seq_len=trained + 1, layer_type=layer_type
        )
        return LongRope(*basics, long_frequencies.to(device), trained), length
    if kind == "dynamic":
        return DynamicRope(*basics, settings["factor"], length), int(length * settings["factor"])
    if kind in ("linear", "yarn"):  # These are often switched on without raising max_position_embeddings.
        length = max(length, int(trained * (settings.get("factor") or 1)))
    return Rope(*basics), length
