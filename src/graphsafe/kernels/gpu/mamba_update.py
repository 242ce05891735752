"""Mamba-2 for rows of one token: the convolution, the state's update and the gate, in a single kernel."""

import triton
import triton.language as tl

from graphsafe.kernels.gpu.activations import activate, step_size
from graphsafe.kernels.gpu.launch import let_next_start, wait_for_previous


@triton.jit
def _convolve_history(
    ring: tl.tensor,
    taps: tl.tensor,
    tap_bias: tl.tensor,
    position: tl.tensor,
    channels: tl.tensor,
    live: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The convolution without the new token, and the tap that will multiply that token."""
    total = tl.zeros(channels.shape, tl.float32)
    if tap_bias is not None:
        total += tl.load(tap_bias + channels, mask=live, other=0.0).to(tl.float32)
    for back in tl.static_range(1, TAPS):
        entry = ring + (position + TAPS - back) % TAPS * CHANNELS
        earlier = tl.load(entry + channels, mask=live & (position >= back), other=0.0).to(tl.float32)
        total += earlier * tl.load(taps + (TAPS - 1 - back) * CHANNELS + channels, mask=live, other=0.0)
    return total, tl.load(taps + (TAPS - 1) * CHANNELS + channels, mask=live, other=0.0).to(tl.float32)


@triton.jit
def update_one_token(
    out: tl.tensor,
    projected: tl.tensor,
    history: tl.tensor,
    state: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    taps: tl.tensor,
    tap_bias: tl.tensor,
    step_bias: tl.tensor,
    log_rate: tl.tensor,
    skip: tl.tensor,
    LEAST_STEP: tl.constexpr,
    MOST_STEP: tl.constexpr,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    GATED: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Every program of a group convolves B and C for itself.

    One of them stores the new token meanwhile, in the one entry of the ring that none of them reads.
    """
    INNER: tl.constexpr = HEADS * WIDTH
    CHANNELS: tl.constexpr = INNER + 2 * GROUPS * SIZE
    PARTS: tl.constexpr = (WIDTH + BLOCK_WIDTH - 1) // BLOCK_WIDTH
    head, row = tl.program_id(0) // PARTS, tl.program_id(1).to(tl.int64)
    slot, position = tl.load(slots + row).to(tl.int64), tl.load(positions + row)
    lanes, cells = (
        tl.program_id(0) % PARTS * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH),
        tl.arange(0, BLOCK_SIZE),
    )
    x_live, live = (lanes < WIDTH) & (slot != 0), (cells < SIZE) & (slot != 0)
    x_at, b_at = head * WIDTH + lanes, INNER + head // (HEADS // GROUPS) * SIZE + cells
    c_at = b_at + GROUPS * SIZE

    # Earlier steps wrote all this, so it arrives while the projection still runs.
    tile, tile_live = (
        state + (slot * INNER + x_at[:, None]) * SIZE + cells[None, :],
        x_live[:, None] & live[None, :],
    )
    old = tl.load(tile, mask=tile_live & (position > 0), other=0.0, eviction_policy="evict_first")
    ring = history + slot * TAPS * CHANNELS
    x_before, x_tap = _convolve_history(ring, taps, tap_bias, position, x_at, x_live, CHANNELS, TAPS)
    b_before, b_tap = _convolve_history(ring, taps, tap_bias, position, b_at, live, CHANNELS, TAPS)
    c_before, c_tap = _convolve_history(ring, taps, tap_bias, position, c_at, live, CHANNELS, TAPS)
    bias, rate, skipped = tl.load(step_bias + head), -tl.exp(tl.load(log_rate + head)), tl.load(skip + head)
    wait_for_previous(DEPENDENT)
    let_next_start(DEPENDENT)

    token = projected + row * (INNER + CHANNELS + HEADS)
    new_x = tl.load(token + INNER + x_at, mask=x_live, other=0.0)
    new_b = tl.load(token + INNER + b_at, mask=live, other=0.0)
    new_c = tl.load(token + INNER + c_at, mask=live, other=0.0)
    gate = tl.load(token + x_at, mask=x_live, other=0.0).to(tl.float32)
    step = step_size(tl.load(token + INNER + CHANNELS + head).to(tl.float32) + bias, LEAST_STEP, MOST_STEP)
    x = activate(x_before + x_tap * new_x, ACTIVATION)
    b = activate(b_before + b_tap * new_b, ACTIVATION)
    c = activate(c_before + c_tap * new_c, ACTIVATION)
    new = old * tl.exp(rate * step) + (x * step)[:, None] * b[None, :]
    y = tl.sum(new * c[None, :], 1) + skipped * x
    if GATED:
        y *= activate(gate, "silu")
    tl.store(out + row * INNER + x_at, tl.where(slot != 0, y, 0.0), mask=lanes < WIDTH)
    tl.store(tile, new, mask=tile_live)
    entry = ring + position % TAPS * CHANNELS
    tl.store(entry + x_at, new_x, mask=x_live)
    if tl.program_id(0) % (PARTS * HEADS // GROUPS) == 0:
        tl.store(entry + b_at, new_b, mask=live)
        tl.store(entry + c_at, new_c, mask=live)
