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
    branch: tl.tensor,
    branch_gain: tl.tensor,
    EPS: tl.constexpr,
    NORM_SUM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A branch first joins `x`, in place."""
    let_next_start(DEPENDENT)
    columns = tl.arange(0, BLOCK)
    live = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gains = tl.load(gain + columns, mask=live, other=0.0).to(tl.float32)
    if branch is not None:
        branch_gains = tl.load(branch_gain + columns, mask=live, other=0.0).to(tl.float32)
    wait_for_previous(DEPENDENT)
    row = tl.load(x + at, mask=live, other=0.0).to(tl.float32)
    if branch is not None:
        added = tl.load(branch + at, mask=live, other=0.0).to(tl.float32)
        if NORM_SUM:
            row = unit_rms(row + added, EPS, WIDTH) * branch_gains
        else:
            row += unit_rms(added, EPS, WIDTH) * branch_gains
        tl.store(x + at, row, mask=live)
    tl.store(out + at, unit_rms(row, EPS, WIDTH) * gains, mask=live)


def whole_row(width: int) -> dict[str, Any]:
    """The launch arguments of a kernel whose program holds all of a token's channels."""
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": 4 if block <= 4096 else 8}


def normed(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return add_and_norm(x, None, None, gain, eps, False)


def add_and_norm(
    stream: Tensor, branch: Tensor | None, gain: Tensor | None, next_gain: Tensor, eps: float, norm_sum: bool
) -> Tensor:
    out, launch = torch.empty_like(stream, dtype=next_gain.dtype), dependent(stream.device)
    _rms_norm[(len(out),)](
        out, stream, next_gain, branch, gain, eps, norm_sum, **whole_row(out.shape[1]), **launch
    )
    return out
