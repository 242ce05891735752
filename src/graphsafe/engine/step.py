"""What the device does in a step, and the tensors that it keeps from one step to the next."""

from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

import torch
from torch import Tensor

from graphsafe.cache.allocator import PAGE_TOKENS
from graphsafe.cache.state import StateStore
from graphsafe.engine.buckets import StepShape
from graphsafe.engine.limits import Limits
from graphsafe.engine.loop_state import LoopState
from graphsafe.engine.plans import Stage
from graphsafe.engine.ranking import rank
from graphsafe.engine.speculation import Speculation
from graphsafe.kernels.drafts import accept, look_up
from graphsafe.kernels.plan import Column, expand_plan
from graphsafe.kernels.sampling import sample, sample_ahead
from graphsafe.layers.away import Away, devices_of
from graphsafe.layers.batch import Batch
from graphsafe.layers.ranks import Ranks
from graphsafe.models.looped import Looped
from graphsafe.models.model import Model

RANKED_AT_ONCE = 32  # Rows. Ranking makes temporaries as wide as the vocabulary.


class DeviceStep:
    """Nothing here is rebound after construction, which is why its graphs can be frozen."""

    def __init__(
        self,
        model: Model,
        limits: Limits,
        device: torch.device,
        *,
        piecewise: bool = False,
        speculation: Speculation | None = None,
        draft: Model | None = None,
        away: Sequence[Away] = (),
        ranks: Ranks | None = None,
    ) -> None:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        def by_token(rows: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(rows, model.vocab_size, dtype=dtype, device=device)

        self.model, self.limits, self.device, self.speculation = model, limits, device, speculation
        self.away, self._drafter, self._piecewise, self._ranks = away, draft or model, piecewise, ranks
        specs = [*model.state, *(draft.state if draft else ())]
        self.store = StateStore(devices_of(specs, device, away), limits.pages, limits.all_slots)
        self.state = self.store.tensors
        # Rows, then token ids. With one for each stage, steady decoding never has to change any.
        self.plans = {it: zeros(limits.slots * len(Column) + limits.step_tokens) for it in get_args(Stage)}
        self.logits = by_token(_logit_rows(limits), torch.float32)
        self.targets = zeros(len(self.logits))  # The token that `rank` rates in each row of the logits.
        self.hidden = model.empty_hidden(limits.step_tokens)
        self.held_rows = zeros(limits.slots, len(Column))
        self.masks = torch.empty(limits.slots, -(-model.vocab_size // 8), dtype=torch.uint8, device=device)
        self._mask_bits = torch.tensor([1 << bit for bit in range(8)], dtype=torch.uint8, device=device)
        slots = limits.all_slots + 1
        self.page_table = zeros(slots, limits.pages_per_slot)
        self.lengths, self.history = zeros(slots), zeros(slots, limits.history_tokens)
        self.bias, self.occurrences = by_token(slots, torch.float32), by_token(slots, torch.int32)
        self._fences = zeros(model.vocab_size if speculation else 0)
        if speculation and speculation.fences:
            self._fences[[*speculation.fences]] = 1
        self.loops = LoopState(model, limits, device) if isinstance(model, Looped) else None
        for part in away:
            part.settle(self.state, self.page_table, self.loops.exits if self.loops else None)

    @staticmethod
    def sampling_bytes(vocab_size: int, limits: Limits) -> int:
        """The size of what is as wide as the vocabulary, and of the tokens that slots remember."""
        by_slot, masks = 4 * (2 * vocab_size + limits.history_tokens), limits.slots * -(-vocab_size // 8)
        return 4 * _logit_rows(limits) * vocab_size + (limits.all_slots + 1) * by_slot + masks

    @staticmethod
    def table_bytes(limits: Limits) -> int:
        """The size of the tables by which attention finds its tokens."""
        return (limits.all_slots + 1) * limits.pages_per_slot * 4 * (1 + limits.looped * PAGE_TOKENS)

    def run(self, stage: Stage, shape: StepShape) -> tuple[Tensor, Tensor] | None:
        """Carry out the stage's plan. The last two stages return tokens, and the hidden states."""
        plan, words = self.plans[stage], shape.rows * len(Column)
        rows, staged_tokens = plan[:words].view(shape.rows, -1), plan[words : words + shape.tokens]
        if stage == "look_up" and self.speculation:
            return look_up(rows, self.lengths, self.history, *self.speculation.lookup)
        if self.loops:
            rows = self.loops.ready(stage, rows)
        expanded = expand_plan(rows, staged_tokens, self.lengths, self.history, stage == "finish")
        batch = Batch(
            shape.decode,
            *expanded,
            self.page_table,
            self.state,
            self._piecewise,
            longest_row=shape.longest_row,
            short=shape.short,
            deterministic=self.limits.deterministic,
        )
        if self.loops:
            batch = self.loops.located(batch, rows)
        if stage == "finish":
            return self._finish(batch, rows)
        if stage == "verify":
            return self._verify(batch, rows)
        if stage == "enter" and self.loops:
            self.loops.enter(batch)
        elif stage == "loop" and self.loops:
            self.loops.loop(batch, rows)
        elif stage == "propose":
            self._sample_ahead(self._drafter, self._drafter.forward(batch), batch, rows, propose=True)
        else:
            self._drafter.forward(batch)
        return None

    def write_logits(self, hidden: Tensor, model: Model | None = None) -> Tensor:
        logits = self.logits[: len(hidden)]
        (model or self.model).write_logits(logits, hidden, self.limits.deterministic)
        return logits

    def _finish(self, batch: Batch, rows: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.model.forward(batch)
        logits = self.write_logits(hidden if batch.decode else hidden.index_select(0, batch.last_tokens))
        tokens = sample(logits, rows, self.lengths, self.history, self.bias, self.occurrences)
        if not batch.decode:  # As each graph's own output, these would add up to more than all its scratch.
            hidden = self.hidden[: len(hidden)].copy_(hidden)
        return tokens, hidden

    def _verify(self, batch: Batch, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Rejected keys and values lie past the new length, where nothing reads before it writes."""
        batch = replace(batch, commits=[])
        hidden = self.model.forward(batch)
        chosen = self._sample_ahead(self.model, hidden, batch, rows, propose=False)
        tokens, kept = accept(
            chosen, rows, batch.positions, self._fences, self.lengths, self.history, self.occurrences
        )
        for commit in batch.commits or ():
            commit(kept)
        return tokens, hidden

    def _sample_ahead(
        self, model: Model, hidden: Tensor, batch: Batch, rows: Tensor, *, propose: bool
    ) -> Tensor:
        logits = self.write_logits(hidden, model)
        return sample_ahead(
            logits, rows, batch.owners, batch.positions, self.history, self.bias, self.occurrences, propose
        )

    def sample_held(self, rows: int) -> Tensor:
        """Sample `held_rows` from the logits, among the tokens that their masks allow."""
        logits = self.logits[:rows]
        for part, mask in zip(
            logits.split(RANKED_AT_ONCE), self.masks[:rows].split(RANKED_AT_ONCE), strict=True
        ):
            banned = (mask[:, :, None] & self._mask_bits) == 0
            part.masked_fill_(banned.flatten(1)[:, : part.shape[1]], -torch.inf)
        if self._ranks:  # Only the first has the masks, and the user's processors.
            self._ranks.copy_from_leader(logits)
        return sample(logits, self.held_rows[:rows], self.lengths, self.history, self.bias, self.occurrences)

    def rank(self, rows: int, width: int) -> tuple[Tensor, Tensor]:
        parts = self.logits[:rows].split(RANKED_AT_ONCE), self.targets[:rows].split(RANKED_AT_ONCE)
        ranked = [rank(*it, width, self.limits.deterministic) for it in zip(*parts, strict=True)]
        return torch.cat([it[0] for it in ranked]), torch.cat([it[1] for it in ranked])


def _logit_rows(limits: Limits) -> int:
    return max(limits.slots, limits.verified_rows * (limits.drafts + 1), RANKED_AT_ONCE)
