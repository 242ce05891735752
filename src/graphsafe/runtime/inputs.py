"""The fixed buffers through which a graph takes its arguments."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from graphsafe.runtime.memory import allocate_like, copy_values, overlaps, storage_address


class InputBuffers:
    def __init__(self, given: Sequence[torch.Tensor], in_place: Collection[int]) -> None:
        self._copied = [index for index in range(len(given)) if index not in in_place]
        originals = [given[index] for index in self._copied]
        with torch.inference_mode(False), torch.no_grad():
            self._buffers = allocate_like(originals, overlaps(originals))

    @property
    def nbytes(self) -> int:
        return sum({storage_address(b): b.untyped_storage().nbytes() for b in self._buffers}.values())

    def stand_ins(self, given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The tensors that the function is captured on: aliases, so that it cannot reshape ours."""
        tensors = list(given)
        for index, buffer in zip(self._copied, self._buffers, strict=True):
            original = given[index]
            tensors[index] = torch.Tensor.as_subclass(buffer.detach(), type(original))
            tensors[index].requires_grad_(original.requires_grad).__dict__ = vars(original)
        return tensors

    def load(self, given: Sequence[torch.Tensor]) -> None:
        for index, buffer in zip(self._copied, self._buffers, strict=True):
            copy_values(buffer, given[index])

    def written(self, addresses: Collection[int] | None) -> list[tuple[int, torch.Tensor]]:
        """The buffers that lie in these storages. None means that any may have been written."""
        pairs = zip(self._copied, self._buffers, strict=True)
        return [
            (i, buffer) for i, buffer in pairs if addresses is None or storage_address(buffer) in addresses
        ]


def copy_back(written: Sequence[tuple[int, torch.Tensor]], given: Sequence[torch.Tensor]) -> None:
    if written:
        with torch.inference_mode():  # The only mode that may write both kinds of tensor.
            for index, buffer in written:
                copy_values(given[index], buffer)
