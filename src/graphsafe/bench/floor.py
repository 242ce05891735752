"""The least time in which a decode step could read its bytes."""

import time

import torch

from graphsafe.bench.workloads import Workload
from graphsafe.cache.allocator import PAGE_TOKENS
from graphsafe.cache.state import state_bytes
from graphsafe.models.checkpoint import Checkpoint

_KNOWN_BANDWIDTH = {"NVIDIA H100 80GB HBM3": 3.1e12}  # What plain matrix-vector kernels sustain.
_PROBE_BYTES = 1 << 30


def bandwidth(device: torch.device) -> float:
    """Bytes a second: a known figure, or else the best of a few sums over a gibibyte."""
    if device.type == "cuda" and (known := _KNOWN_BANDWIDTH.get(torch.cuda.get_device_name(device))):
        return known
    data, best = torch.ones(_PROBE_BYTES // 4, device=device), float("inf")
    for _ in range(5):
        started = time.perf_counter()
        data.sum().item()
        best = min(best, time.perf_counter() - started)
    return _PROBE_BYTES / best


def step_bytes(checkpoint: Checkpoint, dtype: torch.dtype, workload: Workload) -> float:
    """Every weight but the token lookup table, and the keys and values of the mean context."""
    model, weights = checkpoint.build(dtype, torch.device("cpu"), dummy=True)  # Allocated, never touched.
    config = checkpoint.config
    width = getattr(config, "word_embed_proj_dim", config.hidden_size)
    table = 0 if config.tie_word_embeddings else model.vocab_size * width * dtype.itemsize
    context = workload.requests * (workload.prompt_tokens + workload.new_tokens / 2)
    return weights.nbytes - table + state_bytes(model.state, 1, 0) * context / PAGE_TOKENS
