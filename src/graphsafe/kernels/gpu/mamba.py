"""`recur`: chooses the kernels and their settings from the shapes and the device."""

import torch
import triton
from torch import Tensor

from graphsafe.kernels.gpu.fitting import Launch, halvings, run_first_that_fits
from graphsafe.kernels.gpu.launch import MIN_DOT, dependent, processors
from graphsafe.kernels.gpu.mamba_scan import convolve_tiles, scan_rows
from graphsafe.kernels.gpu.mamba_steps import scan_tokens
from graphsafe.kernels.gpu.mamba_update import update_one_token
from graphsafe.kernels.gpu.tiles import most_tiles

_UPDATE_VALUES, _SCAN_VALUES, _STEP_VALUES = 2048, 4096, 512  # Of the state, for one program.
_MAX_CHUNK, _CHUNK_VALUES = 64, 8192
_SCAN_STAGES = 2  # Never 1: ptxas 12.8 then computes a wrong shared-memory address for the transposed B.
_CONV_TOKENS, _CONV_CHANNELS = 16, 128  # A row's first tile must hold every token that reads the ring.


def recur(
    projected: Tensor,
    history: Tensor,
    state: Tensor,
    slots: Tensor,
    positions: Tensor,
    row_starts: Tensor,
    taps: Tensor,
    tap_bias: Tensor | None,
    step_bias: Tensor,
    log_rate: Tensor,
    skip: Tensor,
    activation: str,
    least_step: float,
    most_step: float,
    gated: bool,
    dtype: torch.dtype,
    decode: bool,
    deterministic: bool,
    tentative: bool,
    kept: Tensor | None,
) -> Tensor:
    (_, heads, width, size), (tokens, stride) = state.shape, projected.shape
    rows, inner, channels = len(row_starts) - 1, heads * width, taps.shape[1]
    block_size = max(MIN_DOT, triton.next_power_of_2(size))
    launch = dependent(projected.device)
    conv = {"TAPS": len(taps), "ACTIVATION": activation}
    ssm = {"HEADS": heads, "WIDTH": width, "SIZE": size, "GROUPS": (channels - inner) // (2 * size)}
    ssm |= {"BLOCK_SIZE": block_size, "GATED": gated}
    by_head = step_bias, log_rate, skip, least_step, min(most_step, torch.finfo(torch.float32).max)

    if decode and not deterministic:
        out = projected.new_empty(tokens, inner, dtype=dtype)
        block_width = min(triton.next_power_of_2(width), _UPDATE_VALUES // block_size)
        update_one_token[heads * triton.cdiv(width, block_width), tokens](
            out, projected, history, state, slots, positions, taps, tap_bias, *by_head,
            **conv, **ssm, **launch, BLOCK_WIDTH=block_width,
        )  # fmt: skip
        return out

    out, mixed = projected.new_zeros(tokens, inner, dtype=dtype), projected.new_empty(tokens, channels)
    convolve_tiles[most_tiles(tokens, rows, _CONV_TOKENS), triton.cdiv(channels, _CONV_CHANNELS)](
        mixed, projected[:, inner:], history, slots, positions, row_starts, rows, kept, taps, tap_bias,
        tentative, **conv, **launch, STRIDE=stride, CHANNELS=channels, TILE_TOKENS=_CONV_TOKENS,
        BLOCK=_CONV_CHANNELS, enable_fp_fusion=not deterministic,
    )  # fmt: skip
    rest = out, projected, mixed, state, slots, positions, row_starts, kept, *by_head, tentative
    if deterministic:
        block_width = min(triton.next_power_of_2(width), _STEP_VALUES // block_size)
        scan_tokens[heads * triton.cdiv(width, block_width), rows](
            *rest, **ssm, **launch, BLOCK_WIDTH=block_width, num_warps=1, enable_fp_fusion=False
        )
        return out
    few = rows * heads < processors(projected.device)  # Then each head is cut finer, to fill the device.
    widest = MIN_DOT if few else min(triton.next_power_of_2(width), _SCAN_VALUES // block_size)
    longest = min(_MAX_CHUNK, _CHUNK_VALUES // block_size) if projected.dtype == torch.bfloat16 else MIN_DOT
    run_first_that_fits(
        Launch(
            scan_rows, (heads * triton.cdiv(width, block_width), rows),
            *rest, **ssm, **launch, BLOCK_WIDTH=block_width, CHUNK=chunk, num_stages=_SCAN_STAGES,
        )
        for chunk, block_width in halvings((longest, max(MIN_DOT, widest)), (MIN_DOT, MIN_DOT))
    )  # fmt: skip
    return out
