"""`accelerate`: has a transformers model's own `generate` replay its decode steps."""

from graphsafe.hf.accelerator import accelerate

__all__ = ["accelerate"]
