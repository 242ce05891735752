"""`expand_plan`: a program for each row, and one more for the padding tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphsafe.kernels import plan
from graphsafe.kernels.plan import Column

WORDS = tl.constexpr(len(Column))
SLOT = tl.constexpr(Column.SLOT.value)
_START = tl.constexpr(Column.START.value)
FIRST = tl.constexpr(Column.FIRST.value)
COUNT = tl.constexpr(Column.COUNT.value)
SAMPLES = tl.constexpr(Column.SAMPLES.value)
AHEAD = tl.constexpr(Column.AHEAD.value)
PROMPT_LENGTH = tl.constexpr(Column.PROMPT_LENGTH.value)
ADJUSTED = tl.constexpr(Column.ADJUSTED.value)
FROM_DEVICE = tl.constexpr(plan.FROM_DEVICE)
NO_TOKEN = tl.constexpr(plan.NO_TOKEN)
_BLOCK = tl.constexpr(256)


@triton.jit
def start_of(row: tl.tensor, lengths: tl.tensor) -> tl.tensor:
    start = tl.load(row + _START)
    return tl.where(start == FROM_DEVICE, tl.load(lengths + tl.load(row + SLOT)), start)


@triton.jit(do_not_specialize=["tokens", "width"])
def _expand(
    rows: tl.tensor,
    staged_tokens: tl.tensor,
    lengths: tl.tensor,
    history: tl.tensor,
    ids: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    spans: tl.tensor,
    owners: tl.tensor,
    row_starts: tl.tensor,
    last_indices: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    ADVANCE: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    real = index < tl.num_programs(0) - 1
    row = rows + tl.where(real, index, index - 1) * WORDS
    slot, start = tl.load(row + SLOT), start_of(row, lengths) + tl.load(row + AHEAD)
    first, count = tl.load(row + FIRST), tl.load(row + COUNT)
    prompt_length, ring = tl.load(row + PROMPT_LENGTH), history + slot.to(tl.int64) * width
    first, count = tl.where(real, first, first + count), tl.where(real, count, tokens - first - count)
    for done in range(0, count, _BLOCK):
        offsets = done + tl.arange(0, _BLOCK)
        at, live = first + offsets, offsets < count
        staged = tl.load(staged_tokens + at, mask=live, other=0)
        remembered = tl.load(ring + (start + offsets) % width, mask=live, other=0)
        tl.store(ids + at, tl.where(real, tl.where(staged == FROM_DEVICE, remembered, staged), 0), mask=live)
        tl.store(positions + at, tl.where(real, start + offsets, 0), mask=live)
        tl.store(slots + at, tl.where(real, slot, 0), mask=live)
        tl.store(spans + at, tl.where(real, tl.maximum(start + offsets + 1, prompt_length), 0), mask=live)
        tl.store(owners + at, tl.where(real, index, 0), mask=live)
    tl.store(row_starts + index, first)
    tl.store(last_indices + index, tl.maximum(first + count - 1, 0), mask=real)
    if ADVANCE:
        tl.debug_barrier()  # Every warp has read the old length.
        tl.store(lengths + slot, start + count, mask=real & (count > 0))


def expand_plan(
    rows: Tensor, staged_tokens: Tensor, lengths: Tensor, history: Tensor, advance: bool
) -> tuple[Tensor, ...]:
    by_token = (torch.empty_like(staged_tokens) for _ in range(5))
    outputs = *by_token, rows.new_empty(len(rows) + 1), rows.new_empty(len(rows))
    sizes = len(staged_tokens), history.shape[1]
    _expand[(len(rows) + 1,)](rows, staged_tokens, lengths, history, *outputs, *sizes, advance)
    return outputs
