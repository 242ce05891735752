"""From tokens to the stream, and back. With several ranks, each holds an equal run of the tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from graphsafe.layers.linear import Linear
from graphsafe.layers.ranks import Ranks


@dataclass(frozen=True, eq=False)
class Vocabulary:
    size: int
    table: Tensor
    head: Linear
    ranks: Ranks | None = None

    def embed(self, token_ids: Tensor) -> Tensor:
        if self.ranks is None:
            return functional.embedding(token_ids, self.table)
        rows = functional.embedding(token_ids % len(self.table), self.table)
        is_own = token_ids // len(self.table) == self.ranks.rank
        return self.ranks.sum(torch.where(is_own[:, None], rows, 0))

    def write_logits(self, out: Tensor, hidden: Tensor, deterministic: bool) -> None:
        if self.ranks is None:
            self.head.write(out, hidden, deterministic)
        else:  # The last rank's rows may go past the vocabulary.
            own = self.head.write(out.new_empty(len(out), len(self.table)), hidden, deterministic)
            out.copy_(self.ranks.side_by_side(own)[:, : self.size])
