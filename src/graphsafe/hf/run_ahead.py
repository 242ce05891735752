"""Lets `generate` queue the next step before it learns whether the last one ended the sequence.

transformers has that mechanism, and uses it only for code that it compiled itself. Without it, the GPU
idles through all of the loop's Python.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from transformers.generation import utils


class _Wanted(threading.local):
    now = False


_wanted = _Wanted()


@contextmanager
def running_ahead(wanted: bool) -> Iterator[None]:
    _install()
    before, _wanted.now = _wanted.now, wanted
    try:
        yield
    finally:
        _wanted.now = before


@cache
def _install() -> None:
    original: Any = getattr(utils, "DeferredStopCheck", None)
    if original is None:
        return

    class DeferredStopCheck(original):
        """The step that turns out to be one too many also gives its random draws back."""

        def __init__(self, input_ids: torch.Tensor, *args: Any, **kwargs: Any) -> None:
            super().__init__(input_ids, *args, **kwargs)
            ours = _wanted.now and input_ids.is_cuda
            self._generator = torch.cuda.default_generators[input_ids.device.index] if ours else None
            self._offsets: list[int] = []

        @staticmethod
        def is_supported(
            device: torch.device,
            cache: Any,
            cache_is_returned: bool,
            is_assistant: bool,
            *args: Any,
            **kwargs: Any,
        ) -> bool:
            ours = _wanted.now and device.type == "cuda" and not (cache_is_returned or is_assistant)
            return ours or original.is_supported(
                device, cache, cache_is_returned, is_assistant, *args, **kwargs
            )

        def __call__(self, *args: Any, **kwargs: Any) -> bool:
            if self._generator:
                self._offsets = [*self._offsets[-1:], self._generator.get_offset()]
            return super().__call__(*args, **kwargs)

        def finish(self) -> int:
            undone = super().finish()
            if undone and self._generator:
                self._generator.set_offset(self._offsets[0])
            return undone

    utils.DeferredStopCheck = DeferredStopCheck
