"""The arguments of `LLM`, checked as far as they can be without the model."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from graphsafe.engine import placement
from graphsafe.engine.device_map import DeviceMap
from graphsafe.engine.ranks.launch import Launch, find_launch
from graphsafe.engine.speculative_config import SpeculativeConfig
from graphsafe.errors import InputError, require_choice, require_flag, require_integer, require_number
from graphsafe.models.looped_config import MAX_LOOPS
from graphsafe.runtime import require_streams

GRAPH_MODES = "full", "piecewise", "off"
_MAX_SLOTS, _MAX_RANKS, _ALL_LAYERS = 8192, 256, 1 << 20


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """As they were given."""

    model: str | os.PathLike[str]
    revision: str | None
    device: str | torch.device
    dtype: str | torch.dtype
    graphs: str
    streams: int | str
    max_model_len: int | None
    max_num_seqs: int
    max_num_batched_tokens: int
    gpu_memory_utilization: float | None
    kv_cache_tokens: int | None
    enable_prefix_caching: bool
    load_format: str
    speculative_config: Mapping[str, Any] | None
    loops: int | None
    loop_cache: str
    cpu_moe: bool | int
    device_map: Mapping[Any, Any] | str | None
    tensor_parallel_size: int
    deterministic: bool

    def launch(self) -> Launch | None:
        size = require_integer("tensor_parallel_size", self.tensor_parallel_size, 1, _MAX_RANKS)
        if self.device_map is not None and size > 1:
            raise InputError("device_map and tensor_parallel_size cannot be combined; choose one")
        if require_flag("deterministic", self.deterministic) and size > 1:
            raise InputError(
                "deterministic and tensor_parallel_size cannot be combined, since the order of a sum across "
                "ranks depends on its size; a device_map can"
            )
        return find_launch(size) if self.device_map is None else None


class Settings:
    def __init__(self, given: Arguments, launch: Launch | None) -> None:
        self.given = given
        self.graphs = require_choice("graphs", given.graphs, GRAPH_MODES)
        self.streams = require_streams(given.streams)
        self.shares = require_flag("enable_prefix_caching", given.enable_prefix_caching)
        self.dummy = require_choice("load_format", given.load_format, ("auto", "dummy")) == "dummy"
        self.step_tokens = require_integer("max_num_batched_tokens", given.max_num_batched_tokens, 1, 1 << 20)
        self.slots = min(require_integer("max_num_seqs", given.max_num_seqs, 1, _MAX_SLOTS), self.step_tokens)
        self.max_length = _optional("max_model_len", given.max_model_len, 2)
        self.cache_tokens = _optional("kv_cache_tokens", given.kv_cache_tokens, 1, 1 << 30)
        self.utilization = given.gpu_memory_utilization
        if self.utilization is not None:
            require_number("gpu_memory_utilization", self.utilization, 0, 1, above_low=True)
        self.loops = _optional("loops", given.loops, 1, MAX_LOOPS)
        self.shared_plane = (
            require_choice("loop_cache", given.loop_cache, ("per_depth", "shared")) == "shared"
        )
        self.drafting = (
            None if given.speculative_config is None else SpeculativeConfig(given.speculative_config)
        )
        self.dtype = placement.named_dtype(given.dtype)
        self.host_expert_layers = (
            _ALL_LAYERS * given.cpu_moe
            if isinstance(given.cpu_moe, bool)
            else require_integer("cpu_moe, if not True or False,", given.cpu_moe, 0)
        )
        self.device_map = None if given.device_map is None else DeviceMap(given.device_map)
        if launch and launch.size != (size := given.tensor_parallel_size):
            raise InputError(f"tensor_parallel_size={size}, but torchrun started {launch.size} processes")
        if launch:
            self.device = placement.device_of_rank(given.device, launch)
        elif self.device_map and str(given.device) == "auto":
            self.device = self.device_map.main_device
        else:
            self.device = placement.choose_device(given.device)
        if launch and self.streams == "auto":  # Timing could lead the ranks to different graphs.
            self.streams = 1


def _optional(name: str, value: object, low: int, high: int | None = None) -> int | None:
    return None if value is None else require_integer(name, value, low, high)
