"""`look_up` and `accept`, with a program for each row. Both are ordinary launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphsafe.kernels import sampling
from graphsafe.kernels.drafts import MAX_DRAFTS
from graphsafe.kernels.gpu.plan import ADJUSTED, COUNT, FIRST, NO_TOKEN, SAMPLES, SLOT, WORDS, start_of

_GENERATED = tl.constexpr(sampling.GENERATED)
_LONGEST_ROW = tl.constexpr(MAX_DRAFTS + 1)
_SWEEP = 2048


@triton.jit(do_not_specialize=["width"])
def _look_up(
    rows: tl.tensor,
    lengths: tl.tensor,
    history: tl.tensor,
    width: tl.tensor,
    SHORTEST: tl.constexpr,
    LONGEST: tl.constexpr,
    SWEEP: tl.constexpr,
) -> None:
    row = rows + tl.program_id(0) * WORDS
    count, last = tl.load(row + COUNT), start_of(row, lengths)
    if count < 2:
        return
    tokens = history + tl.load(row + SLOT).to(tl.int64) * width
    best = tl.zeros([SWEEP], tl.int64)  # A match's size, and below that the position after it.
    for start in range(0, last, SWEEP):
        ends = start + tl.arange(0, SWEEP)
        matches, sizes = ends < last, tl.zeros([SWEEP], tl.int64)
        for back in tl.static_range(LONGEST):
            wanted = tl.load(tokens + last - back, mask=last >= back, other=-1)
            matches &= tl.load(tokens + ends - back, mask=(ends < last) & (ends >= back), other=-2) == wanted
            sizes += matches.to(tl.int64)
        best = tl.maximum(best, tl.where(sizes >= SHORTEST, (sizes << 32) + ends + 1, 0))
    found = tl.max(best).to(tl.int32)
    source, offsets = tl.where(found > 0, found, last), tl.arange(0, _LONGEST_ROW)
    drafts = tl.load(tokens + source + offsets % (last + 1 - source))
    tl.store(tokens + last + 1 + offsets, drafts, mask=offsets < count - 1)


@triton.jit(do_not_specialize=["width", "vocabulary"])
def _accept(
    chosen: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    fences: tl.tensor,
    lengths: tl.tensor,
    history: tl.tensor,
    occurrences: tl.tensor,
    tokens: tl.tensor,
    kept: tl.tensor,
    width: tl.tensor,
    vocabulary: tl.tensor,
) -> None:
    row, offsets = rows + tl.program_id(0) * WORDS, tl.arange(0, _LONGEST_ROW)
    slot, first, count = tl.load(row + SLOT).to(tl.int64), tl.load(row + FIRST), tl.load(row + COUNT)
    start = tl.load(positions + first, mask=count > 0, other=0)
    following = history + slot * width + start + 1 + offsets
    own = tl.load(chosen + first + offsets, mask=offsets < count, other=NO_TOKEN)
    drafts = tl.load(following, mask=offsets < count - 1, other=-2)
    leading = tl.load(history + slot * width + start, mask=count > 0, other=0)
    fenced = tl.load(fences + drafts, mask=offsets < count - 1, other=0) + tl.load(fences + leading)
    size = tl.minimum(tl.min(tl.where((own == drafts) & (fenced == 0), _LONGEST_ROW, offsets)) + 1, count)
    stands = (offsets < size) & (tl.load(row + SAMPLES) != 0)
    tl.store(kept + tl.program_id(0), size)
    tl.store(lengths + slot, start + size, mask=count > 0)
    tl.store(tokens + first + offsets, own, mask=stands)
    valid = tl.maximum(own, 0)  # The code for logits that gave no token is negative.
    tl.store(following, valid, mask=stands)
    counted = stands & (tl.load(row + ADJUSTED) != 0)
    tl.atomic_add(occurrences + slot * vocabulary + valid, _GENERATED, mask=counted, sem="relaxed")


def look_up(rows: Tensor, lengths: Tensor, history: Tensor, shortest: int, longest: int) -> None:
    _look_up[(len(rows),)](rows, lengths, history, history.shape[1], shortest, longest, _SWEEP, num_warps=16)


def accept(
    chosen: Tensor,
    rows: Tensor,
    positions: Tensor,
    fences: Tensor,
    lengths: Tensor,
    history: Tensor,
    occurrences: Tensor,
) -> tuple[Tensor, Tensor]:
    outputs = torch.full_like(chosen, NO_TOKEN.value), rows.new_empty(len(rows))
    _accept[(len(rows),)](
        chosen, rows, positions, fences, lengths, history, occurrences, *outputs,
        history.shape[1], occurrences.shape[1], num_warps=1,
    )  # fmt: skip
    return outputs
