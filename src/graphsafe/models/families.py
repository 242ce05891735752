"""The architectures that can be loaded, by the `model_type` in config.json."""

from collections.abc import Callable
from typing import Any

from graphsafe.models import llama
from graphsafe.models.falcon_h1 import falcon_h1
from graphsafe.models.gpt_oss import gpt_oss
from graphsafe.models.granite import granite
from graphsafe.models.huginn import huginn
from graphsafe.models.mamba2 import mamba2
from graphsafe.models.model import Model
from graphsafe.models.opt import Opt
from graphsafe.models.ouro import ouro
from graphsafe.models.qwen3_moe import qwen3_moe
from graphsafe.models.weights import Weights

FAMILIES: dict[str, Callable[[Any, Weights], Model]] = {
    "falcon_h1": falcon_h1,
    "gpt_oss": gpt_oss,
    "granitemoehybrid": granite,
    "huginn_raven": huginn,
    "llama": llama.llama,
    "mamba2": mamba2,
    "mistral": llama.mistral,
    "opt": Opt,
    "ouro": ouro,
    "qwen2": llama.qwen2,
    "qwen3": llama.qwen3,
    "qwen3_moe": qwen3_moe,
}
