"""A product with so few rows that reading the weights is all of its cost, with what follows it fused in."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from graphsafe.kernels.gpu.activations import activate
from graphsafe.kernels.gpu.launch import (
    MIN_DOT,
    dependent,
    let_next_start,
    prefetch,
    processors,
    shared_memory,
    wait_for_previous,
)

_MAX_WEIGHT_BYTES = 128 << 20  # Beyond this, cuBLAS's slower start no longer matters.
_BLOCK_INPUTS, _PREFETCHED_INPUTS = 256, tl.constexpr(1024)
_DEEP_PIPELINE_BYTES = 160 << 10
_LINE = tl.constexpr(64)  # The weights in a cache line.


@triton.jit(do_not_specialize=["rows"])
def _few_rows(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    SIDE: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program multiplies SIDE of the weight's rows. If it is gated, gates and values alternate."""
    let_next_start(DEPENDENT)
    PAIR: tl.constexpr = 2 if GATED else 1
    lanes, first = tl.arange(0, SIDE), tl.program_id(0) * (SIDE // PAIR)
    weight_rows = tl.minimum(first + lanes // PAIR, outputs - 1) + lanes % PAIR * outputs
    weight += weight_rows[:, None].to(tl.int64) * inputs
    prefetch(
        weight + tl.minimum(tl.arange(0, _PREFETCHED_INPUTS // _LINE) * _LINE, inputs - 1)[None, :], DEPENDENT
    )
    wait_for_previous(DEPENDENT)

    tokens, y = lanes[:, None], tl.zeros([SIDE, SIDE], tl.float32)
    for start in range(0, inputs, BLOCK_INPUTS):
        columns = start + tl.arange(0, BLOCK_INPUTS)[None, :]
        weights = tl.load(weight + columns, mask=columns < inputs, other=0.0, eviction_policy="evict_first")
        values = tl.load(x + tokens * inputs + columns, mask=(tokens < rows) & (columns < inputs), other=0.0)
        y = tl.dot(values, tl.trans(weights), y)
    if bias is not None:
        y += tl.load(bias + weight_rows).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(y, [SIDE, SIDE // 2, 2]))
        result = activate(gate, ACTIVATION) * up
    else:
        result = activate(y, ACTIVATION)
    own = first + tl.arange(0, SIDE // PAIR)[None, :]
    at, live = out + tokens * outputs + own, (tokens < rows) & (own < outputs)
    if ACCUMULATE:
        result += tl.load(at, mask=live, other=0.0).to(tl.float32)
    tl.store(at, result, mask=live)


def suits_few_rows(x: Tensor, weight: Tensor) -> bool:
    return len(x) <= MIN_DOT and x.itemsize == 2 and weight.nbytes <= _MAX_WEIGHT_BYTES


def project_few_rows(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, epilogue: dict[str, Any]
) -> None:
    (rows, inputs), programs = x.shape, triton.cdiv(len(weight), MIN_DOT)
    # A program that has a processor to itself must keep more bytes in flight. Others leave room for the
    # next kernel to start beside them.
    deep = programs <= processors(x.device) and shared_memory(x.device) >= _DEEP_PIPELINE_BYTES
    _few_rows[(programs,)](
        out, x, weight, bias, rows, out.shape[1], inputs, MIN_DOT, _BLOCK_INPUTS, **epilogue,
        **dependent(x.device), num_warps=2, num_stages=9 if deep else 3,
    )  # fmt: skip
