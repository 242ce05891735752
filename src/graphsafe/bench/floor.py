"""The least time in which a decode step could read its bytes."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass

import torch

from graphsafe.bench.workloads import Workload
from graphsafe.cache.allocator import PAGE_TOKENS
from graphsafe.cache.state import state_bytes
from graphsafe.layers.attention import Attention
from graphsafe.layers.block import Block, SideBySide
from graphsafe.layers.experts import Experts
from graphsafe.layers.sandwich import Sandwiches
from graphsafe.models.checkpoint import Checkpoint
from graphsafe.models.decoder import Decoder
from graphsafe.models.looped import Looped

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
    """The weights that one token uses, the keys and values of the mean context, and recurrent state."""
    model, weights = checkpoint.outline(dtype)
    config, context = checkpoint.config, workload.prompt_tokens + workload.new_tokens / 2
    width = getattr(config, "word_embed_proj_dim", config.hidden_size)
    table = 0 if config.tie_word_embeddings else model.vocab_size * width * dtype.itemsize
    total = weights.nbytes - table + state_bytes(model.state, 1, 0) * context / PAGE_TOKENS
    total += state_bytes(model.state, 0, 1)
    if isinstance(model, Looped):
        total += (model.loops - 1) * _bytes_in([*model.core, model.adapter])
        total -= state_bytes([model.latents], 1, 0) * context / PAGE_TOKENS
    for part in _mixers(model.blocks) if isinstance(model, Decoder) else ():
        if isinstance(part, Experts):
            matrices = sum(it.nbytes for it in (*part.up, *part.down) if it is not None)
            total -= matrices * (1 - part.top_k / len(part.loads))
        elif isinstance(part, Attention) and part.window:
            total -= state_bytes(part.state, 1, 0) * max(0, context - part.window) / PAGE_TOKENS
    return total


def _mixers(blocks: Sequence[Block]) -> Iterator[object]:
    for block in blocks:
        if isinstance(block, Sandwiches):
            yield from (it.branch for it in block.every)
        else:
            yield block.second if isinstance(block, SideBySide) else block


def _bytes_in(part: object) -> int:
    """Of the weights in some layers."""
    if isinstance(part, torch.Tensor):
        return part.nbytes
    if is_dataclass(part):
        part = [getattr(part, it.name) for it in fields(part)]
    return sum(map(_bytes_in, part)) if isinstance(part, list) else 0
