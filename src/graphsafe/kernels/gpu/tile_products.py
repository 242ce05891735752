"""A product on the matrix units, with what follows it fused in, and often the norm before it.

Each output adds its terms from left to right, so its bits do not depend on the tile that it falls in.
With a SEGMENT, so many inputs are summed on their own before they join the total, as in `multiply_segments`.
"""

import triton
import triton.language as tl

from graphsafe.kernels.gpu.launch import LINE, let_next_start, prefetch, wait_for_previous
from graphsafe.kernels.gpu.product_parts import activated, norm_scales, weight_rows_of


@triton.jit
def _add_product(
    closed: tl.tensor,
    own: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    end: tl.tensor,
    SEGMENT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The sum of the closed segments and that of the open one, with `left @ right.T` added."""
    own = tl.dot(left, tl.trans(right), own, input_precision="ieee")
    if SEGMENT:  # noqa: SIM102 - Only the first is known at compile time.
        if end % SEGMENT == 0:
            closed, own = closed + own, tl.zeros_like(own)
    return closed, own


@triton.jit(do_not_specialize=["rows"])
def apply_gain(
    gained: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    gain: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    EPS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    SEGMENT: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """What `multiply_tiles` does with a gain, for tiles that are too large to do it themselves.

    The first program of each few rows finds their scales, and the others apply the gain.
    """
    let_next_start(DEPENDENT)
    wait_for_previous(DEPENDENT)
    tokens, part = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS), tl.program_id(1)
    at, real = tokens[:, None].to(tl.int64) * inputs, tokens[:, None] < rows
    if part == 0:
        STEP: tl.constexpr = SEGMENT if SEGMENT else BLOCK_INPUTS
        squares = tl.zeros([BLOCK_ROWS, BLOCK_ROWS], tl.float32)
        closed = tl.zeros_like(squares)
        for start in range(0, inputs, STEP):
            piece = start + tl.arange(0, STEP)[None, :]
            some = tl.load(x + at + piece, mask=real & (piece < inputs), other=0.0)
            closed, squares = _add_product(closed, squares, some, some, start + STEP, SEGMENT)
        tl.store(scales + tokens, norm_scales(closed + squares, inputs, EPS), mask=tokens < rows)
    else:
        columns = (part - 1) * BLOCK_INPUTS + tl.arange(0, BLOCK_INPUTS)[None, :]
        values = tl.load(x + at + columns, mask=real & (columns < inputs))
        gains = tl.load(gain + columns, mask=columns < inputs)
        tl.store(gained + at + columns, values * gains, mask=real & (columns < inputs))


@triton.jit(do_not_specialize=["rows"])
def multiply_tiles(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    EPS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    SEGMENT: tl.constexpr,
    PREFETCHED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A norm's gain multiplies the inputs, and its scale the results."""
    let_next_start(DEPENDENT)
    # Programs that share weights are neighbours, so that the weights are read from memory once.
    row_tiles = tl.cdiv(rows, BLOCK_ROWS)
    tokens = tl.program_id(0) % row_tiles * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    weight_rows, own = weight_rows_of(tl.program_id(0) // row_tiles, outputs, BLOCK_OUTPUTS, GATED)
    weight += weight_rows[:, None].to(tl.int64) * inputs
    if PREFETCHED:
        prefetch(weight + tl.minimum(tl.arange(0, PREFETCHED // LINE) * LINE, inputs - 1)[None, :], DEPENDENT)
    wait_for_previous(DEPENDENT)

    at, live = out + tokens[:, None].to(tl.int64) * outputs + own, (tokens[:, None] < rows) & (own < outputs)
    SMALL: tl.constexpr = BLOCK_ROWS * BLOCK_OUTPUTS <= 2048
    if ACCUMULATE and SMALL:  # There are registers to spare, so it arrives during the loop.
        residual = tl.load(at, mask=live, other=0.0)
    x += tokens[:, None].to(tl.int64) * inputs
    y = tl.zeros([BLOCK_ROWS, BLOCK_OUTPUTS], tl.float32)
    squares = tl.zeros([BLOCK_ROWS, BLOCK_ROWS], tl.float32)
    closed, closed_squares = tl.zeros_like(y), tl.zeros_like(squares)
    for start in range(0, inputs, BLOCK_INPUTS):
        columns, end = start + tl.arange(0, BLOCK_INPUTS)[None, :], start + BLOCK_INPUTS
        weights = tl.load(weight + columns, mask=columns < inputs, other=0.0)
        values = tl.load(x + columns, mask=(tokens[:, None] < rows) & (columns < inputs), other=0.0)
        if gain is not None:
            closed_squares, squares = _add_product(closed_squares, squares, values, values, end, SEGMENT)
            values *= tl.load(gain + columns, mask=columns < inputs, other=0.0)
        closed, y = _add_product(closed, y, values, weights, end, SEGMENT)
    if SEGMENT:
        y, squares = closed + y, closed_squares + squares
    if gain is not None:
        y *= norm_scales(squares, inputs, EPS)[:, None]
    if scales is not None:
        y *= tl.load(scales + tokens, mask=tokens < rows, other=0.0)[:, None]
    result = activated(y, bias, weight_rows, ACTIVATION, GATED)
    if ACCUMULATE:
        result += (residual if SMALL else tl.load(at, mask=live, other=0.0)).to(tl.float32)
    tl.store(at, result, mask=live)
