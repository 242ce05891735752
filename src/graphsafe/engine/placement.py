"""Chooses the device and the dtype."""

from typing import Any

import torch

from graphsafe.engine.ranks.launch import Launch
from graphsafe.errors import InputError, brief, require_choice
from graphsafe.models.settings import stored_dtype

_DTYPES = {
    "float32": torch.float32,
    "float": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "half": torch.float16,
}


def choose_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"device must be auto, cpu, cuda or cuda:N, not {brief(name)}")
    if device.type == "cpu":
        return torch.device("cpu")
    if (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device {device} does not exist: torch sees {torch.cuda.device_count()} CUDA devices"
        )
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def device_of_rank(first: torch.device, launch: Launch) -> torch.device:
    """A host's ranks take its GPUs in order, from the one that `device` names."""
    if first.type == "cpu":
        return first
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


def default_dtype(config: Any, device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32  # Most CPUs multiply half-precision matrices slowly.
    dtype = stored_dtype(config) or torch.bfloat16
    lacks_bfloat16 = torch.cuda.get_device_capability(device) < (8, 0)
    return torch.float16 if dtype == torch.bfloat16 and lacks_bfloat16 else dtype
