"""Mamba-2's scan a token at a time. It is slower than by chunks, and rounds alike wherever a row is cut."""

import triton
import triton.language as tl

from graphsafe.kernels.gpu.activations import activate, step_size
from graphsafe.kernels.gpu.launch import let_next_start, wait_for_previous

_FETCHED_AT_ONCE = tl.constexpr(8)


@triton.jit
def scan_tokens(
    out: tl.tensor,
    projected: tl.tensor,
    mixed: tl.tensor,
    state: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    row_starts: tl.tensor,
    kept: tl.tensor,
    step_bias: tl.tensor,
    log_rate: tl.tensor,
    skip: tl.tensor,
    LEAST_STEP: tl.constexpr,
    MOST_STEP: tl.constexpr,
    TENTATIVE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    GATED: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    let_next_start(DEPENDENT)
    wait_for_previous(DEPENDENT)
    INNER: tl.constexpr = HEADS * WIDTH
    CHANNELS: tl.constexpr = INNER + 2 * GROUPS * SIZE
    PARTS: tl.constexpr = (WIDTH + BLOCK_WIDTH - 1) // BLOCK_WIDTH
    head, row = tl.program_id(0) // PARTS, tl.program_id(1)
    first = tl.load(row_starts + row)
    count = tl.load(row_starts + row + 1) - first if kept is None else tl.load(kept + row)
    if count == 0:
        return

    lanes = tl.program_id(0) % PARTS * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)[:, None]
    cells = tl.arange(0, BLOCK_SIZE)[None, :]
    x_at, b_at = head * WIDTH + lanes, INNER + head // (HEADS // GROUPS) * SIZE + cells
    tile = state + (tl.load(slots + first).to(tl.int64) * INNER + x_at) * SIZE + cells
    tile_live = (lanes < WIDTH) & (cells < SIZE)
    carried = tl.load(tile, mask=tile_live & (tl.load(positions + first) > 0), other=0.0)
    bias, rate, skipped = tl.load(step_bias + head), -tl.exp(tl.load(log_rate + head)), tl.load(skip + head)
    for done in range(0, count, _FETCHED_AT_ONCE):
        fetched: tl.tuple = ()
        for offset in tl.static_range(_FETCHED_AT_ONCE):
            token = (first + tl.minimum(done + offset, count - 1)).to(tl.int64)
            own, convolved = projected + token * (INNER + CHANNELS + HEADS), mixed + token * CHANNELS
            fetched += (
                (
                    tl.load(convolved + x_at, mask=lanes < WIDTH, other=0.0),
                    tl.load(convolved + b_at, mask=cells < SIZE, other=0.0),
                    tl.load(convolved + b_at + GROUPS * SIZE, mask=cells < SIZE, other=0.0),
                    tl.load(own + INNER + CHANNELS + head),
                    tl.load(own + x_at, mask=lanes < WIDTH, other=0.0),
                ),
            )
        for offset in tl.static_range(_FETCHED_AT_ONCE):
            x, b, c, raw_step, gate = fetched[offset]
            real = done + offset < count
            step = step_size(raw_step.to(tl.float32) + bias, LEAST_STEP, MOST_STEP)
            new = carried * tl.exp(rate * step) + (x.to(tl.float32) * step) * b.to(tl.float32)
            carried = tl.where(real, new, carried)
            y = tl.sum(new * c.to(tl.float32), 1)[:, None] + skipped * x.to(tl.float32)
            if GATED:
                y *= activate(gate.to(tl.float32), "silu")
            tl.store(
                out + (first + done + offset).to(tl.int64) * INNER + x_at, y, mask=real & (lanes < WIDTH)
            )
    if not TENTATIVE:
        tl.store(tile, carried, mask=tile_live)
