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
_FIRST = tl.constexpr(Column.FIRST.value)
_COUNT = tl.constexpr(Column.COUNT.value)
_PROMPT_LENGTH = tl.constexpr(Column.PROMPT_LENGTH.value)
_FROM_DEVICE = tl.constexpr(plan.FROM_DEVICE)
_BLOCK = tl.constexpr(256)


@triton.jit(do_not_specialize=["tokens"])
def _expand(
    rows: tl.tensor,
    staged_tokens: tl.tensor,
    lengths: tl.tensor,
    last_tokens: tl.tensor,
    ids: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    spans: tl.tensor,
    row_starts: tl.tensor,
    last_indices: tl.tensor,
    tokens: tl.tensor,
) -> None:
    index = tl.program_id(0)
    real = index < tl.num_programs(0) - 1
    row = rows + tl.where(real, index, index - 1) * WORDS
    slot, start = tl.load(row + SLOT), tl.load(row + _START)
    first, count = tl.load(row + _FIRST), tl.load(row + _COUNT)
    prompt_length, last_token = tl.load(row + _PROMPT_LENGTH), tl.load(last_tokens + slot)
    start = tl.where(start == _FROM_DEVICE, tl.load(lengths + slot), start)
    first, count = tl.where(real, first, first + count), tl.where(real, count, tokens - first - count)
    for done in range(0, count, _BLOCK):
        offsets = done + tl.arange(0, _BLOCK)
        at, live = first + offsets, offsets < count
        staged = tl.load(staged_tokens + at, mask=live, other=0)
        tl.store(ids + at, tl.where(real, tl.where(staged == _FROM_DEVICE, last_token, staged), 0), mask=live)
        tl.store(positions + at, tl.where(real, start + offsets, 0), mask=live)
        tl.store(slots + at, tl.where(real, slot, 0), mask=live)
        tl.store(spans + at, tl.where(real, tl.maximum(start + offsets + 1, prompt_length), 0), mask=live)
    tl.store(row_starts + index, first)
    tl.store(last_indices + index, tl.maximum(first + count - 1, 0), mask=real)
    tl.debug_barrier()  # Every warp has read the old length.
    tl.store(lengths + slot, start + count, mask=real & (count > 0))


def expand_plan(
    rows: Tensor, staged_tokens: Tensor, lengths: Tensor, last_tokens: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    ids, positions, slots, spans = (torch.empty_like(staged_tokens) for _ in range(4))
    outputs = ids, positions, slots, spans, rows.new_empty(len(rows) + 1), rows.new_empty(len(rows))
    _expand[(len(rows) + 1,)](rows, staged_tokens, lengths, last_tokens, *outputs, len(staged_tokens))
    return outputs
