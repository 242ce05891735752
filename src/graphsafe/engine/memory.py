"""Divides each device's memory among weights, graphs, slots and pages, before any of them is allocated."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from graphsafe.cache.allocator import PAGE_TOKENS, pages_for
from graphsafe.cache.state import state_bytes
from graphsafe.engine.limits import Limits
from graphsafe.engine.step import DeviceStep
from graphsafe.errors import InputError
from graphsafe.layers.away import devices_of
from graphsafe.models.checkpoint import Built

_MODEST_TOKENS = 65_536
_GRAPH_RESERVE_BYTES, _RESERVED_FOR_TOKENS = 1 << 30, 2048  # Larger steps get more, in proportion.


def available_bytes(device: torch.device, utilization: float | None) -> int:
    if device.type == "cpu":
        return _host_memory()
    free, total = torch.cuda.mem_get_info(device)
    free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free if utilization is None else min(free, int(total * utilization))


def plan_memory(
    outlines: list[Built],
    wanted: Limits,
    utilization: float | None,
    modest_tokens: int | None = None,
    neighbours: int = 1,
) -> Limits:
    """What fits on every device. `wanted.slots` is an upper bound. `wanted.pages` is exact, or 0 to choose.

    `modest_tokens` replaces the usual size that is chosen. So many `neighbours` share the host's memory.
    """
    modest = pages_for(modest_tokens or max(wanted.max_length, _MODEST_TOKENS))
    plans = []
    for device in dict.fromkeys(device for it in outlines for device in it.weights.bytes_on):
        budget = available_bytes(device, utilization) // (neighbours if device.type == "cpu" else 1)
        fills = utilization is not None and device.type == "cuda"
        plans.append(_plan_device(outlines, wanted, device, budget, None if fills else modest))
    return replace(wanted, pages=min(it.pages for it in plans), slots=min(it.slots for it in plans))


def _plan_device(
    outlines: list[Built], wanted: Limits, device: torch.device, budget: int, modest_pages: int | None
) -> Limits:
    """Slots get at most half of the room that weights and graphs leave.

    Without `modest_pages` it fills the budget. Otherwise it aims to leave half of that room to others.
    """
    graph_bytes = _GRAPH_RESERVE_BYTES * max(wanted.step_tokens, _RESERVED_FOR_TOKENS) // _RESERVED_FOR_TOKENS
    graph_bytes *= device.type == "cuda"
    (model, weights), fills = outlines[0], modest_pages is None
    every = [spec for it in outlines for spec in it.model.state]
    specs = [
        spec for spec, its in devices_of(every, weights.layout.device, weights.away).items() if its == device
    ]
    weight_bytes = sum(it.weights.bytes_on[device] for it in outlines)
    tables = (device == weights.layout.device) + sum(it.device == device for it in weights.away)
    page_bytes, context = state_bytes(specs, 1, 0), pages_for(wanted.max_length)

    def slot_bytes(slots: int) -> int:
        limits = replace(wanted, slots=slots, pages=wanted.pages or context)
        state = state_bytes(specs, 0, limits.all_slots + 1) + tables * DeviceStep.table_bytes(limits)
        return state + (device == weights.layout.device) * DeviceStep.sampling_bytes(model.vocab_size, limits)

    room = budget - weight_bytes - graph_bytes - page_bytes * (1 + wanted.pages)  # One page is reserved.
    share = room // (2 if page_bytes and not wanted.pages else 1) // (1 if fills else 2)
    slots = next((count for count in range(wanted.slots, 1, -1) if slot_bytes(count) <= share), 1)
    left, useful = room - slot_bytes(slots), slots * context
    if wanted.pages or not page_bytes:  # Pages of a model that has no attention are only numbers.
        pages = wanted.pages or useful
    else:
        most = left // page_bytes
        # A host's budget is all of its memory, and the prefix cache would fill whatever it was given.
        spared = most // 2 if device.type == "cpu" else max(most // 2, min(most, context))
        pages = max(1, min(useful, most if modest_pages is None else min(modest_pages, spared)))
        left -= pages * page_bytes
    if left < 0:
        sizes = weight_bytes, page_bytes * (1 + pages), slot_bytes(slots), graph_bytes
        raise InputError(_refusal(sizes, pages, budget, device))
    return replace(wanted, pages=pages, slots=slots)


def _refusal(sizes: tuple[int, int, int, int], pages: int, budget: int, device: torch.device) -> str:
    weights, cache, slot, graphs, total, available = (
        f"{size / 2**30:.2f} GiB" for size in (*sizes, sum(sizes), budget)
    )
    if sizes[0] > available_bytes(device, None):
        advice = (
            "use a smaller model or dtype, or spread it out with cpu_moe, device_map or tensor_parallel_size"
        )
    elif device.type == "cpu":
        advice = "lower kv_cache_tokens"
    else:
        advice = "lower kv_cache_tokens or max_num_batched_tokens, or raise gpu_memory_utilization"
    return (
        f"the weights ({weights}), pages for {pages * PAGE_TOKENS:,} tokens ({cache}), a single slot "
        f"({slot}) and graphs ({graphs}) need {total}, and do not fit in the {available} available on "
        f"{device}; {advice}"
    )


def _host_memory() -> int:
    """All that the machine or its container has. A page or slot takes memory only once it is written."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 1 << 62]
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)
