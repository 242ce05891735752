"""Where the parts of a model lie: on which device, and on which rank."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from graphsafe.layers.ranks import Ranks


@dataclass(frozen=True)
class Layout:
    device: torch.device  # Of all that nothing below places.
    layers: Sequence[torch.device] = ()  # Each layer's, if there is a map.
    host_expert_layers: int = 0  # This many of the first layers keep their experts in host memory.
    ranks: Ranks | None = None


@dataclass(frozen=True)
class Share:
    """A rank's part of one dimension of a stored tensor."""

    whole: int
    spans: tuple[range, ...]

    def __int__(self) -> int:
        return sum(map(len, self.spans))

    def __mul__(self, width: int) -> Share:
        """Where each item is this many wide."""
        return Share(self.whole * width, tuple(range(it.start * width, it.stop * width) for it in self.spans))

    def __floordiv__(self, width: int) -> Share:
        """In blocks of this many items, which it must not cut."""
        return Share(
            self.whole // width, tuple(range(it.start // width, it.stop // width) for it in self.spans)
        )

    def __add__(self, other: Share) -> Share:
        """Where one lies after the other."""
        moved = (range(it.start + self.whole, it.stop + self.whole) for it in other.spans)
        return Share(self.whole + other.whole, (*self.spans, *moved))

    def cut(self, stored: Tensor, dimension: int) -> Tensor:
        if int(self) == self.whole:
            return stored
        pieces = [stored.narrow(dimension, it.start, len(it)) for it in self.spans]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dimension)


Size = int | Share


@dataclass(frozen=True)
class Division:
    """Something that is dealt out to the ranks."""

    name: str
    count: int
    evenly: bool = True
    may_repeat: bool = False  # With more ranks than items, several ranks get the same one.

    def allows(self, size: int) -> bool:
        if not self.evenly:
            return size <= self.count
        return self.count % size == 0 or (self.may_repeat and size % self.count == 0)

    def share(self, ranks: Ranks | None) -> Share:
        rank, size = (ranks.rank, ranks.size) if ranks else (0, 1)
        start = self.count * rank // size
        return Share(self.count, (range(start, max(self.count * (rank + 1) // size, start + 1)),))
