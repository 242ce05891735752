"""Pieces that the products on the matrix units share. If a weight is gated, gates and values alternate."""

import triton
import triton.language as tl

from graphsafe.kernels.gpu.activations import activate


@triton.jit
def weight_rows_of(
    block: tl.tensor, outputs: tl.tensor, BLOCK_OUTPUTS: tl.constexpr, GATED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A block's rows of the weight, and the outputs that they make."""
    PAIR: tl.constexpr = 2 if GATED else 1
    first, lanes = block * (BLOCK_OUTPUTS // PAIR), tl.arange(0, BLOCK_OUTPUTS)
    weight_rows = tl.minimum(first + lanes // PAIR, outputs - 1) + lanes % PAIR * outputs
    return weight_rows, first + tl.arange(0, BLOCK_OUTPUTS // PAIR)[None, :]


@triton.jit
def finished(product: tl.tensor, start: tl.tensor) -> tl.tensor:
    """Makes a loop wait for a product whose left side it computed. `start` is the loop's variable.

    On SM90, Triton lets the next round overwrite the registers that the product is still reading
    (github.com/triton-lang/triton/issues/9433). Any use of the result prevents that, and this one is free.
    """
    return tl.where(start >= 0, product, float("nan"))


@triton.jit
def norm_scales(squares: tl.tensor, inputs: tl.tensor, EPS: tl.constexpr) -> tl.tensor:
    """From the rows' products with each other. Unlike `tl.sum`, those add in one order for every tile."""
    lanes = tl.arange(0, squares.shape[0])
    return tl.rsqrt(tl.sum(tl.where(lanes[:, None] == lanes[None, :], squares, 0.0), 1) / inputs + EPS)


@triton.jit
def activated(
    y: tl.tensor, bias: tl.tensor, weight_rows: tl.tensor, ACTIVATION: tl.constexpr, GATED: tl.constexpr
) -> tl.tensor:
    if bias is not None:
        y += tl.load(bias + weight_rows).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(y, [y.shape[0], y.shape[1] // 2, 2]))
        result = activate(gate, ACTIVATION) * up
    else:
        result = activate(y, ACTIVATION)
    return result
