"""Fits kernels to the device's shared memory.

What a kernel takes depends on the architecture and on Triton's version, so only the compiler can tell.
An operator offers its launches from the fastest to the smallest, and the first that fits is run.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from graphsafe.errors import InputError
from graphsafe.kernels.gpu.launch import shared_memory

_TUNED_FOR_BYTES = 227 << 10  # Every first choice fits in an H100's, and asking would slow each launch.


class Launch:
    """`kernel[grid](out, *arguments, **options)`, not yet run."""

    def __init__(
        self, kernel: Any, grid: tuple[int, ...], out: torch.Tensor, /, *arguments: Any, **options: Any
    ) -> None:
        self.kernel, self.grid, self.device = kernel, grid, out.device
        self.arguments, self.options = (out, *arguments), options

    def fits(self) -> bool:
        if (room := shared_memory(self.device)) >= _TUNED_FOR_BYTES:
            return True
        compiled = self.kernel.run(*self.arguments, grid=self.grid, warmup=True, **self.options)
        return compiled is None or compiled.metadata.shared <= room  # The interpreter compiles nothing.


def run_first_that_fits(launches: Iterable[Launch]) -> None:
    for launch in launches:
        if launch.fits():
            launch.kernel[launch.grid](*launch.arguments, **launch.options)
            return
    raise InputError(
        f"this model is too wide for {launch.device}: even the smallest form of {launch.kernel.__name__} "
        f"needs more than its {shared_memory(launch.device):,} bytes of shared memory"
    )


def halvings(sizes: tuple[int, ...], least: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """These sizes, and then again and again with the largest halved, until each is at its least."""
    yield sizes
    while free := [at for at, size in enumerate(sizes) if size > least[at]]:
        at = max(free, key=sizes.__getitem__)
        sizes = (*sizes[:at], max(sizes[at] // 2, least[at]), *sizes[at + 1 :])
        yield sizes
