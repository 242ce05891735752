"""A product of a few rows with weights so small that all are fetched before the wait.

One chain of matrix instructions would then be most of its time, so each warp takes a segment of the inputs.
The segments are added from first to last, which `multiply_tiles` can do to the same bits.
"""

import triton
import triton.language as tl

from graphsafe.kernels.gpu.launch import let_next_start, wait_for_previous
from graphsafe.kernels.gpu.product_parts import activated, norm_scales, weight_rows_of


@triton.jit
def _add_in_turn(total: tl.tensor, parts: tl.tensor) -> tl.tensor:
    SIZE: tl.constexpr = parts.shape[0]
    COUNT: tl.constexpr = parts.shape[1]
    if COUNT == 1:
        result = total + tl.reshape(parts, [SIZE])
    else:
        earlier, later = tl.split(tl.permute(tl.reshape(parts, [SIZE, 2, COUNT // 2]), (0, 2, 1)))
        result = _add_in_turn(_add_in_turn(total, earlier), later)
    return result


@triton.jit
def _product(values: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """`values @ weights.T`, each as [segment, row, input]. The weights fill an instruction's longer side."""
    ROWS: tl.constexpr = values.shape[1]
    OUTPUTS: tl.constexpr = weights.shape[1]
    parts = tl.permute(tl.dot(weights, tl.permute(values, (0, 2, 1))), (2, 1, 0))
    parts = tl.reshape(parts, [ROWS * OUTPUTS, values.shape[0]])
    return tl.reshape(_add_in_turn(tl.zeros([ROWS * OUTPUTS], tl.float32), parts), [ROWS, OUTPUTS])


@triton.jit(do_not_specialize=["rows"])
def multiply_segments(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    EPS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    SEGMENT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    let_next_start(DEPENDENT)
    weight_rows, own = weight_rows_of(tl.program_id(0), outputs, BLOCK_OUTPUTS, GATED)
    columns = tl.arange(0, SEGMENTS)[:, None, None] * SEGMENT + tl.arange(0, SEGMENT)[None, None, :]
    tile, real = weight + weight_rows[None, :, None] * inputs + columns, columns < inputs
    weights = tl.load(tile, mask=real, other=0.0, eviction_policy="evict_first")
    if gain is not None:
        gains = tl.load(gain + columns, mask=real, other=0.0)
    wait_for_previous(DEPENDENT)

    tokens = tl.arange(0, BLOCK_ROWS)[:, None]
    at, live = out + tokens * outputs + own, (tokens < rows) & (own < outputs)
    if ACCUMULATE:
        residual = tl.load(at, mask=live, other=0.0)
    values = tl.load(x + tokens * inputs + columns, mask=(tokens < rows) & real, other=0.0)
    if gain is None:
        y = _product(values, weights)
    else:
        scales = norm_scales(_product(values, values), inputs, EPS)
        y = _product(values * gains, weights) * scales[:, None]
    result = activated(y, bias, weight_rows, ACTIVATION, GATED)
    if ACCUMULATE:
        result += residual.to(tl.float32)
    tl.store(at, result, mask=live)
