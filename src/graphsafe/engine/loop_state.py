"""A looped model's stages on the device, and what each slot keeps between them."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from graphsafe.cache.allocator import PAGE_TOKENS
from graphsafe.engine.limits import Limits
from graphsafe.engine.plans import Looping, Stage
from graphsafe.engine.transfers import Transfers
from graphsafe.kernels.loops import BETWEEN, EXITED, Rule, close_loop, keep_ready, locate
from graphsafe.layers.batch import Batch
from graphsafe.models.looped import Looped


class LoopState:
    def __init__(self, model: Looped, limits: Limits, device: torch.device) -> None:
        self._model, slots = model, limits.all_slots + 1
        self.progress = torch.zeros(slots, dtype=torch.int32, device=device)
        self._rules = torch.zeros(slots, len(Rule), dtype=torch.float32, device=device)
        self._seeds = torch.zeros(slots, dtype=torch.int64, device=device)
        self.exits = torch.zeros(slots, limits.pages_per_slot * PAGE_TOKENS, dtype=torch.int32, device=device)
        # The least and the most progress that a stage takes, and what it makes of it.
        self._ready_for: dict[Stage, tuple[int, int, int | None]] = {
            "enter": (BETWEEN, BETWEEN, 0),
            "loop": (0, model.loops, None),
            "finish": (EXITED - model.loops, EXITED, BETWEEN),
        }

    def admit(self, slot: int, looping: Looping, transfers: Transfers) -> None:
        threshold = math.nan if looping.threshold is None else looping.threshold
        rule = transfers.stage([looping.least, looping.most, threshold, 1], np.float32)
        self._rules[slot].copy_(rule, non_blocking=True)
        self.progress[slot].fill_(BETWEEN)
        self._seeds[slot].fill_(looping.seed)
        self.exits[slot].fill_(looping.most - 1)
        if earlier := [loops - 1 for loops in looping.exits]:  # It was preempted.
            own = self.exits[slot, looping.prompt_length - 1 :][: len(earlier)]
            own.copy_(transfers.stage(earlier), non_blocking=True)

    def ready(self, stage: Stage, rows: Tensor) -> Tensor:
        return keep_ready(rows, self.progress, *self._ready_for[stage]) if stage in self._ready_for else rows

    def located(self, batch: Batch, rows: Tensor) -> Batch:
        cells, depths = locate(
            rows, batch.owners, batch.slots, batch.positions, batch.page_table, self.progress, PAGE_TOKENS
        )
        return replace(batch, cells=cells, depths=depths, exits=self.exits)

    def enter(self, batch: Batch) -> None:
        assert batch.cells is not None
        self._latents(batch).index_copy_(0, batch.cells, self._model.enter(batch, self._seeds))

    def loop(self, batch: Batch, rows: Tensor) -> None:
        assert batch.cells is not None
        assert batch.depths is not None
        norm, gate = self._model.loop_norm, self._model.gate
        close_loop(
            self._model.loop(batch),
            norm.gain if norm else None,
            norm.eps if norm else 0.0,
            gate.weight if gate else None,
            gate.bias if gate else None,
            self._latents(batch),
            rows,
            batch.owners,
            batch.slots,
            batch.positions,
            batch.cells,
            batch.depths,
            self.exits,
            self.progress,
            self._rules,
        )

    def _latents(self, batch: Batch) -> Tensor:
        return batch.state[self._model.latents].flatten(0, 1)
