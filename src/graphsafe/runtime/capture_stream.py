"""The streams that captures run on, which must not slow the rest of the process."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch

# It waits for the kernels before it, so that the stream keeps its order.
_EMPTY_KERNEL = b"""
.version 7.8
.target sm_90
.address_size 64
.visible .entry graphsafe_rest() { griddepcontrol.wait; ret; }
\0"""

_idle: defaultdict[torch.device, list[CaptureStream]] = defaultdict(list)


class CaptureStream:
    """One of our own: torch hands its few streams round, and a shared one would bring in others' work."""

    def __init__(self, device: torch.device) -> None:
        from cuda.bindings import driver

        with torch.cuda.device(device):
            torch.cuda.current_stream().query()  # Makes the device's context current on this thread.
            status, self._handle = driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
            if status != driver.CUresult.CUDA_SUCCESS:
                raise RuntimeError(f"cannot create a stream to capture on: {status}")
            self._empty_kernel = _load_empty_kernel()
        self._device, self.stream = device, torch.cuda.ExternalStream(int(self._handle), device)

    @classmethod
    def borrow(cls, device: torch.device) -> CaptureStream:
        """For one recording alone: its function may launch here from a section, while other threads capture.

        The last one that came back, since a pool reuses memory only within a stream.
        """
        return _idle[device].pop() if _idle[device] else cls(device)

    def give_back(self) -> None:
        """Its device must be current."""
        self._rest()
        _idle[self._device].append(self)

    def _rest(self) -> None:
        """End the stream's run of ordinary launches, with a dependent one.

        Once two streams have each had eight in a row, every kernel of every graph takes 0.18 us longer, even
        while those streams are idle (H100, driver 580). torch makes two at the start of each capture.
        """
        from cuda.bindings import driver

        if self._empty_kernel is None:
            return
        dependent, launch = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
        dependent.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        dependent.value.programmaticStreamSerializationAllowed = 1
        launch.gridDimX = launch.gridDimY = launch.gridDimZ = 1
        launch.blockDimX = launch.blockDimY = launch.blockDimZ = 1
        launch.hStream, launch.attrs, launch.numAttrs = self._handle, [dependent], 1
        driver.cuLaunchKernelEx(launch, self._empty_kernel, 0, 0)  # Only speed depends on its success.


def _load_empty_kernel() -> Any:
    """None on a GPU without dependent launches, or where the driver may not compile."""
    from cuda.bindings import driver

    status, module = driver.cuModuleLoadData(_EMPTY_KERNEL)
    if status == driver.CUresult.CUDA_SUCCESS:
        status, kernel = driver.cuModuleGetFunction(module, b"graphsafe_rest")
    return kernel if status == driver.CUresult.CUDA_SUCCESS else None
