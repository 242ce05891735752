"""`project`: our own products for few rows or a deterministic step, and else cuBLAS."""

from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphsafe.kernels.gpu.activations import activate
from graphsafe.kernels.gpu.fitting import Launch, run_first_that_fits
from graphsafe.kernels.gpu.launch import dependent, let_next_start, wait_for_previous
from graphsafe.kernels.gpu.norms import normed
from graphsafe.kernels.gpu.segment_products import multiply_segments
from graphsafe.kernels.gpu.tile_products import apply_gain, multiply_tiles
from graphsafe.kernels.gpu.tilings import SEGMENT, matrix_tile, segment_tile, vector_tile
from graphsafe.kernels.gpu.vector_products import multiply_vectors

_MAX_VECTORS, _MAX_NORMED_ROWS, _MAX_TILED_ROWS = 2, 8, 128
_MAX_TILED_BYTES = 128 << 20  # Beyond this, cuBLAS's slower start no longer matters.
_GAINED_ROWS, _GAINED_INPUTS = 8, 512
_ACTIVATION_BLOCK = 1024


@triton.jit
def _finish(
    out: tl.tensor,
    product: tl.tensor,
    bias: tl.tensor,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    let_next_start(DEPENDENT)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = columns < OUTPUTS
    source = product + row * (2 * OUTPUTS if GATED else OUTPUTS) + columns
    wait_for_previous(DEPENDENT)
    y = tl.load(source, mask=live, other=0.0).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + columns, mask=live, other=0.0).to(tl.float32)
    y = activate(y, ACTIVATION)
    if GATED:
        up = tl.load(source + OUTPUTS, mask=live, other=0.0).to(tl.float32)
        if bias is not None:
            up += tl.load(bias + OUTPUTS + columns, mask=live, other=0.0).to(tl.float32)
        y *= up
    if ACCUMULATE:
        y += tl.load(out + row * OUTPUTS + columns, mask=live, other=0.0).to(tl.float32)
    tl.store(out + row * OUTPUTS + columns, y, mask=live)


def project(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gain: Tensor | None,
    eps: float,
    activation: str,
    accumulate: bool,
    deterministic: bool,
) -> None:
    (rows, inputs), outputs = x.shape, out.shape[1]
    gated = len(weight) != outputs
    shared = {"ACTIVATION": activation, "GATED": gated, "ACCUMULATE": accumulate, **dependent(x.device)}
    if rows <= _MAX_VECTORS and not deterministic:
        tile = vector_tile(outputs, inputs, weight.itemsize * (2 if gated else 1))
        multiply_vectors[(triton.cdiv(outputs, tile[0]),)](
            out, x, weight, bias, gain, eps, rows, outputs, inputs, *tile, **shared
        )
        return
    suits = rows <= _MAX_TILED_ROWS and weight.itemsize == 2 and weight.nbytes <= _MAX_TILED_BYTES
    tiled = deterministic or suits
    # Tiles apply the gain before the scale, and that could overflow float16.
    takes_gain = tiled and x.dtype == weight.dtype == torch.bfloat16
    if gain is not None and not (takes_gain and (deterministic or rows <= _MAX_NORMED_ROWS)):
        x, gain = normed(x, gain, eps), None
    if not tiled:
        _by_cublas(out, x, weight, bias, shared)
        return
    # Whether a product and a sum become one instruction can differ between two tilings, so none do.
    shared["enable_fp_fusion"] = False
    run_first_that_fits(_by_tiles(out, x, weight, bias, gain, eps, deterministic, shared))


def _by_tiles(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gain: Tensor | None,
    eps: float,
    deterministic: bool,
    shared: dict[str, Any],
) -> Iterator[Launch]:
    (rows, inputs), outputs, scales = x.shape, out.shape[1], None
    if small := segment_tile(rows, weight, gain is not None):
        yield Launch(
            multiply_segments, (small.programs(rows, len(weight)),),
            out, x, weight, bias, gain, rows, outputs, inputs, None if gain is None else eps,
            small.rows, small.outputs, small.inputs // SEGMENT, SEGMENT, **shared, num_warps=small.warps,
        )  # fmt: skip
    # If one row could be summed by segments, then so must all.
    segment = SEGMENT if deterministic and segment_tile(1, weight, gain is not None) else 0
    if gain is not None and rows > _MAX_NORMED_ROWS:
        gained, scales = torch.empty_like(x), x.new_empty(rows, dtype=torch.float32)
        apply_gain[triton.cdiv(rows, _GAINED_ROWS), 1 + triton.cdiv(inputs, _GAINED_INPUTS)](
            gained, scales, x, gain, rows, inputs, eps, _GAINED_ROWS, _GAINED_INPUTS, segment,
            **dependent(x.device), num_warps=2, num_stages=3, enable_fp_fusion=False,
        )  # fmt: skip
        x, gain = gained, None
    for tile in matrix_tile(rows, weight, segment > 0).and_smaller():
        yield Launch(
            multiply_tiles, (tile.programs(rows, len(weight)),),
            out, x, weight, bias, gain, scales, rows, outputs, inputs, None if gain is None else eps,
            tile.rows, tile.outputs, tile.inputs, segment, tile.prefetched, **shared,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip


def _by_cublas(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, shared: dict[str, Any]) -> None:
    (rows, outputs), widens, accumulate = out.shape, out.dtype != x.dtype, shared["ACCUMULATE"]
    if shared["GATED"] or shared["ACTIVATION"] != "none" or (bias is not None) + accumulate + widens > 1:
        product = torch.mm(x, weight.T, out.dtype) if widens else x @ weight.T
        grid = (rows, triton.cdiv(outputs, _ACTIVATION_BLOCK))
        _finish[grid](out, product, bias, outputs, _ACTIVATION_BLOCK, **shared)
    elif accumulate:
        out.addmm_(x, weight.T)
    elif bias is not None:
        torch.addmm(bias, x, weight.T, out=out)
    elif widens:
        torch.mm(x, weight.T, out.dtype, out=out)
    else:
        torch.mm(x, weight.T, out=out)
