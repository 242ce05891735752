"""Projections, and the norms that go before them."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from graphsafe.errors import InputError
from graphsafe.kernels.linear import project
from graphsafe.layers.ranks import Ranks


@dataclass(frozen=True, eq=False)
class RMSNorm:
    """Wherever it can be, it is applied inside the kernel that consumes it."""

    gain: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, self.gain.shape, self.gain, self.eps)


@dataclass(frozen=True, eq=False)
class LayerNorm:
    gain: Tensor | None
    bias: Tensor | None
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[1:], self.gain, self.bias, self.eps)


@dataclass(frozen=True, eq=False)
class Linear:
    """`activation(norm(x) @ weight.T + bias)`. If gated, the activated first half multiplies the second."""

    weight: Tensor
    bias: Tensor | None = None
    norm: RMSNorm | LayerNorm | None = None
    activation: str = "none"
    gated: bool = False
    ranks: Ranks | None = None  # Each has some of the inputs, and their results are summed.

    def __post_init__(self) -> None:
        if not isinstance(self.norm, RMSNorm | LayerNorm | None):  # It would silently be left out.
            raise InputError(f"a block's norm must be None or come from parts.norm, not {self.norm!r}")

    def __call__(self, x: Tensor, deterministic: bool) -> Tensor:
        out = self.weight.new_empty(len(x), len(self.weight) // (2 if self.gated else 1))
        return self.write(out, x, deterministic)

    def write(self, out: Tensor, x: Tensor, deterministic: bool, *, accumulate: bool = False) -> Tensor:
        gain, eps = (self.norm.gain, self.norm.eps) if isinstance(self.norm, RMSNorm) else (None, 0.0)
        if isinstance(self.norm, LayerNorm):
            x = self.norm(x)
        leads = self.ranks is None or self.ranks.leads
        project(
            out,
            x,
            self.weight,
            self.bias if leads else None,
            gain,
            eps,
            self.activation,
            accumulate and leads,
            deterministic,
        )
        return self.ranks.sum(out) if self.ranks else out
