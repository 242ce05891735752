"""The skeleton that most families share: an embedding, blocks that add to one stream, and a head."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from graphsafe.cache.state import StateSpec, Variants
from graphsafe.layers.batch import Batch
from graphsafe.layers.block import Block, add_all, state_of
from graphsafe.layers.rope import Ropes
from graphsafe.layers.vocabulary import Vocabulary


@dataclass(frozen=True, eq=False)
class Decoder:
    vocabulary: Vocabulary
    blocks: Sequence[Block]
    rope: Ropes
    context_length: int
    expert_loads: Sequence[Tensor] = ()
    embedding_factor: float = 1.0  # Not folded into the weights, which the head may share.
    wide_stream: bool = False  # The stream is float32, whatever the weights are.

    @property
    def vocab_size(self) -> int:
        return self.vocabulary.size

    @property
    def state(self) -> list[StateSpec]:
        return state_of(self.blocks)

    @property
    def variants(self) -> Variants:
        return self.rope.variants

    def forward(self, batch: Batch) -> Tensor:
        batch = replace(batch, turns=self.rope.turns(batch))
        stream = self.vocabulary.embed(batch.token_ids)
        if self.wide_stream:
            stream = stream.to(torch.float32)
        if self.embedding_factor != 1:
            stream *= self.embedding_factor
        return add_all(self.blocks, stream, batch)

    def empty_hidden(self, tokens: int) -> Tensor:
        table, dtype = self.vocabulary.table, torch.float32 if self.wide_stream else None
        return table.new_empty(tokens, table.shape[1], dtype=dtype)

    def write_logits(self, out: Tensor, hidden: Tensor, deterministic: bool) -> None:
        self.vocabulary.write_logits(out, hidden, deterministic)
