"""The skeleton that most families share: an embedding, blocks that add to one stream, and a head."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from graphsafe.cache.state import StateSpec, Variants
from graphsafe.layers.batch import Batch
from graphsafe.layers.block import Block
from graphsafe.layers.linear import Linear
from graphsafe.layers.rope import Rope


@dataclass(frozen=True, eq=False)
class Decoder:
    embedding: Tensor
    blocks: Sequence[Block]
    head: Linear
    rope: Rope | None
    context_length: int
    expert_loads: Sequence[Tensor] = ()
    embedding_factor: float = 1.0  # Not folded into the weights, which the head may share.
    wide_stream: bool = False  # The stream is float32, whatever the weights are.

    @property
    def vocab_size(self) -> int:
        return len(self.embedding)

    @property
    def state(self) -> list[StateSpec]:
        return [spec for block in self.blocks for spec in block.state]

    @property
    def variants(self) -> Variants:
        return self.rope.variants if self.rope else Variants()

    def forward(self, batch: Batch) -> Tensor:
        if self.rope:
            batch = replace(batch, turns=self.rope.turns(batch))
        stream = functional.embedding(batch.token_ids, self.embedding)
        if self.wide_stream:
            stream = stream.to(torch.float32)
        if self.embedding_factor != 1:
            stream *= self.embedding_factor
        for block in self.blocks:
            block.add_to(stream, batch)
        return stream

    def empty_hidden(self, tokens: int) -> Tensor:
        dtype = torch.float32 if self.wide_stream else None
        return self.embedding.new_empty(tokens, self.embedding.shape[1], dtype=dtype)

    def write_logits(self, out: Tensor, hidden: Tensor) -> None:
        self.head.write(out, hidden)
