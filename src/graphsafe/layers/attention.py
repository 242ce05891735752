"""Grouped-query attention over a paged plane."""

from dataclasses import dataclass

import torch
from torch import Tensor

from graphsafe.cache.state import KVPlane, LoopPlanes
from graphsafe.kernels.attention import attend
from graphsafe.layers.batch import Batch
from graphsafe.layers.block import Branch
from graphsafe.layers.linear import Linear, RMSNorm
from graphsafe.runtime import eager

_SPLIT_COUNTERS = 512  # Contexts are split only while rows times KV heads is too few to fill the device.
_attend_between_graphs = eager(attend, borrow=True)


@dataclass(eq=False)
class Attention(Branch):
    qkv: Linear
    out: Linear
    plane: KVPlane | LoopPlanes
    rope: str | None  # Its key in `Batch.turns`.
    query_norm: RMSNorm | None = None
    key_norm: RMSNorm | None = None
    window: int | None = None
    sinks: Tensor | None = None

    def __post_init__(self) -> None:
        self._arrivals = torch.zeros(_SPLIT_COUNTERS, dtype=torch.int32, device=self.qkv.weight.device)

    @property
    def state(self) -> tuple[KVPlane | LoopPlanes]:
        return (self.plane,)

    def inner(self, stream: Tensor, batch: Batch) -> Tensor:
        gains = [norm.gain if norm else None for norm in (self.query_norm, self.key_norm)]
        eps = self.query_norm.eps if self.query_norm else 0.0
        rows = batch.page_table, batch.slots, batch.positions, batch.row_starts
        return (_attend_between_graphs if batch.piecewise else attend)(
            self.qkv(stream, batch.deterministic),
            batch.state[self.plane],
            *rows,
            batch.turns[self.rope] if self.rope else None,
            gains[0],
            gains[1],
            self.sinks,
            self._arrivals,
            eps,
            self.window or 0,
            batch.decode,
            batch.longest_row,
            *((batch.depths, batch.exits) if isinstance(self.plane, LoopPlanes) else (None, None)),
            batch.short,
            batch.deterministic,
        )
