"""The Mamba-2 mixer."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from graphsafe.cache.state import SlotState
from graphsafe.kernels.alone import elementwise
from graphsafe.kernels.mamba import recur
from graphsafe.layers.batch import Batch
from graphsafe.layers.block import Branch
from graphsafe.layers.linear import Linear, RMSNorm
from graphsafe.layers.ranks import Ranks


@dataclass(frozen=True)
class MambaSettings:
    heads: int
    head_width: int
    state_size: int
    groups: int
    taps: int
    activation: str
    step_limits: tuple[float, float]
    norm_before_gate: bool = False

    @property
    def inner_width(self) -> int:
        return self.heads * self.head_width

    @property
    def channels(self) -> int:
        """What is convolved: x, then B and C."""
        return self.inner_width + 2 * self.groups * self.state_size


@dataclass(eq=False)
class Mamba(Branch):
    """`recur` describes the tensors."""

    settings: MambaSettings
    into: Linear
    taps: Tensor
    tap_bias: Tensor | None
    step_bias: Tensor
    log_rate: Tensor
    skip: Tensor
    norm: RMSNorm | None
    out: Linear
    ranks_in_group: int = 1  # `settings` are this rank's. With more ranks than groups, a norm spans several.

    def __post_init__(self) -> None:
        settings = self.settings
        self.history = SlotState((settings.taps, settings.channels), self.taps.dtype)
        # In half precision, a slow head's small updates would be rounded away.
        self.recurrent = SlotState((settings.heads, settings.head_width, settings.state_size), torch.float32)
        self._gates_first = not (self.norm and settings.norm_before_gate)
        # What a norm will scale down can be too large for float16.
        self._inner_dtype = torch.float32 if self.norm else self.taps.dtype
        if self.norm and self._gates_first and settings.groups == self.ranks_in_group == 1:
            self.norm, self.out = None, replace(self.out, norm=self.norm)  # The usual case costs no kernel.

    @property
    def state(self) -> tuple[SlotState, SlotState]:
        return self.history, self.recurrent

    def inner(self, stream: Tensor, batch: Batch) -> Tensor:
        settings, projected = self.settings, self.into(stream, batch.deterministic)
        run = partial(
            recur,
            projected,
            batch.state[self.history],
            batch.state[self.recurrent],
            batch.slots,
            batch.positions,
            batch.row_starts,
            self.taps,
            self.tap_bias,
            self.step_bias,
            self.log_rate,
            self.skip,
            settings.activation,
            *settings.step_limits,
            self._gates_first,
            self._inner_dtype,
            batch.decode,
            batch.deterministic,
        )
        y = run(batch.commits is not None, None)
        if batch.commits is not None:
            batch.commits.append(partial(run, False))
        if self.norm is None:
            return y
        if self.out.ranks and self.ranks_in_group > 1:
            y *= (self._mean_square(y, self.out.ranks) + self.norm.eps).rsqrt()
        else:
            groups = y.unflatten(1, (settings.groups, -1))
            y = functional.rms_norm(groups, groups.shape[2:], eps=self.norm.eps).flatten(1)
        if not self._gates_first:
            y *= elementwise(functional.silu, projected[:, : settings.inner_width], batch.deterministic)
        return torch.mul(y, self.norm.gain, out=projected.new_empty(y.shape))

    def _mean_square(self, y: Tensor, ranks: Ranks) -> Tensor:
        """Over the whole of this rank's group."""
        groups, own = ranks.size // self.ranks_in_group, ranks.rank // self.ranks_in_group
        by_group = functional.pad(y.square().mean(1, keepdim=True), (own, groups - 1 - own))
        return ranks.sum(by_group)[:, own, None] / self.ranks_in_group
