"""The grad and autocast modes of a moment, kept so that code can later run under them again."""

from __future__ import annotations

from contextlib import ExitStack
from typing import NamedTuple

import torch


class Modes(NamedTuple):
    grad: bool
    inference: bool
    autocast: tuple[tuple[bool, torch.dtype], ...]

    @staticmethod
    def current() -> Modes:
        casts = [(torch.is_autocast_enabled(it), torch.get_autocast_dtype(it)) for it in ("cuda", "cpu")]
        return Modes(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), tuple(casts))

    def entered(self) -> ExitStack:
        stack = ExitStack()
        if self == Modes.current():
            return stack
        stack.enter_context(torch.inference_mode(self.inference))
        stack.enter_context(torch.set_grad_enabled(self.grad))
        for device, (enabled, dtype) in zip(("cuda", "cpu"), self.autocast, strict=True):
            if enabled or torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, dtype, enabled))
        return stack
