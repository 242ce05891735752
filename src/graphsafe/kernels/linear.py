"""A matrix product fused with the norm before it and the activation or residual after it."""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from graphsafe.kernels.alone import each_token
from graphsafe.kernels.registry import operator

_ONEDNN_SWITCH = threading.Lock()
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
    deterministic: bool,
) -> None:
    """`out (+)= activation(rms_norm(x, gain) @ weight.T + bias)`, on contiguous matrices.

    A weight with twice as many rows as `out` has columns is gated: its first half is activated, and
    multiplied by its second. `out` may be float32 whatever the weight is, and so may an `x` that is normed.
    deterministic, here and in other operators: a token's result has the same bits in whatever step it is.
    """
    if deterministic:
        for index, (own, row) in enumerate(each_token(out, x)):
            project(own, row, weight, bias, gain, eps, activation, accumulate, False)
            out[index] = own[0]
        return
    if len(x) == 1:
        y = _one_row(x, weight, gain, eps)
    else:
        x = x if gain is None else functional.rms_norm(x, gain.shape, gain.to(x.dtype), eps).to(weight.dtype)
        y = functional.linear(x, weight)
    if bias is not None:
        y += bias
    if y.shape == out.shape:
        y = ACTIVATIONS[activation](y)
    else:
        gate, up = y.chunk(2, 1)
        y = up.mul_(ACTIVATIONS[activation](gate))
    if accumulate:
        out += y
    else:
        out.copy_(y)


def _one_row(x: Tensor, weight: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    """In as few operators as can be: between two sweeps of the weights, each runs from a cold cache."""
    if gain is not None:
        length = torch.linalg.vector_norm(x, dtype=torch.float32).item()
        x = x.mul((length * length / len(gain) + eps or math.nan) ** -0.5).mul_(gain).to(weight.dtype)
    return times(x, weight)


def times(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` on the host."""
    if len(x) > 1:
        return functional.linear(x, weight)
    if x.itemsize == 2:
        return _without_onednn(weight, x[0])[None]
    # BLAS often gives a matrix-vector product one thread. A batch of them gets every thread.
    parts = _parts(len(weight), torch.get_num_threads())
    return torch.bmm(x.expand(parts, 1, -1), weight.view(parts, -1, x.shape[1]).mT).view(1, -1)


def _without_onednn(weight: Tensor, vector: Tensor) -> Tensor:
    """torch's own kernel reads at the memory's speed, and oneDNN's at half. Only a global switch picks it."""
    onednn: Any = torch.backends.mkldnn
    with _ONEDNN_SWITCH:
        enabled = onednn.enabled
        try:
            onednn.enabled = False
            return torch.mv(weight, vector)
        finally:
            onednn.enabled = enabled


@functools.cache
def _parts(rows: int, threads: int) -> int:
    return next(parts for parts in range(threads, 0, -1) if rows % parts == 0)
