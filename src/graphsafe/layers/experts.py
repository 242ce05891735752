"""A mixture of experts."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from graphsafe.kernels.experts import mix_experts, route
from graphsafe.layers.batch import Batch
from graphsafe.layers.linear import Linear, RMSNorm


class Matrices(NamedTuple):
    """One projection of every expert. With scales, the weight is MXFP4."""

    weight: Tensor
    scales: Tensor | None = None
    bias: Tensor | None = None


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
    state = ()

    def __post_init__(self) -> None:
        self.loads = torch.zeros(len(self.router.weight), dtype=torch.int64, device=self.router.weight.device)

    def add_to(self, stream: Tensor, batch: Batch) -> None:
        # In float32, since a rounded logit can change the choice.
        logits = self.router.write(
            stream.new_empty(len(stream), len(self.loads), dtype=torch.float32), stream
        )
        experts, shares = route(logits, batch.slots, self.loads, self.top_k, self.renormalize)
        gating = self.activation, self.alpha, self.limit
        mix_experts(stream, experts, shares, self.norm.gain, *self.up, *self.down, self.norm.eps, *gating)
