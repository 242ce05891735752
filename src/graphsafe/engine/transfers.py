"""Copies between host and device that never make the host wait."""

import ctypes
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


class Transfers:
    """All of an engine's device work goes on one stream of each GPU, whichever thread drives it.

    Staging buffers come from torch's pinned allocator, which reuses one only after its copy has ended.
    """

    def __init__(self, device: torch.device, others: Sequence[torch.device] = ()) -> None:
        self._device = device
        self._other_streams = [torch.cuda.current_stream(it) for it in others if it.type == "cuda"]
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def on_stream(self) -> AbstractContextManager[object]:
        main = torch.cuda.stream(self._stream) if self._stream else nullcontext()
        if not self._other_streams:
            return main
        every = ExitStack()
        for context in (*map(torch.cuda.stream, self._other_streams), main):
            every.enter_context(context)
        return every

    def stage(self, values: ArrayLike, dtype: type = np.int32) -> Tensor:
        host = torch.from_numpy(np.array(values, dtype=dtype))
        return host.pin_memory() if self._stream else host

    def upload(self, values: Sequence[float], dtype: type = np.int32) -> Tensor:
        return self.stage(values, dtype).to(self._device, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        """A host copy that may be read once the next `mark` has been reached."""
        return tensor.to("cpu", non_blocking=True, copy=True)

    def mark(self) -> torch.cuda.Event | None:
        return self._stream.record_event() if self._stream else None

    def keep_if_failed(self, *holders: object) -> None:
        """If a GPU has failed for good, never free these, not even at exit.

        Freeing a pinned buffer records an event in a destructor, where an error aborts the process.
        """
        try:
            for stream in filter(None, (self._stream, *self._other_streams)):
                stream.query()
        except RuntimeError:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(holders))
