"""Rotary position embeddings. A step computes the angles of its own tokens, so there is no table."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from graphsafe.cache.state import Variants
from graphsafe.kernels.alone import elementwise
from graphsafe.layers.batch import Batch

ONLY_ROPE = "only"  # The name of the one that most models have.


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Tensor  # float32 [head_width / 2]
    magnitude: Tensor  # float32 []

    @property
    def variants(self) -> Variants:
        return Variants()

    def turns(self, batch: Batch) -> Tensor:
        """[tokens, head_width / 2, 2]: cosines and sines."""
        angles = batch.positions[:, None] * self._frequencies(batch.spans[:, None], batch.deterministic)
        return torch.view_as_real(torch.polar(self.magnitude, angles))

    def _frequencies(self, spans: Tensor, deterministic: bool) -> Tensor:
        return self.frequencies


@dataclass(frozen=True, eq=False)
class LongRope(Rope):
    """Switches to other frequencies once the sequence outgrows the trained length."""

    long_frequencies: Tensor
    trained_length: int

    @property
    def variants(self) -> Variants:
        return Variants(self.trained_length)

    def _frequencies(self, spans: Tensor, deterministic: bool) -> Tensor:
        return torch.where(spans > self.trained_length, self.long_frequencies, self.frequencies)


@dataclass(frozen=True, eq=False)
class DynamicRope(Rope):
    """Dynamic NTK scaling: past the trained length, the base grows with the sequence."""

    factor: float
    trained_length: int

    @property
    def variants(self) -> Variants:
        return Variants(self.trained_length, longer_are_alike=False)

    def _frequencies(self, spans: Tensor, deterministic: bool) -> Tensor:
        growth = 1 + self.factor * (spans - self.trained_length).clamp(min=0).float() / self.trained_length
        pairs = len(self.frequencies)
        powers = torch.arange(pairs, device=spans.device).float() / (1 - pairs)
        return self.frequencies * elementwise(lambda it: it**powers, growth, deterministic)


@dataclass(frozen=True, eq=False)
class Ropes:
    """All that a model has, by the names that its attention blocks know them by."""

    named: Mapping[str, Rope]

    @property
    def variants(self) -> Variants:
        each = {it.variants for it in self.named.values()} - {Variants()}
        if len(each) > 1:
            return Variants(min(it.trained_length or 0 for it in each), longer_are_alike=False)
        return next(iter(each), Variants())

    def turns(self, batch: Batch) -> dict[str, Tensor]:
        """Attention reads them early, so compute them before an ordinary launch such as the embedding."""
        return {name: it.turns(batch) for name, it in self.named.items()}
