"""Chooses the device and the dtype."""

import re
from collections.abc import Sequence
from typing import Any

import torch

from graphsafe.engine.ranks.launch import Launch
from graphsafe.errors import InputError, brief, require_choice
from graphsafe.models.settings import stored_dtype

_DEVICE = re.compile(r"(cpu|cuda)(?::(\d{1,9}))?", re.ASCII)
_DTYPES = {
    "float32": torch.float32,
    "float": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "half": torch.float16,
}


def choose_device(name: str | torch.device) -> torch.device:
    if isinstance(name, str) and name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    # Not by torch.device, whose index wraps round at 256.
    if not (found := _DEVICE.fullmatch(str(name)) if isinstance(name, (str, torch.device)) else None):
        raise InputError(f"device must be auto, cpu, cuda or cuda:N, not {brief(name)}")
    if found[1] == "cpu":
        return torch.device("cpu")
    if int(found[2] or 0) >= (count := torch.cuda.device_count()):
        raise InputError(f"device {name} does not exist: torch sees {count} CUDA devices")
    return torch.device("cuda", int(found[2]) if found[2] else torch.cuda.current_device())


def device_of_rank(name: str | torch.device, launch: Launch) -> torch.device:
    """The engine's own workers take the GPUs after the first rank's. torchrun's go by their local rank."""
    first = choose_device(name)
    if first.type == "cpu" or launch.local_size == 1:
        return first
    if launch.by_torchrun:
        if ":" in str(name) and first.index != launch.local_rank:
            raise InputError(
                f"under torchrun this rank takes cuda:{launch.local_rank}, not {first}; "
                "choose the GPUs with CUDA_VISIBLE_DEVICES"
            )
        first = torch.device("cuda", 0)
    if first.index + launch.local_size > (count := torch.cuda.device_count()):
        raise InputError(
            f"tensor_parallel_size={launch.size} needs {first} to cuda:{first.index + launch.local_size - 1} "
            f"on this host, and torch sees {count} CUDA device{'s' * (count != 1)}"
        )
    return torch.device("cuda", first.index + launch.local_rank)


def named_dtype(name: str | torch.dtype) -> torch.dtype | None:
    """None for "auto"."""
    spelt = str(name).removeprefix("torch.") if isinstance(name, torch.dtype) else name
    return _DTYPES.get(require_choice("dtype", spelt, ("auto", *_DTYPES)))


def default_dtype(config: Any, device: torch.device, others: Sequence[torch.device]) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32  # Most CPUs multiply half-precision matrices slowly.
    dtype = stored_dtype(config) or torch.bfloat16
    lacks_bfloat16 = any(
        torch.cuda.get_device_capability(it) < (8, 0) for it in {device, *others} if it.type == "cuda"
    )
    return torch.float16 if dtype == torch.bfloat16 and lacks_bfloat16 else dtype
