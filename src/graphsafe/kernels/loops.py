"""What a looped model decides on the device: which rows are ready for a stage, and when a token exits.

A slot's `progress` is its token's depth, or BETWEEN tokens, or EXITED less the depth at which it left. It
counts only for rows whose DEPTH is FROM_DEVICE; the host keeps track of all others.
"""

from enum import IntEnum

import torch
from torch import Tensor
from torch.nn import functional

from graphsafe.kernels.plan import FROM_DEVICE, Column
from graphsafe.kernels.registry import operator

BETWEEN, EXITED = -1, -2


class Rule(IntEnum):
    """The float32 words of a slot: its request's rule for exits, and the one number that a rule carries."""

    MIN_LOOPS = 0
    MAX_LOOPS = 1
    THRESHOLD = 2  # NaN for no early exit.
    SURVIVAL = 3


@operator(writes=("progress",))
def keep_ready(rows: Tensor, progress: Tensor, least: int, most: int, then: int | None) -> Tensor:
    """The rows, with each whose progress is outside these bounds made a padding token at depth 0.

    The slots of the others go on to `then`, if it is given.
    """
    ready = rows.clone()
    for row in ready[:, : Column.PROMPT_LENGTH]:
        if row[Column.DEPTH] != FROM_DEVICE:
            continue
        if not least <= progress[row[Column.SLOT]] <= most:
            row[: Column.FIRST], row[Column.SAMPLES :] = 0, 0
        elif then is not None:
            progress[row[Column.SLOT]] = then
    return ready


@operator(writes=())
def locate(
    rows: Tensor,
    owners: Tensor,
    slots: Tensor,
    positions: Tensor,
    page_table: Tensor,
    progress: Tensor,
    page: int,
) -> tuple[Tensor, Tensor]:
    """By token: its index among all the pages' tokens (int64), and its depth."""
    cells = page_table[slots, positions // page].long() * page + positions % page
    depths = rows[owners, Column.DEPTH]
    return cells, torch.where(depths == FROM_DEVICE, progress[slots], depths).clamp(min=0) * (slots != 0)


@operator(writes=("latents", "exits", "progress", "rules"))
def close_loop(
    stream: Tensor,
    gain: Tensor | None,
    eps: float,
    gate: Tensor | None,
    gate_bias: Tensor | None,
    latents: Tensor,
    rows: Tensor,
    owners: Tensor,
    slots: Tensor,
    positions: Tensor,
    cells: Tensor,
    depths: Tensor,
    exits: Tensor,
    progress: Tensor,
    rules: Tensor,
) -> None:
    """Norm the stream if there is a gain, and make it the start of each live token's row of `latents`.

    A token whose DEPTH is FROM_DEVICE then goes on or exits, which `exits` records. It may leave early once
    the gate's hazards add up to the threshold or, with no gate, once its relative change is below that.
    """
    if gain is not None:
        stream = functional.rms_norm(stream.float(), gain.shape, gain.float(), eps).to(stream.dtype)
    states = latents[:, : stream.shape[1]]
    live = (slots != 0) & (depths <= exits[slots, positions])
    for token in (live & (rows[owners, Column.DEPTH] == FROM_DEVICE)).nonzero().flatten().tolist():
        slot, depth, new = int(slots[token]), int(depths[token]), stream[token].float()
        rule = rules[slot]
        if gate is not None and gate_bias is not None:
            hazard = torch.sigmoid(gate.flatten().float() @ new + gate_bias[0])
            rule[Rule.SURVIVAL] = (rule[Rule.SURVIVAL] if depth else 1) * (1 - hazard)
            settled = 1 - rule[Rule.SURVIVAL] >= rule[Rule.THRESHOLD]
        else:
            settled = (new - states[cells[token]]).norm() / new.norm() < rule[Rule.THRESHOLD]
        if depth + 1 >= rule[Rule.MIN_LOOPS if settled else Rule.MAX_LOOPS]:
            progress[slot], exits[slot, positions[token]] = EXITED - depth, depth
        else:
            progress[slot] = depth + 1
    states[cells[live]] = stream[live]
