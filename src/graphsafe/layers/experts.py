"""A mixture of experts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from graphsafe.kernels.experts import Matrices, mix_experts, mix_on_host, route
from graphsafe.layers.batch import Batch
from graphsafe.layers.host import download
from graphsafe.layers.linear import Linear, RMSNorm
from graphsafe.layers.ranks import Ranks
from graphsafe.runtime import eager


@dataclass(eq=False)
class Experts:
    """`route` and `mix_experts` describe the tensors and options."""

    norm: RMSNorm
    router: Linear
    up: Matrices
    down: Matrices
    top_k: int
    activation: str
    renormalize: bool = True
    alpha: float = 0.0
    limit: float = 0.0
    ranks: Ranks | None = None  # Each has some of every expert's inner channels.
    state = ()

    def __post_init__(self) -> None:
        self.loads = torch.zeros(len(self.router.weight), dtype=torch.int64, device=self.router.weight.device)
        self._leads = self.ranks is None or self.ranks.leads
        if not self._leads:
            self.down = self.down._replace(bias=None)

    def add_to(self, stream: Tensor, batch: Batch) -> None:
        # In float32, since a rounded logit can change the choice.
        logits = stream.new_empty(len(stream), len(self.loads), dtype=torch.float32)
        self.router.write(logits, stream, batch.deterministic)
        experts, shares = route(logits, batch.slots, self.loads, self.top_k, self.renormalize)
        self._mix(stream, experts, shares, batch.deterministic)
        if self.ranks:
            self.ranks.sum(stream)

    def _mix(self, stream: Tensor, experts: Tensor, shares: Tensor, deterministic: bool) -> None:
        weights, gating = (self.norm.gain, *self.up, *self.down), (self.activation, self.alpha, self.limit)
        mix_experts(stream, experts, shares, *weights, self.norm.eps, *gating, self._leads, deterministic)


class HostExperts(Experts):
    """Its matrices are in host memory, and are multiplied there between two segments of the graph."""

    def compute(self, normed: Tensor, experts: Tensor, shares: Tensor, deterministic: bool = False) -> Tensor:
        gating = self.activation, self.alpha, self.limit
        return mix_on_host(normed, experts, shares, self.up, self.down, *gating, deterministic)

    @eager(borrow=True)
    def visit_host(self, x: Tensor, experts: Tensor, shares: Tensor, deterministic: bool) -> None:
        """Replaces `x` by the experts' sum."""
        staged, experts, shares = download(x, experts, shares)
        x.copy_(staged.copy_(self.compute(staged, experts, shares, deterministic)), non_blocking=True)

    def _mix(self, stream: Tensor, experts: Tensor, shares: Tensor, deterministic: bool) -> None:
        x = self.norm(stream)
        self.visit_host(x, experts, shares, deterministic)
        if self._leads:
            stream += x
        else:
            stream.copy_(x)
