"""Experts for a token or a few: matrix-vector products that read only the chosen matrices."""

import triton
import triton.language as tl

from graphsafe.kernels.gpu.activations import apply_gate
from graphsafe.kernels.gpu.expert_weights import fetch_scales, fetch_weights, partial_sums
from graphsafe.kernels.gpu.launch import let_next_start, wait_for_previous
from graphsafe.kernels.gpu.routing import NO_EXPERT


@triton.jit
def _fetch_rows(
    weight: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    INPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> tl.tuple:
    """Whole rows, as tiles from left to right, so that all of a program's loads are in flight together."""
    tiles: tl.tuple = ()
    for start in tl.static_range(0, INPUTS, BLOCK_INPUTS):
        tile: tl.tuple = (fetch_weights(weight, rows, live, start, INPUTS, BLOCK_INPUTS, "evict_first"),)
        if scales is not None:
            tile += (fetch_scales(scales, rows, live, start, INPUTS, BLOCK_INPUTS),)
        tiles += (tile,)
    return tiles


@triton.jit
def experts_up(
    inner: tl.tensor,
    stream: tl.tensor,
    gain: tl.tensor,
    experts: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    EPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    TOP_K: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    wait_for_previous(DEPENDENT)
    let_next_start(DEPENDENT)  # Only now: `experts_down` reads the routing before its own wait.
    pair = tl.program_id(1)
    expert = tl.load(experts + pair)
    outputs = tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    rows, live = expert * 2 * OUTPUTS + outputs, (outputs < OUTPUTS) & (expert != NO_EXPERT)
    gates = _fetch_rows(weight, scales, rows, live, INPUTS, BLOCK_INPUTS)
    values = _fetch_rows(weight, scales, rows + OUTPUTS, live, INPUTS, BLOCK_INPUTS)
    gate, value, squares = 0.0, 0.0, 0.0
    for part in tl.static_range(len(gates)):
        columns = part * BLOCK_INPUTS + tl.arange(0, BLOCK_INPUTS)
        inside = columns < INPUTS
        x = tl.load(stream + pair // TOP_K * INPUTS + columns, mask=inside, other=0.0).to(tl.float32)
        squares += x * x
        x *= tl.load(gain + columns, mask=inside, other=0.0).to(tl.float32)
        gate += partial_sums(gates[part], x)
        value += partial_sums(values[part], x)
    scale = tl.rsqrt(tl.sum(squares) / INPUTS + EPS)
    gate, value = tl.sum(gate, 1) * scale, tl.sum(value, 1) * scale
    if bias is not None:
        gate += tl.load(bias + rows, mask=live, other=0.0).to(tl.float32)
        value += tl.load(bias + rows + OUTPUTS, mask=live, other=0.0).to(tl.float32)
    tl.store(inner + pair * OUTPUTS + outputs, apply_gate(gate, value, ACTIVATION, ALPHA, LIMIT), mask=live)


@triton.jit
def experts_down(
    stream: tl.tensor,
    inner: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    TOP_K: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program makes a few outputs from all of a token's experts, so their sum has a fixed order."""
    let_next_start(DEPENDENT)
    token, outputs = tl.program_id(1), tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    tiles: tl.tuple = ()
    factors: tl.tuple = ()
    biases = tl.zeros([BLOCK_OUTPUTS], tl.float32)
    for choice in tl.static_range(TOP_K):
        # Routing is over, but only a wait would clear an earlier layer's out of the first-level cache.
        expert = tl.load(experts + token * TOP_K + choice, cache_modifier=".cg")
        factors += (tl.load(shares + token * TOP_K + choice, cache_modifier=".cg"),)
        rows, live = expert * OUTPUTS + outputs, (outputs < OUTPUTS) & (expert != NO_EXPERT)
        tiles += (_fetch_rows(weight, scales, rows, live, INPUTS, BLOCK_INPUTS),)
        if bias is not None:
            biases += factors[choice] * tl.load(bias + rows, mask=live, other=0.0).to(tl.float32)
    wait_for_previous(DEPENDENT)
    sums = 0.0
    for choice in tl.static_range(TOP_K):
        for part in tl.static_range(len(tiles[0])):
            columns = part * BLOCK_INPUTS + tl.arange(0, BLOCK_INPUTS)
            x = tl.load(inner + (token * TOP_K + choice) * INPUTS + columns, mask=columns < INPUTS, other=0.0)
            sums += factors[choice] * partial_sums(tiles[choice][part], x.to(tl.float32))
    at = stream + token * OUTPUTS + outputs
    if ACCUMULATE:
        tl.store(at, tl.load(at, mask=live).to(tl.float32) + tl.sum(sums, 1) + biases, mask=live)
    else:
        tl.store(at, tl.where(live, tl.sum(sums, 1) + biases, 0.0), mask=outputs < OUTPUTS)
