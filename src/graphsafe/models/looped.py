"""The skeleton of a looped model: a prelude, a core that a token goes through many times, and a coda."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from graphsafe.cache.state import Latents, StateSpec, Variants
from graphsafe.layers.batch import Batch
from graphsafe.layers.block import Block, add_all, state_of
from graphsafe.layers.linear import Linear, RMSNorm
from graphsafe.layers.random_start import random_start
from graphsafe.layers.rope import Ropes
from graphsafe.layers.vocabulary import Vocabulary


@dataclass(frozen=True, eq=False)
class Looped:
    """The engine runs `enter`, then `loop` for each depth, then `forward`, and keeps latents between them.

    With an adapter, the state starts at random, and a token's latents are its state and the prelude's result.
    """

    vocabulary: Vocabulary
    core: Sequence[Block]
    rope: Ropes
    context_length: int
    latents: Latents
    loops: int
    shared_plane: bool
    exit_threshold: float  # For requests that name none.
    loop_norm: RMSNorm | None = None  # `close_loop` applies it, and the gate.
    gate: Linear | None = None
    prelude: Sequence[Block] = ()
    adapter: Linear | None = None
    coda_norm: RMSNorm | None = None
    coda: Sequence[Block] = ()
    embedding_factor: float = 1.0
    expert_loads = ()

    @property
    def vocab_size(self) -> int:
        return self.vocabulary.size

    @property
    def state(self) -> list[StateSpec]:
        return [self.latents, *state_of([*self.prelude, *self.core, *self.coda])]

    @property
    def variants(self) -> Variants:
        return self.rope.variants

    def enter(self, batch: Batch, seeds: Tensor) -> Tensor:
        """Each token's first latents. `seeds` are by slot."""
        batch = self._turned(batch, self.prelude)
        stream = self.vocabulary.embed(batch.token_ids)
        if self.embedding_factor != 1:
            stream *= self.embedding_factor
        add_all(self.prelude, stream, batch)
        if self.adapter is None:
            return stream
        start = random_start(seeds[batch.slots], batch.positions, stream.shape[1]) * math.sqrt(2 / 5)
        return torch.cat([start.to(stream.dtype), stream], 1)

    def loop(self, batch: Batch) -> Tensor:
        """Each token's next state, before `loop_norm`."""
        batch = self._turned(batch, self.core)
        latents = self._fetch(batch, self.latents.width)
        stream = self.adapter(latents, batch.deterministic) if self.adapter else latents
        return add_all(self.core, stream, batch)

    def forward(self, batch: Batch) -> Tensor:
        """The coda."""
        batch = self._turned(batch, self.coda)
        stream = self._fetch(batch, self.vocabulary.table.shape[1])
        return add_all(self.coda, self.coda_norm(stream) if self.coda_norm else stream, batch)

    def empty_hidden(self, tokens: int) -> Tensor:
        return self.vocabulary.table.new_empty(tokens, self.vocabulary.table.shape[1])

    def write_logits(self, out: Tensor, hidden: Tensor, deterministic: bool) -> None:
        self.vocabulary.write_logits(out, hidden, deterministic)

    def _fetch(self, batch: Batch, width: int) -> Tensor:
        assert batch.cells is not None
        return batch.state[self.latents].flatten(0, 1)[:, :width].index_select(0, batch.cells)

    def _turned(self, batch: Batch, blocks: Sequence[Block]) -> Batch:
        return replace(batch, turns=self.rope.turns(batch)) if blocks else batch
