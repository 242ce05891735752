"""A matrix product fused with the norm before it and the activation or residual after it."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from graphsafe.kernels.registry import operator

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "silu": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


@operator(writes=("out",), early_reads=("weight", "bias", "gain"))
def project(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gain: Tensor | None,
    eps: float,
    activation: str,
    accumulate: bool,
) -> None:
    """`out (+)= activation(rms_norm(x, gain) @ weight.T + bias)`, on contiguous matrices.

    A weight with twice as many rows as `out` has columns is gated: its first half is activated, and
    multiplied by its second.
    """
    if gain is not None:
        x = functional.rms_norm(x, gain.shape, gain, eps)
    y = _product(x, weight)
    if bias is not None:
        y += bias
    width = out.shape[1]
    activate = ACTIVATIONS[activation]
    y = activate(y) if y.shape[1] == width else activate(y[:, :width]) * y[:, width:]
    if accumulate:
        out += y
    else:
        out.copy_(y)


def _product(x: Tensor, weight: Tensor) -> Tensor:
    if len(x) > 1:
        return functional.linear(x, weight)
    # BLAS often gives a matrix-vector product one thread. A batch of them gets every thread.
    parts = _parts(len(weight), torch.get_num_threads())
    return torch.bmm(x.expand(parts, 1, -1), weight.view(parts, -1, x.shape[1]).mT).view(1, -1)


@functools.cache
def _parts(rows: int, threads: int) -> int:
    return next(parts for parts in range(threads, 0, -1) if rows % parts == 0)
