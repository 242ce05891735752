"""Branches with a norm on either side."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from graphsafe.kernels.norms import add_and_norm
from graphsafe.layers.batch import Batch
from graphsafe.layers.block import Branch
from graphsafe.layers.linear import RMSNorm


@dataclass(frozen=True, eq=False)
class Sandwich:
    before: RMSNorm
    branch: Branch  # It has no norm of its own.
    after: RMSNorm
    norms_sum: bool  # Whether `after` covers the sum with the stream, or only the branch's result.


def add_all(sandwiches: Sequence[Sandwich], stream: Tensor, batch: Batch) -> Tensor:
    """In place. One kernel does both the norm after a branch and the one before the next."""
    x = sandwiches[0].before(stream) if sandwiches else stream
    # The last has no next. It is given the first, and that result is dropped.
    for own, following in zip(sandwiches, (*sandwiches[1:], *sandwiches[:1]), strict=True):
        result = own.branch.out(own.branch.inner(x, batch))
        x = add_and_norm(stream, result, own.after.gain, following.before.gain, own.after.eps, own.norms_sum)
    return stream
