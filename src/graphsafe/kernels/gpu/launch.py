"""Programmatic dependent launch, where the device has it.

A dependent kernel starts while the ones before it still run, and fetches what they cannot change.
It must wait before it reads anything else, and before it writes anything at all.
"""

import os
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

MIN_DOT = 16  # The longer sides of a matrix instruction. tl.dot pads fewer rows, and refuses fewer inputs.
LINE = tl.constexpr(64)  # The half-precision values in a cache line.
_LEAST_SHARED_BYTES = 64 << 10
_INTERPRETED_PROCESSORS, _INTERPRETED_SHARED_BYTES = 8, _LEAST_SHARED_BYTES


@cache
def _properties(device: torch.device) -> Any:
    return torch.cuda.get_device_properties(device)


def processors(device: torch.device) -> int:
    return _properties(device).multi_processor_count if device.type == "cuda" else _INTERPRETED_PROCESSORS


def shared_memory(device: torch.device) -> int:
    """The bytes that one program may take."""
    if device.type != "cuda":
        return _INTERPRETED_SHARED_BYTES
    return getattr(_properties(device), "shared_memory_per_block_optin", _LEAST_SHARED_BYTES)


def has_dependent_launch(device: torch.device) -> bool:
    allowed = os.environ.get("GRAPHSAFE_DEPENDENT_LAUNCH") != "0"
    return allowed and device.type == "cuda" and not torch.version.hip and _properties(device).major >= 9


def dependent(device: torch.device) -> dict[str, bool]:
    """The launch arguments of a kernel that has a DEPENDENT parameter."""
    return {"DEPENDENT": True, "launch_pdl": True} if has_dependent_launch(device) else {"DEPENDENT": False}


@triton.jit
def let_next_start(DEPENDENT: tl.constexpr) -> None:
    if DEPENDENT:
        gdc_launch_dependents()


@triton.jit
def prefetch(lines: tl.tensor, DEPENDENT: tl.constexpr) -> None:
    """Bring these addresses to the L2 cache during the wait, for a loop that may start only after it."""
    if DEPENDENT:
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [lines], tl.int32, is_pure=False, pack=1
        )


@triton.jit
def wait_for_previous(DEPENDENT: tl.constexpr) -> None:
    if DEPENDENT:
        gdc_wait()
