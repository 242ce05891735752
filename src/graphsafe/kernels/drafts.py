"""Speculation's bookkeeping: finding drafts in a sequence's own past, and deciding which of them stand."""

import torch
from torch import Tensor

from graphsafe.kernels.plan import FROM_DEVICE, NO_TOKEN, Column
from graphsafe.kernels.registry import operator
from graphsafe.kernels.sampling import GENERATED

MAX_DRAFTS = 15  # With the token before them, they fill the smallest tile of a product.


@operator(writes=("history",))
def look_up(rows: Tensor, lengths: Tensor, history: Tensor, shortest: int, longest: int) -> None:
    """After each row's first token, write drafts for its others: what followed an earlier match of its end.

    The longest match wins, and then the latest. What follows it repeats if it is short, as does the last
    token if nothing matches.
    """
    for slot, start, _, count, *_ in rows.tolist():
        if count < 2:
            continue
        last = int(lengths[slot]) if start == FROM_DEVICE else start
        tokens, source = history[slot], last
        ends = torch.arange(last, device=history.device)
        for size in range(1, min(longest, last) + 1):
            ends = ends[ends >= size - 1]
            ends = ends[tokens[ends - size + 1] == tokens[last - size + 1]]
            if not len(ends):
                break
            if size >= shortest:
                source = int(ends[-1]) + 1
        tokens[last + 1 : last + count] = tokens[source + torch.arange(count - 1) % (last + 1 - source)]


@operator(writes=("lengths", "history", "occurrences"))
def accept(
    chosen: Tensor,
    rows: Tensor,
    positions: Tensor,
    fences: Tensor,
    lengths: Tensor,
    history: Tensor,
    occurrences: Tensor,
) -> tuple[Tensor, Tensor]:
    """Keep each row's drafts for as long as they are what was chosen, and advance its slot that far.

    A draft that `fences` marks, by its id, is not kept, nor is any after a first token that it marks.
    Returns the choices that stand, with NO_TOKEN for the rest, and by row how many of its tokens are kept.
    """
    tokens, kept = torch.full_like(chosen, NO_TOKEN), rows.new_zeros(len(rows))
    for index, row in enumerate(rows.tolist()):
        slot, _, first, count = row[: Column.SAMPLES]
        if not count:
            continue
        start, own = int(positions[first]), chosen[first : first + count]
        given = history[slot, start : start + count]
        right = (own[:-1] == given[1:]) & (fences[given[1:]] + fences[given[0]] == 0)
        kept[index] = size = 1 + int(right.cumprod(0).sum())
        lengths[slot] = start + size
        if row[Column.SAMPLES]:
            tokens[first : first + size], valid = own[:size], own[:size].clamp(min=0)
            history[slot, start + 1 : start + size + 1] = valid
            if row[Column.ADJUSTED]:
                occurrences[slot] += GENERATED * valid.bincount(minlength=occurrences.shape[1])
    return tokens, kept
