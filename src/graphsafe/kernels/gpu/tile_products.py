"""A product on the matrix units, with what follows it fused in, and often the norm before it.

Each output adds its terms from left to right, so its bits do not depend on the tile that it falls in.
"""

import triton
import triton.language as tl

from graphsafe.kernels.gpu.activations import activate
from graphsafe.kernels.gpu.launch import LINE, let_next_start, prefetch, wait_for_previous


@triton.jit
def _scales(squares: tl.tensor, inputs: tl.tensor, EPS: tl.constexpr) -> tl.tensor:
    """From the rows' products with each other. Unlike `tl.sum`, those add in one order for every tile."""
    lanes = tl.arange(0, squares.shape[0])
    return tl.rsqrt(tl.sum(tl.where(lanes[:, None] == lanes[None, :], squares, 0.0), 1) / inputs + EPS)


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
        squares = tl.zeros([BLOCK_ROWS, BLOCK_ROWS], tl.float32)
        for start in range(0, inputs, BLOCK_INPUTS):
            piece = start + tl.arange(0, BLOCK_INPUTS)[None, :]
            some = tl.load(x + at + piece, mask=real & (piece < inputs), other=0.0)
            squares = tl.dot(some, tl.trans(some), squares)
        tl.store(scales + tokens, _scales(squares, inputs, EPS), mask=tokens < rows)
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
    PREFETCHED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A norm's gain multiplies the inputs, and its scale the results."""
    let_next_start(DEPENDENT)
    PAIR: tl.constexpr = 2 if GATED else 1
    # Programs that share weights are neighbours, so that the weights are read from memory once.
    row_tiles, lanes = tl.cdiv(rows, BLOCK_ROWS), tl.arange(0, BLOCK_OUTPUTS)
    tokens = tl.program_id(0) % row_tiles * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    first = tl.program_id(0) // row_tiles * (BLOCK_OUTPUTS // PAIR)
    weight_rows = tl.minimum(first + lanes // PAIR, outputs - 1) + lanes % PAIR * outputs
    weight += weight_rows[:, None].to(tl.int64) * inputs
    if PREFETCHED:
        prefetch(weight + tl.minimum(tl.arange(0, PREFETCHED // LINE) * LINE, inputs - 1)[None, :], DEPENDENT)
    wait_for_previous(DEPENDENT)

    own = first + tl.arange(0, BLOCK_OUTPUTS // PAIR)[None, :]
    at, live = out + tokens[:, None].to(tl.int64) * outputs + own, (tokens[:, None] < rows) & (own < outputs)
    SMALL: tl.constexpr = BLOCK_ROWS * BLOCK_OUTPUTS <= 2048
    if ACCUMULATE and SMALL:  # There are registers to spare, so it arrives during the loop.
        residual = tl.load(at, mask=live, other=0.0)
    x += tokens[:, None].to(tl.int64) * inputs
    y = tl.zeros([BLOCK_ROWS, BLOCK_OUTPUTS], tl.float32)
    squares = tl.zeros([BLOCK_ROWS, BLOCK_ROWS], tl.float32)
    for start in range(0, inputs, BLOCK_INPUTS):
        columns = start + tl.arange(0, BLOCK_INPUTS)[None, :]
        weights = tl.load(weight + columns, mask=columns < inputs, other=0.0)
        values = tl.load(x + columns, mask=(tokens[:, None] < rows) & (columns < inputs), other=0.0)
        if gain is not None:
            squares = tl.dot(values, tl.trans(values), squares)
            values *= tl.load(gain + columns, mask=columns < inputs, other=0.0)
        y = tl.dot(values, tl.trans(weights), y, input_precision="ieee")
    if gain is not None:
        y *= _scales(squares, inputs, EPS)[:, None]
    if scales is not None:
        y *= tl.load(scales + tokens, mask=tokens < rows, other=0.0)[:, None]
    if bias is not None:
        y += tl.load(bias + weight_rows).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(y, [BLOCK_ROWS, BLOCK_OUTPUTS // 2, 2]))
        result = activate(gate, ACTIVATION) * up
    else:
        result = activate(y, ACTIVATION)
    if ACCUMULATE:
        result += (residual if SMALL else tl.load(at, mask=live, other=0.0)).to(tl.float32)
    tl.store(at, result, mask=live)
