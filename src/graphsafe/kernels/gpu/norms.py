"""RMS norms as kernels of their own, with a program for each token."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphsafe.kernels.gpu.launch import dependent, let_next_start, wait_for_previous


@triton.jit
def unit_rms(x: tl.tensor, EPS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + EPS)


@triton.jit
def _rms_norm(
    out: tl.tensor,
    x: tl.tensor,
    gain: tl.tensor,
    EPS: tl.constexpr,
    ADD: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """ADD says where the old `out` joins: "before" the norm, "after" it, or "never"."""
    let_next_start(DEPENDENT)
    columns = tl.arange(0, BLOCK)
    live = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gains = tl.load(gain + columns, mask=live, other=0.0).to(tl.float32)
    wait_for_previous(DEPENDENT)
    row = tl.load(x + at, mask=live, other=0.0).to(tl.float32)
    if ADD != "never":
        old = tl.load(out + at, mask=live, other=0.0).to(tl.float32)
    if ADD == "before":
        row += old
    row = unit_rms(row, EPS, WIDTH) * gains
    if ADD == "after":
        row += old
    tl.store(out + at, row, mask=live)


def whole_row(width: int) -> dict[str, Any]:
    """The launch arguments of a kernel whose program holds all of a token's channels."""
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": 4 if block <= 4096 else 8}


def normed(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    out = torch.empty_like(x, dtype=gain.dtype)
    _rms_norm[(len(x),)](out, x, gain, eps, "never", **whole_row(len(gain)), **dependent(x.device))
    return out


def add_and_norm(stream: Tensor, branch: Tensor, gain: Tensor, eps: float, norm_sum: bool) -> None:
    add, launch = "before" if norm_sum else "after", dependent(stream.device)
    _rms_norm[(len(stream),)](stream, branch, gain, eps, add, **whole_row(len(gain)), **launch)
