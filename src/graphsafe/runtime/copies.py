"""The copies into and out of a graph. On a GPU they go straight to the driver, which is much quicker."""

from collections.abc import Callable
from functools import partial

import torch

from graphsafe.runtime import private
from graphsafe.runtime.memory import copy_values, is_dense


def loader(buffer: torch.Tensor) -> Callable[[torch.Tensor], None]:
    """Fills the buffer from tensors of its layout."""
    if not _is_plain_memory(buffer):
        return partial(copy_values, buffer)
    from cuda.bindings.driver import cuMemcpyDtoDAsync

    address, size, device, stream = (
        buffer.data_ptr(),
        buffer.nbytes,
        buffer.device.index,
        private.raw_stream_getter(),
    )

    def load(source: torch.Tensor) -> None:
        # The driver refuses on a thread that has not used the device yet.
        if (
            type(source) is not torch.Tensor
            or cuMemcpyDtoDAsync(address, source.data_ptr(), size, stream(device))[0]
        ):
            copy_values(buffer, source)

    return load


def cloner(buffer: torch.Tensor) -> Callable[[], torch.Tensor]:
    if not _is_plain_memory(buffer):
        return buffer.clone
    from cuda.bindings.driver import cuMemcpyDtoDAsync

    size, device, stream = buffer.nbytes, buffer.device.index, private.raw_stream_getter()

    def clone() -> torch.Tensor:
        copy = torch.empty_like(buffer)
        failed = cuMemcpyDtoDAsync(copy.data_ptr(), buffer.data_ptr(), size, stream(device))[0]
        return copy.copy_(buffer) if failed else copy

    return clone


def _is_plain_memory(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and tensor.numel() > 0 and is_dense(tensor)
