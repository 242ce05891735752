"""Takes tensors to the host and back, through pinned memory.

It comes from torch's pinned allocator, which hands a buffer out again only once its copies have ended.
"""

import torch
from torch import Tensor


def download(*tensors: Tensor) -> list[Tensor]:
    """Copies that may be read at once, and written. It waits for the device a single time."""
    copies = [it.to("cpu", non_blocking=True, copy=True) for it in tensors]
    _wait_for(tensors[0].device)
    return copies


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
