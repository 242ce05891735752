"""The architectures that can be loaded, by the `model_type` in config.json."""

from collections.abc import Callable
from typing import Any

from graphsafe.models import llama
from graphsafe.models.model import Model
from graphsafe.models.opt import Opt
from graphsafe.models.weights import Weights

FAMILIES: dict[str, Callable[[Any, Weights], Model]] = {
    "llama": llama.llama,
    "mistral": llama.mistral,
    "opt": Opt,
    "qwen2": llama.qwen2,
    "qwen3": llama.qwen3,
}
