"""`route` and `mix_experts`: choose the kernels and their settings from the shapes."""

from collections.abc import Iterator
from functools import partial

import triton
from torch import Tensor

from graphsafe.kernels.gpu.expert_groups import add_shares, multiply_groups
from graphsafe.kernels.gpu.expert_vectors import experts_down, experts_up
from graphsafe.kernels.gpu.fitting import Launch, run_first_that_fits
from graphsafe.kernels.gpu.launch import MIN_DOT, dependent
from graphsafe.kernels.gpu.norms import normed
from graphsafe.kernels.gpu.routing import choose_experts, sort_pairs
from graphsafe.kernels.gpu.tilings import expert_tile

_Matrix = tuple[Tensor, Tensor | None, Tensor | None]  # Weight, scales and bias.
# With this many experts for each pair, few pairs share one, and grouping them gains nothing. Packed weights
# reach the matrix units slowly, so they wait longer.
_SPARSE, _PACKED_SPARSE = 8, 4
# The weights that a matrix-vector program holds in registers, and how many columns make a tile.
_UP_BYTES, _DOWN_BYTES, _TILE_COLUMNS, _MOST_ROWS = 32 << 10, 64 << 10, 1024, 32
_BLOCK = 1024


def route(
    logits: Tensor, slots: Tensor, loads: Tensor, top_k: int, renormalize: bool
) -> tuple[Tensor, Tensor]:
    tokens, count = logits.shape
    experts, shares = slots.new_empty(tokens, top_k), logits.new_empty(tokens, top_k)
    choose_experts[(tokens,)](
        experts, shares, logits, slots, loads, count, top_k, triton.next_power_of_2(count),
        triton.next_power_of_2(top_k), renormalize, **dependent(logits.device), num_warps=1,
    )  # fmt: skip
    return experts, shares


def mix_experts(
    stream: Tensor,
    experts: Tensor,
    shares: Tensor,
    gain: Tensor,
    up: Tensor,
    up_scales: Tensor | None,
    up_bias: Tensor | None,
    down: Tensor,
    down_scales: Tensor | None,
    down_bias: Tensor | None,
    eps: float,
    activation: str,
    alpha: float,
    limit: float,
    accumulate: bool,
    deterministic: bool,
) -> None:
    spread = _SPARSE if up_scales is None else _PACKED_SPARSE
    sparse = len(stream) == 1 or experts.numel() * spread <= len(up)
    mix = _as_vectors if sparse and not deterministic else partial(_in_tiles, grouped=not sparse)
    inner = stream.new_empty(experts.numel(), up.shape[1] // 2)
    matrices = (up, up_scales, up_bias), (down, down_scales, down_bias)
    mix(stream, inner, experts, shares, gain, eps, *matrices, (activation, alpha, limit), accumulate)


def _as_vectors(
    stream: Tensor,
    inner: Tensor,
    experts: Tensor,
    shares: Tensor,
    gain: Tensor,
    eps: float,
    up: _Matrix,
    down: _Matrix,
    gating: tuple[str, float, float],
    accumulate: bool,
) -> None:
    (tokens, top_k), hidden, width = experts.shape, stream.shape[1], inner.shape[1]
    launch = dependent(stream.device)
    block_outputs, block_inputs = _tile(_UP_BYTES // 2, up[0], hidden)
    experts_up[triton.cdiv(width, block_outputs), len(inner)](
        inner, stream, gain, experts, *up, eps, *gating,
        top_k, width, hidden, block_outputs, block_inputs, **launch,
    )  # fmt: skip
    block_outputs, block_inputs = _tile(_DOWN_BYTES // top_k, down[0], width)
    experts_down[triton.cdiv(hidden, block_outputs), tokens](
        stream, inner, experts, shares, *down,
        top_k, hidden, width, block_outputs, block_inputs, accumulate, **launch,
    )  # fmt: skip


def _tile(most_bytes: int, weight: Tensor, inputs: int) -> tuple[int, int]:
    rows = min(max(1, most_bytes // (weight.shape[2] * weight.itemsize)), _MOST_ROWS)
    return 1 << rows.bit_length() - 1, min(_TILE_COLUMNS, max(MIN_DOT, triton.next_power_of_2(inputs)))


def _in_tiles(
    stream: Tensor,
    inner: Tensor,
    experts: Tensor,
    shares: Tensor,
    gain: Tensor,
    eps: float,
    up: _Matrix,
    down: _Matrix,
    gating: tuple[str, float, float],
    accumulate: bool,
    *,
    grouped: bool,
) -> None:
    (tokens, top_k), hidden, launch = experts.shape, stream.shape[1], dependent(stream.device)
    pairs, count = len(inner), len(up[0])
    order = counts = None
    if grouped:
        order, counts = experts.new_empty(pairs), experts.new_empty(count)
        sort_pairs[(count,)](order, counts, experts, pairs, _BLOCK, **launch)
    # An early start crowds programs onto the processors that have room, and unpacking needs all of them.
    own_launch = launch if up[1] is None else {**launch, "launch_pdl": False}

    def products(
        out: Tensor, x: Tensor, matrix: _Matrix, *activation: str | float | None
    ) -> Iterator[Launch]:
        for tile in expert_tile(pairs, count, x, grouped).and_smaller():
            # Each expert may leave one partly filled.
            tiles = pairs // tile.rows + min(count, pairs) if grouped else pairs
            yield Launch(
                multiply_groups, (tiles * triton.cdiv(matrix[0].shape[1], tile.outputs),),
                out, x, order, counts, experts, *matrix, *activation, pairs // len(x), count, out.shape[1],
                x.shape[1], triton.next_power_of_2(count), tile.rows, tile.outputs, tile.inputs, **own_launch,
                num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=False,
            )  # fmt: skip

    made = stream.new_empty(pairs, hidden)
    run_first_that_fits(products(inner, normed(stream, gain, eps), up, *gating))
    run_first_that_fits(products(made, inner, down, None, None, None))
    add_shares[tokens, triton.cdiv(hidden, _BLOCK)](
        stream, made, experts, shares, top_k, hidden, _BLOCK, accumulate, **launch
    )
