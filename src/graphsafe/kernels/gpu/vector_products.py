"""A product of so few rows that a program holds its weights in registers, fetched before it waits."""

import triton
import triton.language as tl

from graphsafe.kernels.gpu.activations import activate
from graphsafe.kernels.gpu.launch import let_next_start, wait_for_previous


@triton.jit
def _weights(tile: tl.tensor, live: tl.tensor) -> tl.tensor:
    # Each weight is read once a step, so it should not push activations or keys out of the cache.
    return tl.load(tile, mask=live[None, :], other=0.0, eviction_policy="evict_first")


@triton.jit
def multiply_vectors(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    EPS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    let_next_start(DEPENDENT)
    outputs = tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    own = outputs if OUTPUTS % BLOCK_OUTPUTS == 0 else tl.minimum(outputs, OUTPUTS - 1)
    columns = tl.arange(0, BLOCK_INPUTS)
    tile = weight + own[:, None].to(tl.int64) * INPUTS + columns[None, :]
    sums: tl.tuple = ()
    residuals: tl.tuple = ()
    for _ in tl.static_range(ROWS):
        sums += (
            (
                tl.zeros([BLOCK_OUTPUTS], tl.float32),
                tl.zeros([BLOCK_OUTPUTS], tl.float32),
                tl.zeros([], tl.float32),
            ),
        )
    for start in tl.static_range(0, INPUTS, BLOCK_INPUTS):
        live = start + columns < INPUTS
        weights = _weights(tile + start, live)
        if GATED:
            up_weights = _weights(tile + start + OUTPUTS * INPUTS, live)
        if gain is not None:
            gains = tl.load(gain + start + columns, mask=live, other=0.0)
        if start == 0:
            wait_for_previous(DEPENDENT)
            if ACCUMULATE:
                for row in tl.static_range(ROWS):
                    residuals += (tl.load(out + row * OUTPUTS + own),)
        vectors: tl.tuple = ()
        for row in tl.static_range(ROWS):
            vectors += (tl.load(x + row * INPUTS + start + columns, mask=live, other=0.0),)
        new_sums: tl.tuple = ()
        for row in tl.static_range(ROWS):
            y, up, squares = sums[row]
            inputs = vectors[row].to(tl.float32)
            if gain is not None:
                squares += tl.sum(inputs * inputs)
                inputs *= gains.to(tl.float32)
            y += tl.sum(weights.to(tl.float32) * inputs[None, :], 1)
            if GATED:
                up += tl.sum(up_weights.to(tl.float32) * inputs[None, :], 1)
            new_sums += ((y, up, squares),)
        sums = new_sums
    results: tl.tuple = ()
    for row in tl.static_range(ROWS):
        y, up, squares = sums[row]
        if gain is not None:
            scale = tl.rsqrt(squares / INPUTS + EPS)
            y *= scale
            up *= scale
        if bias is not None:
            y += tl.load(bias + own).to(tl.float32)
            if GATED:
                up += tl.load(bias + OUTPUTS + own).to(tl.float32)
        y = activate(y, ACTIVATION)
        if GATED:
            y *= up
        if ACCUMULATE:
            y += residuals[row].to(tl.float32)
        results += (y,)
    for row in tl.static_range(ROWS):  # Last, since no load could be moved above a store.
        tl.store(out + row * OUTPUTS + outputs, results[row], mask=outputs < OUTPUTS)
