"""What a decoder is a list of."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from graphsafe.cache.state import StateSpec
from graphsafe.layers.batch import Batch
from graphsafe.layers.linear import LayerNorm, Linear


class Block(Protocol):
    @property
    def state(self) -> Sequence[StateSpec]:
        """What it remembers between steps. It finds the tensors in `Batch.state`."""

    def add_to(self, stream: Tensor, batch: Batch) -> None:
        """Add its result to the residual stream, in place."""


def add_all(blocks: Sequence[Block], stream: Tensor, batch: Batch) -> Tensor:
    for block in blocks:
        block.add_to(stream, batch)
    return stream


def state_of(blocks: Sequence[Block]) -> list[StateSpec]:
    return [spec for block in blocks for spec in block.state]


class Branch:
    """A block that ends in a projection, and changes the stream only there."""

    out: Linear

    @property
    def state(self) -> Sequence[StateSpec]:
        return ()

    def inner(self, stream: Tensor, batch: Batch) -> Tensor:
        raise NotImplementedError

    def add_to(self, stream: Tensor, batch: Batch) -> None:
        self.out.write(stream, self.inner(stream, batch), batch.deterministic, accumulate=True)


@dataclass(eq=False)
class MLP(Branch):
    up: Linear
    out: Linear

    def inner(self, stream: Tensor, batch: Batch) -> Tensor:
        return self.up(stream, batch.deterministic)


@dataclass(eq=False)
class NormOfStream:
    """For a model that norms after each block."""

    norm: LayerNorm
    state = ()

    def add_to(self, stream: Tensor, batch: Batch) -> None:
        stream.copy_(self.norm(stream))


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
        self.first.out.write(stream, inner, batch.deterministic, accumulate=True)
