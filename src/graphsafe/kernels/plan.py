"""The table in which the host describes a step, and the operator that expands it to tokens."""

from enum import IntEnum

import torch
from torch import Tensor

from graphsafe.kernels.registry import operator

FROM_DEVICE = -1  # As a start, depth or token: the host does not know it yet, and the row's slot does.
NO_TOKEN = -1  # As a result.
NOT_FINITE, ALL_BANNED = -3, -4  # In place of a token, for logits that give none.


class Column(IntEnum):
    """The int32 words of one row. A padding row is all zeros, except for FIRST."""

    SLOT = 0
    START = 1  # The position of the row's first token.
    FIRST = 2  # The index of that token in the step.
    COUNT = 3
    SAMPLES = 4
    AHEAD = 5  # Added to START, for drafts that lie past the slot's length.
    DEPTH = 6  # The loops that its tokens have been through, in a looped model.
    PROMPT_LENGTH = 7
    TOP_K = 8  # 0 for no limit.
    ADJUSTED = 9  # Whether the slot's bias and occurrences are in use.
    SEED_LOW = 10
    SEED_HIGH = 11
    # The rest hold the bits of a float32.
    TEMPERATURE = 12
    TOP_P = 13
    MIN_P = 14
    REPETITION = 15
    FREQUENCY = 16
    PRESENCE = 17


@operator(writes=("lengths",))
def expand_plan(
    rows: Tensor, staged_tokens: Tensor, lengths: Tensor, history: Tensor, advance: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the step in int32 vectors, and with `advance`, move each slot's length past its row.

    history: [slots, width], a ring that holds the token of position p in entry p % width.
    By token: ids, positions, slots, spans (the greater of the prompt's length and position + 1) and rows.
    By row: where each starts, with the total at the end, and its last token. Padding tokens are all zeros.
    """
    ids, positions, slots, spans, owners = (torch.zeros_like(staged_tokens) for _ in range(5))
    for index, row in enumerate(rows.tolist()):
        slot, start, first, count = row[: Column.SAMPLES]
        if not count:
            continue
        start = (int(lengths[slot]) if start == FROM_DEVICE else start) + row[Column.AHEAD]
        own = slice(first, first + count)
        positions[own] = torch.arange(start, start + count)
        remembered = history[slot, positions[own] % history.shape[1]]
        ids[own] = torch.where(staged_tokens[own] == FROM_DEVICE, remembered, staged_tokens[own])
        slots[own], owners[own] = slot, index
        spans[own] = (positions[own] + 1).clamp(min=row[Column.PROMPT_LENGTH])
        if advance:
            lengths[slot] = start + count
    ends = rows[:, Column.FIRST] + rows[:, Column.COUNT]
    return (
        ids,
        positions,
        slots,
        spans,
        owners,
        torch.cat([rows[:, Column.FIRST], ends[-1:]]),
        (ends - 1).clamp(min=0),
    )
