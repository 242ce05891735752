"""Safe CUDA graph capture and replay for PyTorch inference, and an LLM engine on top of it."""

import importlib
from typing import TYPE_CHECKING, Any

from graphsafe.errors import CheckpointError, EngineError, HazardError, InputError

if TYPE_CHECKING:
    from graphsafe.engine.llm import LLM
    from graphsafe.engine.params import SamplingParams, StructuredOutputsParams
    from graphsafe.hf import accelerate
    from graphsafe.models.families import register_model
    from graphsafe.runtime import Bucket, declare_operator, eager, graphed

__all__ = [
    "LLM",
    "Bucket",
    "CheckpointError",
    "EngineError",
    "HazardError",
    "InputError",
    "SamplingParams",
    "StructuredOutputsParams",
    "accelerate",
    "declare_operator",
    "eager",
    "graphed",
    "register_model",
]

# Loaded on first use: `graphed` must not pay for transformers, nor `--help` for torch.
_HOMES = {
    "graphed": "graphsafe.runtime",
    "eager": "graphsafe.runtime",
    "declare_operator": "graphsafe.runtime",
    "Bucket": "graphsafe.runtime",
    "accelerate": "graphsafe.hf",
    "register_model": "graphsafe.models.families",
    "LLM": "graphsafe.engine.llm",
    "SamplingParams": "graphsafe.engine.params",
    "StructuredOutputsParams": "graphsafe.engine.params",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'graphsafe' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
