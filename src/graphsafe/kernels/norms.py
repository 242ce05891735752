"""The norms that follow a branch, which no projection can absorb."""

from torch import Tensor
from torch.nn import functional

from graphsafe.kernels.registry import operator


@operator(writes=("stream",), early_reads=("gain", "next_gain"))
def add_and_norm(
    stream: Tensor, branch: Tensor, gain: Tensor, next_gain: Tensor, eps: float, norm_sum: bool
) -> Tensor:
    """`stream = rms_norm(stream + branch)` with `norm_sum`, and else `stream + rms_norm(branch)`.

    Returns the new stream normed with `next_gain`, which saves the next branch a kernel.
    """
    x = stream.float() + branch if norm_sum else branch.float()
    y = functional.rms_norm(x, gain.shape, gain.float(), eps)
    stream.copy_(y if norm_sum else y.add_(stream))
    return functional.rms_norm(stream.float(), gain.shape, next_gain.float(), eps).to(stream.dtype)
