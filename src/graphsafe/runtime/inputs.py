"""The fixed buffers and generators through which a graph takes its arguments."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial

import torch

from graphsafe.runtime import private
from graphsafe.runtime.call import Call
from graphsafe.runtime.memory import allocate_like, copy_values, is_dense, overlaps, storage_address


class Inputs:
    """What is in `in_place`, `own_generators` and `own_containers`, by index, is captured as it was given."""

    def __init__(
        self,
        call: Call,
        in_place: Collection[int],
        own_generators: Collection[int],
        own_containers: Collection[int],
    ) -> None:
        self.containers = {index: call.containers[index] for index in own_containers}
        copied = [index for index in range(len(call.tensors)) if index not in in_place]
        originals = [call.tensors[index] for index in copied]
        with torch.inference_mode(False), torch.no_grad():
            self._buffers = list(zip(copied, allocate_like(originals, overlaps(originals)), strict=True))
        self._loaders = [(index, _loader(buffer)) for index, buffer in self._buffers]
        self._written: list[tuple[int, torch.Tensor]] = []
        # A graph is tied to its generators, and callers often make a new one for each request.
        self._generators = {
            index: torch.Generator(generator.device)
            for index, generator in enumerate(call.generators)
            if index not in own_generators
        }
        self.addresses = {storage_address(buffer) for _, buffer in self._buffers}
        self.nbytes = sum(
            {storage_address(b): b.untyped_storage().nbytes() for _, b in self._buffers}.values()
        )
        self.captured = self._stand_in(call)

    def _stand_in(self, call: Call) -> Call:
        """The call that is captured. Its tensors are aliases, so that it cannot reshape ours."""
        tensors = list(call.tensors)
        for index, buffer in self._buffers:
            original = tensors[index]
            tensors[index] = torch.Tensor.as_subclass(buffer.detach(), type(original))
            tensors[index].requires_grad_(original.requires_grad).__dict__ = vars(original)
        generators = [self._generators.get(index, it) for index, it in enumerate(call.generators)]
        return call.with_leaves(tensors, generators, call.objects, self.containers)

    def load(self, call: Call) -> None:
        for index, load in self._loaders:
            load(call.tensors[index])
        for index, generator in self._generators.items():
            generator.set_state(call.generators[index].get_state())

    def note_writes(self, addresses: Collection[int] | None) -> None:
        """The buffers in these storages were written. None means that any may have been."""
        self._written = [
            it for it in self._buffers if addresses is None or storage_address(it[1]) in addresses
        ]

    def copy_back(self, call: Call) -> None:
        if self._written:
            with torch.inference_mode():  # The only mode that may write both kinds of tensor.
                for index, buffer in self._written:
                    copy_values(call.tensors[index], buffer)
        for index, generator in self._generators.items():
            call.generators[index].set_state(generator.get_state())


def _loader(buffer: torch.Tensor) -> Callable[[torch.Tensor], None]:
    """Fills the buffer from tensors of its layout. The driver takes a fifth less time over it than torch."""
    if not (buffer.is_cuda and buffer.numel() and is_dense(buffer)):
        return partial(copy_values, buffer)
    from cuda.bindings.driver import cuMemcpyDtoDAsync as copy

    address, size, device = buffer.data_ptr(), buffer.nbytes, buffer.device.index
    stream = private.raw_current_stream

    def load(source: torch.Tensor) -> None:
        # The driver refuses on a thread that has not used the device yet.
        if type(source) is not torch.Tensor or copy(address, source.data_ptr(), size, stream(device))[0]:
            copy_values(buffer, source)

    return load
