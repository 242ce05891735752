"""Mamba-2 for rows of any length: one kernel convolves, and a second scans each row in chunks."""

import triton
import triton.language as tl

from graphsafe.kernels.gpu.activations import activate, step_size
from graphsafe.kernels.gpu.launch import let_next_start, wait_for_previous
from graphsafe.kernels.gpu.tiles import find_tile


@triton.jit(do_not_specialize=["rows"])
def convolve_tiles(
    mixed: tl.tensor,
    inputs: tl.tensor,
    history: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    row_starts: tl.tensor,
    rows: tl.tensor,
    kept: tl.tensor,
    taps: tl.tensor,
    tap_bias: tl.tensor,
    TENTATIVE: tl.constexpr,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Only a row's first tile reads the ring, so that tile also leaves the row's last tokens there."""
    tl.static_assert(TAPS <= TILE_TOKENS)
    let_next_start(DEPENDENT)
    wait_for_previous(DEPENDENT)
    first_token, row, row_start, row_end = find_tile(row_starts, rows, tl.program_id(0), TILE_TOKENS)
    if kept is not None:
        row_end = row_start + tl.load(kept + row)
    if first_token >= row_end:
        return

    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    lanes, wide = tl.arange(0, TILE_TOKENS)[:, None], channels < CHANNELS
    count, first_position = row_end - row_start, tl.load(positions + row_start)
    ring = history + tl.load(slots + row_start).to(tl.int64) * TAPS * CHANNELS + channels
    inputs += row_start.to(tl.int64) * STRIDE + channels
    offsets = first_token - row_start + lanes
    live = (offsets < count) & wide
    total = tl.zeros([TILE_TOKENS, BLOCK], tl.float32)
    if tap_bias is not None:
        total += tl.load(tap_bias + channels, mask=wide, other=0.0).to(tl.float32)
    for back in tl.static_range(TAPS):
        source = offsets - back
        values = tl.load(inputs + source.to(tl.int64) * STRIDE, mask=live & (source >= 0), other=0.0)
        if back > 0:
            entries = ring + (first_position + source + TAPS) % TAPS * CHANNELS
            values += tl.load(entries, mask=live & (source < 0) & (first_position + source >= 0), other=0.0)
        total += values.to(tl.float32) * tl.load(taps + (TAPS - 1 - back) * CHANNELS + channels, mask=wide)
    tl.store(
        mixed + (row_start + offsets).to(tl.int64) * CHANNELS + channels,
        activate(total, ACTIVATION),
        mask=live,
    )

    if (first_token == row_start) & (not TENTATIVE):
        tl.debug_barrier()  # Every warp has read the ring.
        last = count - 1 - lanes
        stays = (lanes < TAPS - 1) & (last >= 0) & wide
        tail = tl.load(inputs + last.to(tl.int64) * STRIDE, mask=stays)
        tl.store(ring + (first_position + last) % TAPS * CHANNELS, tail, mask=stays)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A state can outgrow float16, so that model multiplies in tf32, which has as many digits."""
    if tl.bfloat16 == DTYPE:
        return tl.dot(a.to(DTYPE), b.to(DTYPE), total)
    else:  # noqa: RET505 - Triton compiles what follows a return.
        precision: tl.constexpr = "ieee" if tl.float32 == DTYPE else "tf32"
        return tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision=precision)


@triton.jit
def scan_rows(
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
    CHUNK: tl.constexpr,
    GATED: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program carries part of one head's state through one row. Within a chunk, all is matrix products."""
    let_next_start(DEPENDENT)
    wait_for_previous(DEPENDENT)
    INNER: tl.constexpr = HEADS * WIDTH
    CHANNELS: tl.constexpr = INNER + 2 * GROUPS * SIZE
    STRIDE: tl.constexpr = INNER + CHANNELS + HEADS
    PARTS: tl.constexpr = (WIDTH + BLOCK_WIDTH - 1) // BLOCK_WIDTH
    DTYPE: tl.constexpr = mixed.dtype.element_ty
    head, row = tl.program_id(0) // PARTS, tl.program_id(1)
    row_start, row_end = tl.load(row_starts + row), tl.load(row_starts + row + 1)
    if kept is not None:
        row_end = row_start + tl.load(kept + row)
    if row_start == row_end:
        return

    lanes = tl.program_id(0) % PARTS * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)[None, :]
    cells, order = tl.arange(0, BLOCK_SIZE), tl.arange(0, CHUNK)
    x_at, b_at = head * WIDTH + lanes, INNER + head // (HEADS // GROUPS) * SIZE + cells[None, :]
    tile = state + (tl.load(slots + row_start).to(tl.int64) * INNER + x_at) * SIZE + cells[:, None]
    tile_live = (lanes < WIDTH) & (cells[:, None] < SIZE)
    carried = tl.load(tile, mask=tile_live & (tl.load(positions + row_start) > 0), other=0.0)
    bias, rate, skipped = tl.load(step_bias + head), -tl.exp(tl.load(log_rate + head)), tl.load(skip + head)
    first_steps = projected + (row_start + order).to(tl.int64) * STRIDE + INNER + CHANNELS + head
    raw_steps = tl.load(first_steps, mask=row_start + order < row_end, other=0.0)
    for start in range(row_start, row_end, CHUNK):
        tokens, real = (start + order).to(tl.int64), start + order < row_end
        own, convolved = projected + tokens * STRIDE, mixed + tokens[:, None] * CHANNELS
        x_live, live = real[:, None] & (lanes < WIDTH), real[:, None] & (cells[None, :] < SIZE)
        x = tl.load(convolved + x_at, mask=x_live, other=0.0)
        b = tl.load(convolved + b_at, mask=live, other=0.0)
        c = tl.load(convolved + b_at + GROUPS * SIZE, mask=live, other=0.0)
        steps = tl.where(real, step_size(raw_steps.to(tl.float32) + bias, LEAST_STEP, MOST_STEP), 0.0)
        # The compiler prefetches only what feeds a product, so the next chunk's steps are fetched here.
        later = own + CHUNK * STRIDE + INNER + CHANNELS + head
        raw_steps = tl.load(later, mask=start + CHUNK + order < row_end, other=0.0)
        if GATED:
            gate = tl.load(own[:, None] + x_at, mask=x_live, other=0.0)
        faded = tl.cumsum(steps, 0) * rate  # The log of what is left of the state that the chunk began with.
        whole = tl.min(faded)

        between = tl.where(order[:, None] >= order[None, :], tl.exp(faded[:, None] - faded[None, :]), 0.0)
        weights = _dot(c, tl.trans(b), None, DTYPE) * between * steps[None, :]
        y = _dot(c, carried, None, DTYPE) * tl.exp(faded)[:, None] + skipped * x.to(tl.float32)
        y = _dot(weights, x, y, DTYPE)
        if GATED:
            y *= activate(gate.to(tl.float32), "silu")
        tl.store(out + tokens[:, None] * INNER + x_at, y, mask=x_live)
        lasting = x.to(tl.float32) * (steps * tl.exp(whole - faded))[:, None]
        carried = _dot(tl.trans(b), lasting, carried * tl.exp(whole), DTYPE)
    if not TENTATIVE:
        tl.store(tile, carried, mask=tile_live)
