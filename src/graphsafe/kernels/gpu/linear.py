"""`project`: one fused kernel for a single row, two for a few, and cuBLAS between two small ones for more."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphsafe.kernels.gpu.activations import activate
from graphsafe.kernels.gpu.launch import MIN_DOT, dependent, let_next_start, processors, wait_for_previous
from graphsafe.kernels.gpu.norms import normed
from graphsafe.kernels.gpu.products import Tile, apply_gain, multiply_tiles

# The weights that one program holds in registers while it waits. Small matrices need more programs.
_TILE_BYTES, _SMALL_TILE_BYTES = 32 << 10, 16 << 10
_SMALL_SIDE = 2048
_ACTIVATION_BLOCK = 1024


@triton.jit
def _weights(tile: tl.tensor, live: tl.tensor) -> tl.tensor:
    # Each weight is read once a step, so it should not push activations or keys out of the cache.
    return tl.load(tile, mask=live[None, :], other=0.0, eviction_policy="evict_first")


@triton.jit
def _matrix_vector(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    EPS: tl.constexpr,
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
    rows = outputs if OUTPUTS % BLOCK_OUTPUTS == 0 else tl.minimum(outputs, OUTPUTS - 1)
    columns = tl.arange(0, BLOCK_INPUTS)
    tile = weight + rows[:, None].to(tl.int64) * INPUTS + columns[None, :]
    y = tl.zeros([BLOCK_OUTPUTS], tl.float32)
    up = tl.zeros([BLOCK_OUTPUTS], tl.float32)
    squares = 0.0
    for start in tl.static_range(0, INPUTS, BLOCK_INPUTS):
        live = start + columns < INPUTS
        weights = _weights(tile + start, live)
        if GATED:
            up_weights = _weights(tile + start + OUTPUTS * INPUTS, live)
        if gain is not None:
            gains = tl.load(gain + start + columns, mask=live, other=0.0)
        if start == 0:
            wait_for_previous(DEPENDENT)
        inputs = tl.load(x + start + columns, mask=live, other=0.0).to(tl.float32)
        if gain is not None:
            squares += tl.sum(inputs * inputs)
            inputs *= gains.to(tl.float32)
        y += tl.sum(weights.to(tl.float32) * inputs[None, :], 1)
        if GATED:
            up += tl.sum(up_weights.to(tl.float32) * inputs[None, :], 1)
    if gain is not None:
        scale = tl.rsqrt(squares / INPUTS + EPS)
        y *= scale
        up *= scale
    if bias is not None:
        y += tl.load(bias + rows).to(tl.float32)
        if GATED:
            up += tl.load(bias + OUTPUTS + rows).to(tl.float32)
    y = activate(y, ACTIVATION)
    if GATED:
        y *= up
    if ACCUMULATE:
        y += tl.load(out + rows).to(tl.float32)
    tl.store(out + outputs, y, mask=outputs < OUTPUTS)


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


def _tile(outputs: int, inputs: int, column_bytes: int) -> tuple[int, int]:
    block_inputs = min(triton.next_power_of_2(inputs), _TILE_BYTES // column_bytes)
    tile_bytes = _SMALL_TILE_BYTES if min(inputs, outputs) < _SMALL_SIDE else _TILE_BYTES
    if outputs <= _SMALL_SIDE and 2 * _SMALL_SIDE < inputs < block_inputs * 3 // 4:
        # Padded tiles would take registers that all its programs need to be resident at once.
        block_inputs, tile_bytes = _SMALL_SIDE, _SMALL_TILE_BYTES
    return max(1, tile_bytes // column_bytes // block_inputs), block_inputs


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
    gated, launch = len(weight) != outputs, dependent(x.device)
    epilogue = {"ACTIVATION": activation, "GATED": gated, "ACCUMULATE": accumulate}
    if rows == 1 and not deterministic:
        block_outputs, block_inputs = _tile(outputs, inputs, weight.itemsize * (2 if gated else 1))
        _matrix_vector[(triton.cdiv(outputs, block_outputs),)](
            out,
            x,
            weight,
            bias,
            gain,
            eps,
            outputs,
            inputs,
            block_outputs,
            block_inputs,
            **epilogue,
            **launch,
        )
        return
    if deterministic or (rows <= 16 and weight.itemsize == 2 and weight.nbytes <= 128 << 20):
        deep = len(weight) <= 16 * processors(x.device)
        tile = Tile(16, 16, 256, 2, 9 if deep else 3, 1024) if rows <= 16 else Tile(64, 64, 64, 4, 4)
        if weight.itemsize == 4:
            tile = Tile(16, 32, 32, 4, 2)
        by_tiles(out, x, weight, bias, gain, eps, epilogue, tile, "fused" if rows <= 16 else "apart")
        return
    if gain is not None:
        x = normed(x, gain, eps)
    widens = out.dtype != x.dtype
    if gated or activation != "none" or (bias is not None) + accumulate + widens > 1:
        product = torch.mm(x, weight.T, out.dtype) if widens else x @ weight.T
        grid = (rows, triton.cdiv(outputs, _ACTIVATION_BLOCK))
        _finish[grid](out, product, bias, outputs, _ACTIVATION_BLOCK, **epilogue, **launch)
    elif accumulate:
        out.addmm_(x, weight.T)
    elif bias is not None:
        torch.addmm(bias, x, weight.T, out=out)
    elif widens:
        torch.mm(x, weight.T, out.dtype, out=out)
    else:
        torch.mm(x, weight.T, out=out)


def by_tiles(out, x, weight, bias, gain, eps, epilogue, tile, how):
    (rows, inputs), scales, launch = x.shape, None, dependent(x.device)
    if gain is not None and (how == "normed" or not x.dtype == weight.dtype == torch.bfloat16):
        x, gain = normed(x, gain, eps), None
    elif gain is not None and how == "apart":
        gained, scales = torch.empty_like(x), x.new_empty(rows, dtype=torch.float32)
        apply_gain[(triton.cdiv(rows, MIN_DOT),)](
            gained, scales, x, gain, rows, inputs, eps, MIN_DOT, 512, **launch, enable_fp_fusion=False
        )
        x, gain = gained, None
    multiply_tiles[(triton.cdiv(rows, tile.rows) * triton.cdiv(len(weight), tile.outputs),)](
        out, x, weight, bias, gain, scales, rows, out.shape[1], inputs, None if gain is None else eps,
        tile.rows, tile.outputs, tile.inputs, tile.prefetched, **epilogue, **launch,
        num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=False,
    )  # fmt: skip
