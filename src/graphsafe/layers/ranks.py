"""The processes among which each layer is split, and what they exchange."""

from typing import Any

from torch import Tensor, distributed

from graphsafe.runtime import Opaque


class Ranks(Opaque):
    """Every rank holds the whole stream, and a part of each block's inner channels."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.group: Any = None  # A torch ProcessGroup, once they have met.

    @property
    def leads(self) -> bool:
        """What a sum must hold once, such as a bias or the residual, is this rank's to add."""
        return self.rank == 0

    def sum(self, x: Tensor) -> Tensor:
        """In place."""
        distributed.all_reduce(x, group=self.group)
        return x

    def side_by_side(self, x: Tensor) -> Tensor:
        """Every rank's columns, in the order of the ranks."""
        every = x.new_empty(self.size, *x.shape)
        distributed.all_gather(list(every), x, group=self.group)
        return every.transpose(0, 1).flatten(1)

    def copy_from_leader(self, x: Tensor) -> None:
        distributed.broadcast(x, group=self.group, group_src=0)
