"""The table in which the host describes a step, and the operator that expands it to tokens."""

from enum import IntEnum

import torch
from torch import Tensor

from graphsafe.kernels.registry import operator

FROM_DEVICE = -1  # As a start or a token: the host does not know it yet, and the row's slot does.


class Column(IntEnum):
    """The int32 words of one row. A padding row is all zeros, except for FIRST."""

    SLOT = 0
    START = 1  # The position of the row's first token.
    FIRST = 2  # The index of that token in the step.
    COUNT = 3
    SAMPLES = 4
    PROMPT_LENGTH = 5
    TOP_K = 6  # 0 for no limit.
    ADJUSTED = 7  # Whether the slot's bias and occurrences are in use.
    SEED_LOW = 8
    SEED_HIGH = 9
    # The rest hold the bits of a float32.
    TEMPERATURE = 10
    TOP_P = 11
    MIN_P = 12
    REPETITION = 13
    FREQUENCY = 14
    PRESENCE = 15


@operator(writes=("lengths",))
def expand_plan(
    rows: Tensor, staged_tokens: Tensor, lengths: Tensor, last_tokens: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Advance each row's slot in `lengths`, and return the step in int32 vectors.

    By token: ids, positions, slots and spans (the greater of the prompt's length and position + 1).
    By row: where each starts, with the total at the end, and its last token. Padding tokens are all zeros.
    """
    ids, positions, slots, spans = (torch.zeros_like(staged_tokens) for _ in range(4))
    for row in rows.tolist():
        slot, start, first, count = row[: Column.SAMPLES]
        if not count:
            continue
        start = int(lengths[slot]) if start == FROM_DEVICE else start
        own = slice(first, first + count)
        ids[own] = torch.where(staged_tokens[own] == FROM_DEVICE, last_tokens[slot], staged_tokens[own])
        positions[own] = torch.arange(start, start + count)
        slots[own] = slot
        spans[own] = (positions[own] + 1).clamp(min=row[Column.PROMPT_LENGTH])
        lengths[slot] = start + count
    ends = rows[:, Column.FIRST] + rows[:, Column.COUNT]
    return (
        ids,
        positions,
        slots,
        spans,
        torch.cat([rows[:, Column.FIRST], ends[-1:]]),
        (ends - 1).clamp(min=0),
    )
