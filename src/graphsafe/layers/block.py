"""What a decoder is a list of."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from graphsafe.cache.state import StateSpec
from graphsafe.layers.batch import Batch
from graphsafe.layers.linear import Linear


class Block(Protocol):
    @property
    def state(self) -> Sequence[StateSpec]:
        """What it remembers between steps. It finds the tensors in `Batch.state`."""

    def add_to(self, stream: Tensor, batch: Batch) -> None:
        """Add its result to the residual stream, in place."""


class Branch:
    """A block that ends in a projection, and changes the stream only there."""

    out: Linear

    @property
    def state(self) -> Sequence[StateSpec]:
        return ()

    def inner(self, stream: Tensor, batch: Batch) -> Tensor:
        raise NotImplementedError

    def add_to(self, stream: Tensor, batch: Batch) -> None:
        self.out.write(stream, self.inner(stream, batch), accumulate=True)


@dataclass(eq=False)
class MLP(Branch):
    up: Linear
    out: Linear

    def inner(self, stream: Tensor, batch: Batch) -> Tensor:
        return self.up(stream)


@dataclass(eq=False)
class SideBySide:
    """Two blocks that both read the stream as it was before either."""

    first: Branch
    second: Block

    @property
    def state(self) -> Sequence[StateSpec]:
        return (*self.first.state, *self.second.state)

    def add_to(self, stream: Tensor, batch: Batch) -> None:
        inner = self.first.inner(stream, batch)
        self.second.add_to(stream, batch)
        self.first.out.write(stream, inner, accumulate=True)
