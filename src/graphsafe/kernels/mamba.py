"""The part of a Mamba-2 layer between its projections: a causal convolution, the scan and the gate."""

import torch
from torch import Tensor
from torch.nn import functional

from graphsafe.kernels.alone import each_token
from graphsafe.kernels.linear import ACTIVATIONS
from graphsafe.kernels.registry import operator

_CHUNK = 64
_EARLY = ("history", "state", "slots", "positions", "taps", "tap_bias", "step_bias", "log_rate", "skip")


@operator(writes=("history", "state"), early_reads=_EARLY)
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
    """Advance each row's slot by its tokens, and return [tokens, heads * width], with zeros for padding.

    Nothing before position 0 is read, so a row that begins there starts from zeros, whatever its slot holds.

    projected: for each token, the gate, then the convolution's channels (x, B and C), then a step a head.
    history: [slots, taps, channels], a ring that holds the channels of position p in entry p % taps.
    state: float32 [slots, heads, width, size]. taps: [taps, channels], the oldest first.
    step_bias, log_rate, skip: float32 [heads], which checkpoints call dt_bias, A_log and D.
    decode: a promise that token i is the only token of row i. It goes with neither of the next two.
    tentative: leave the slots as they are. kept: by row, how many of its tokens count; the rest are padding.
    """
    _, heads, width, size = state.shape
    inner, channels = heads * width, taps.shape[1]
    rates, out = -log_rate.exp(), projected.new_zeros(len(projected), inner, dtype=dtype)

    def advance(piece: Tensor, ring: Tensor, carried: Tensor, position: int) -> Tensor:
        gates, inputs, raw_steps = piece.split_with_sizes([inner, channels, heads], 1)
        steps = functional.softplus(raw_steps + step_bias).clamp_(least_step, most_step)
        mixed = _convolve(inputs, ring, position, taps)
        mixed = ACTIVATIONS[activation](mixed if tap_bias is None else mixed + tap_bias)
        x, shared = mixed[:, :inner].view(-1, heads, width), mixed[:, inner:].view(len(piece), 2, -1, size)
        b, c = shared.repeat_interleave(heads // shared.shape[2], 2).unbind(1)
        chunks = zip(*(it.transpose(0, 1).split(_CHUNK, 1) for it in (x, b, c, steps)), strict=True)
        scanned = torch.cat([_scan_chunk(carried, rates, *it).transpose(0, 1) for it in chunks])
        y = scanned.addcmul_(x, skip[:, None]).flatten(1)
        return y * functional.silu(gates.float()) if gated else y

    token_slots, token_positions = slots.tolist(), positions.tolist()
    starts = row_starts[:-1]
    for start, end in zip(
        starts.tolist(), (row_starts[1:] if kept is None else starts + kept).tolist(), strict=True
    ):
        if end == start:
            continue
        slot, position = token_slots[start], token_positions[start]
        ring, carried = (it[slot].clone() if tentative else it[slot] for it in (history, state))
        if position == 0:
            carried.zero_()
        if deterministic:
            for offset, (token,) in enumerate(each_token(projected[start:end])):
                out[start + offset] = advance(token, ring, carried, position + offset)[0]
        else:
            out[start:end] = advance(projected[start:end], ring, carried, position)
    return out


def _convolve(inputs: Tensor, ring: Tensor, position: int, taps: Tensor) -> Tensor:
    width, count = len(taps), len(inputs)
    earlier = [
        ring[at % width] if at >= 0 else torch.zeros_like(ring[0])
        for at in range(position - width + 1, position)
    ]
    padded = torch.vstack([*earlier, inputs]).float()
    for offset in range(max(0, count - width + 1), count):
        ring[(position + offset) % width] = inputs[offset]
    total = padded[:count] * taps[0]
    for tap in range(1, width):
        total.addcmul_(padded[tap : tap + count], taps[tap])
    return total


def _scan_chunk(state: Tensor, rates: Tensor, x: Tensor, b: Tensor, c: Tensor, steps: Tensor) -> Tensor:
    """`state = exp(rate * step) * state + step * outer(x, b)` and `y = state @ c`. Heads come first."""
    faded, x = (steps * rates[:, None]).cumsum(1)[:, :, None], x * steps[:, :, None]
    between = (faded - faded.mT).clamp_(max=0).exp_().tril_()
    y = (c @ b.mT * between) @ x + c @ state.mT * faded.exp()
    state.mul_(faded[:, -1:].exp()).baddbmm_(x.mT * between[:, -1:], b)
    return y
