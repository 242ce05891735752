"""Chooses the device, the dtype and the size of the cache."""

import math
import os
from typing import Any

import torch

from graphsafe.cache.allocator import PAGE_TOKENS, pages_for
from graphsafe.cache.state import state_bytes
from graphsafe.engine.step import DeviceStep
from graphsafe.errors import InputError, brief, require_choice
from graphsafe.models.config import stored_dtype
from graphsafe.models.model import Model

_DTYPES = {
    "float32": torch.float32,
    "float": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "half": torch.float16,
}
_MODEST_TOKENS = 65_536
_HOST_CACHE_BYTES = 8 << 30  # Address space: a page takes memory when it is first written.
_GRAPH_RESERVE_BYTES, _RESERVED_FOR_TOKENS = 1 << 30, 2048  # Larger steps get more, in proportion.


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


def cache_pages(
    model: Model,
    device: torch.device,
    *,
    weight_bytes: int,
    slots: int,
    step_tokens: int,
    max_length: int,
    tokens: int | None,
    utilization: float | None,
) -> int:
    fixed = state_bytes(model.state, 1, slots + 1) + DeviceStep.working_bytes(model.vocab_size, slots)
    page_bytes = state_bytes(model.state, 1, 0)
    useful = slots * pages_for(max_length)
    modest = min(useful, pages_for(max(max_length, _MODEST_TOKENS)))
    if device.type == "cpu":
        if tokens and (size := pages_for(tokens) * page_bytes) > _host_memory():
            raise InputError(
                f"kv_cache_tokens={tokens} needs {size / 2**30:.1f} GiB, more than this machine has"
            )
        return pages_for(tokens) if tokens else max(1, min(modest, _HOST_CACHE_BYTES // page_bytes))

    fixed += _GRAPH_RESERVE_BYTES * max(step_tokens, _RESERVED_FOR_TOKENS) // _RESERVED_FOR_TOKENS
    free, total = torch.cuda.mem_get_info(device)
    free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    allowed = free if utilization is None else min(free, int(total * utilization) - weight_bytes)
    room = (allowed - fixed) // page_bytes
    if tokens:
        pages = pages_for(tokens)
    elif utilization is None:  # Half of what is free, unless one full context needs more.
        pages = min(modest, max(room // 2, min(room, pages_for(max_length))))
    else:
        pages = min(useful, room)
    if not 0 < pages <= room:
        wanted = max(pages, 1)
        sizes = (weight_bytes, wanted * page_bytes, fixed, allowed + weight_bytes)
        weights, cache, working, budget = (f"{size / 2**30:.2f} GiB" for size in sizes)
        raise InputError(
            f"the weights ({weights}), a cache of {wanted * PAGE_TOKENS:,} tokens ({cache}) and working "
            f"memory ({working}) do not fit in the {budget} available on {device}; lower kv_cache_tokens, "
            "max_num_seqs or max_num_batched_tokens, or raise gpu_memory_utilization"
        )
    return pages


def _host_memory() -> float:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
