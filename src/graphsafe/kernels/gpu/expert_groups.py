"""Experts for many tokens: each expert multiplies all of its pairs at once, and a last kernel sums them."""

import triton
import triton.language as tl

from graphsafe.kernels.gpu.activations import apply_gate
from graphsafe.kernels.gpu.expert_weights import fetch_scales, fetch_weights, unpack
from graphsafe.kernels.gpu.launch import let_next_start, wait_for_previous
from graphsafe.kernels.gpu.product_parts import finished, weight_rows_of
from graphsafe.kernels.gpu.routing import NO_EXPERT


@triton.jit
def multiply_groups(
    out: tl.tensor,
    x: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    experts: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A row of `out` for each pair. The product is gated unless ACTIVATION is None.

    Without an `order`, each pair has a tile to itself.
    """
    GATED: tl.constexpr = ACTIVATION is not None
    HEIGHT: tl.constexpr = 2 * OUTPUTS if GATED else OUTPUTS
    PARTS: tl.constexpr = (HEIGHT + BLOCK_OUTPUTS - 1) // BLOCK_OUTPUTS
    tile, lanes = tl.program_id(0) // PARTS, tl.arange(0, BLOCK_PAIRS)
    rows, outputs = weight_rows_of(tl.program_id(0) % PARTS, OUTPUTS, BLOCK_OUTPUTS, GATED)
    wait_for_previous(DEPENDENT)
    if order is None:
        expert = tl.load(experts + tile)
    else:
        every = tl.arange(0, BLOCK_EXPERTS)
        sizes = tl.load(counts + every, mask=every < EXPERTS, other=0)
        tiles = tl.cdiv(sizes, BLOCK_PAIRS)
        earlier = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(earlier.to(tl.int32))
    if (expert == NO_EXPERT) | (expert >= EXPERTS):
        return

    if order is None:
        real, pairs = lanes == 0, (tile + lanes).to(tl.int64)
    else:
        lanes += (tile - tl.sum(tl.where(earlier, tiles, 0))) * BLOCK_PAIRS
        real = lanes < tl.load(counts + expert)
        pairs = tl.load(order + tl.sum(tl.where(earlier, sizes, 0)) + lanes, mask=real, other=0).to(tl.int64)
    rows += expert * HEIGHT
    live = tl.full(rows.shape, True, tl.int1)  # Past the end, the last row repeats.
    # The weights are on the left, where the matrix units take 64 rows, and take them from registers.
    y = tl.zeros([BLOCK_OUTPUTS, BLOCK_PAIRS], tl.float32)
    if scales is not None:  # They are too narrow for the compiler to fetch ahead.
        next_scales = fetch_scales(scales, rows, live, 0, INPUTS, BLOCK_INPUTS)
    for start in range(0, INPUTS, BLOCK_INPUTS):
        columns = start + tl.arange(0, BLOCK_INPUTS)[:, None]
        at = (pairs // PAIRS_PER_INPUT)[None, :] * INPUTS + columns
        inputs = tl.load(x + at, mask=real[None, :] & (columns < INPUTS), other=0.0)
        weights = fetch_weights(weight, rows, live, start, INPUTS, BLOCK_INPUTS, "")
        if scales is None:
            y = tl.dot(weights, inputs, y, input_precision="ieee")
        else:
            own_scales = next_scales
            next_scales = fetch_scales(scales, rows, live, start + BLOCK_INPUTS, INPUTS, BLOCK_INPUTS)
            y = tl.dot(unpack(weights, own_scales, inputs.dtype), inputs, y, input_precision="ieee")
            y = finished(y, start)
    let_next_start(DEPENDENT)  # Any earlier, and the next kernel crowds onto the processors that have room.
    if bias is not None:
        y += tl.load(bias + rows).to(tl.float32)[:, None]
    if GATED:
        gate, value = tl.split(tl.permute(tl.reshape(y, [BLOCK_OUTPUTS // 2, 2, BLOCK_PAIRS]), (0, 2, 1)))
        y = apply_gate(gate, value, ACTIVATION, ALPHA, LIMIT)
    outputs = tl.trans(outputs)
    tl.store(out + pairs[None, :] * OUTPUTS + outputs, y, mask=real[None, :] & (outputs < OUTPUTS))


@triton.jit
def add_shares(
    stream: tl.tensor,
    made: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    let_next_start(DEPENDENT)
    wait_for_previous(DEPENDENT)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = (columns < WIDTH) & (tl.load(experts + token * TOP_K) != NO_EXPERT)
    at = stream + token * WIDTH + columns
    total = tl.load(at, mask=live).to(tl.float32) if ACCUMULATE else tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        total += tl.load(shares + pair) * tl.load(made + pair * WIDTH + columns, mask=live).to(tl.float32)
    tl.store(at, tl.where(live, total, 0.0), mask=live if ACCUMULATE else columns < WIDTH)
