"""Branches with a norm on either side."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from torch import Tensor

from graphsafe.cache.state import StateSpec
from graphsafe.kernels.norms import add_and_norm
from graphsafe.layers.batch import Batch
from graphsafe.layers.block import Block, Branch
from graphsafe.layers.linear import RMSNorm


@dataclass(frozen=True, eq=False)
class Sandwich:
    before: RMSNorm
    branch: Branch  # It has no norm of its own.
    after: RMSNorm
    norms_sum: bool  # Whether `after` covers the sum with the stream, or only the branch's result.


@dataclass(frozen=True, eq=False)
class Sandwiches:
    """One kernel does both the norm after a branch and the one before the next."""

    every: Sequence[Sandwich]

    @property
    def state(self) -> list[StateSpec]:
        return [spec for it in self.every for spec in it.branch.state]

    def add_to(self, stream: Tensor, batch: Batch) -> None:
        first, *rest = self.every
        x = first.before(stream)
        # The last has no next. It is given the first, and that result is dropped.
        for own, following in zip(self.every, (*rest, first), strict=True):
            result = own.branch.out(own.branch.inner(x, batch), batch.deterministic)
            gains = own.after.gain, following.before.gain
            x = add_and_norm(stream, result, *gains, own.after.eps, own.norms_sum)


def joined(blocks: Sequence[Any]) -> list[Block]:
    """Each run of sandwiches among them becomes one block."""
    runs = groupby(blocks, lambda it: isinstance(it, Sandwich))
    return [it for joins, run in runs for it in ([Sandwiches([*run])] if joins else run)]
