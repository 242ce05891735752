"""What the device does in a step, and the tensors that it keeps from one step to the next."""

from dataclasses import dataclass

import torch
from torch import Tensor

from graphsafe.cache.allocator import pages_for
from graphsafe.cache.state import StateStore
from graphsafe.engine.buckets import StepShape
from graphsafe.kernels.plan import Column, expand_plan
from graphsafe.kernels.sampling import sample
from graphsafe.layers.batch import Batch
from graphsafe.models.model import Model

RANKED_AT_ONCE = 32  # Rows. Ranking makes temporaries as wide as the vocabulary.


@dataclass(frozen=True)
class Limits:
    pages: int
    slots: int
    step_tokens: int
    max_length: int
    shares: bool = False  # Whether prefixes are cached.
    recurrent: bool = False

    @property
    def spare_slots(self) -> int:
        """Checkpoints may use any free slot. These are theirs even while every sequence is running."""
        return 2 + self.slots // 16 if self.shares and self.recurrent else 0

    @property
    def all_slots(self) -> int:
        return self.slots + self.spare_slots

    @property
    def pages_per_slot(self) -> int:
        return min(pages_for(self.max_length), self.pages)


class DeviceStep:
    """Nothing here is rebound after construction, which is why its graphs can be frozen."""

    def __init__(
        self, model: Model, limits: Limits, device: torch.device, *, piecewise: bool = False
    ) -> None:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        def by_token(rows: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(rows, model.vocab_size, dtype=dtype, device=device)

        self.model, self._piecewise = model, piecewise
        self.store = StateStore(model.state, limits.pages, limits.all_slots, device)
        self.state = self.store.tensors
        self.plan = zeros(limits.slots * len(Column) + limits.step_tokens)  # Rows, then token ids.
        self.logits = by_token(max(limits.slots, RANKED_AT_ONCE), torch.float32)
        self.targets = zeros(len(self.logits))  # The token that `rank` rates in each row of the logits.
        self.hidden = model.empty_hidden(limits.step_tokens)
        self.held_rows = zeros(limits.slots, len(Column))
        self.masks = torch.empty(limits.slots, -(-model.vocab_size // 8), dtype=torch.uint8, device=device)
        self._mask_bits = torch.tensor([1 << bit for bit in range(8)], dtype=torch.uint8, device=device)
        slots = limits.all_slots + 1
        self.page_table = zeros(slots, limits.pages_per_slot)
        self.lengths, self.last_tokens = zeros(slots), zeros(slots)
        self.bias, self.occurrences = by_token(slots, torch.float32), by_token(slots, torch.int32)

    @staticmethod
    def working_bytes(vocab_size: int, limits: Limits) -> int:
        """The size of the page table, and of the tables that are as wide as the vocabulary."""
        logits = max(limits.slots, RANKED_AT_ONCE) * vocab_size
        by_slot = (limits.all_slots + 1) * (2 * vocab_size + limits.pages_per_slot)
        return 4 * (logits + by_slot) + limits.slots * -(-vocab_size // 8)

    def run(self, shape: StepShape) -> tuple[Tensor, Tensor]:
        """Carry out the plan. Returns each row's token, and the hidden states, for prompt logprobs."""
        words = shape.rows * len(Column)
        rows, staged_tokens = self.plan[:words].view(shape.rows, -1), self.plan[words : words + shape.tokens]
        hidden = self.forward(shape, rows, staged_tokens)
        logits = self.logits[: shape.rows]
        tokens = sample(logits, rows, self.lengths, self.last_tokens, self.bias, self.occurrences)
        if not shape.decode:  # As each graph's own output, these would add up to more than all its scratch.
            hidden = self.hidden[: shape.tokens].copy_(hidden)
        return tokens, hidden

    def forward(self, shape: StepShape, rows: Tensor, staged_tokens: Tensor) -> Tensor:
        expanded = expand_plan(rows, staged_tokens, self.lengths, self.last_tokens)
        batch = Batch(shape.decode, *expanded, self.page_table, self.state, self._piecewise)
        hidden = self.model.forward(batch)
        last = hidden if shape.decode else hidden.index_select(0, batch.last_tokens)
        self.model.write_logits(self.logits[: shape.rows], last)
        return hidden

    def sample_held(self, rows: int) -> Tensor:
        """Sample `held_rows` from the logits, among the tokens that their masks allow."""
        logits = self.logits[:rows]
        for part, mask in zip(
            logits.split(RANKED_AT_ONCE), self.masks[:rows].split(RANKED_AT_ONCE), strict=True
        ):
            banned = (mask[:, :, None] & self._mask_bits) == 0
            part.masked_fill_(banned.flatten(1)[:, : part.shape[1]], -torch.inf)
        return sample(
            logits, self.held_rows[:rows], self.lengths, self.last_tokens, self.bias, self.occurrences
        )

    def rank(self, rows: int, width: int) -> tuple[Tensor, Tensor]:
        """Logprobs (the target's, then the best) and integers (the target's rank, then the best tokens)."""
        logprobs, integers = [], []
        parts = self.logits[:rows].split(RANKED_AT_ONCE), self.targets[:rows, None].split(RANKED_AT_ONCE)
        for logits, targets in zip(*parts, strict=True):
            scores = logits.log_softmax(1)
            own = scores.gather(1, targets.long())
            best, best_tokens = scores.topk(min(width, scores.shape[1]))
            logprobs.append(torch.cat([own, best], 1))
            integers.append(torch.cat([(scores > own).sum(1, keepdim=True) + 1, best_tokens], 1))
        return torch.cat(logprobs), torch.cat(integers)
