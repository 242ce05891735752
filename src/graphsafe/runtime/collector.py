"""Keeps finalizers out of captures. Destroying a CUDA object while one is open can abort the process."""

import gc
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_BURST_SECONDS = 30.0
_FROZEN_BY_THE_INTERPRETER = 2_000  # Python 3.12 keeps a few hundred immortal objects frozen.

_one_capture_at_a_time = threading.RLock()
_last_capture = -float("inf")
_deferred: list[object] | None = None


@contextmanager
def held_off() -> Iterator[None]:
    """Inside, the collector does not start by itself, and a forced collection finds no older garbage."""
    global _last_capture, _deferred
    with _one_capture_at_a_time:
        # Thawing is all or nothing, so an application's frozen heap is left alone. It is cheap to collect.
        freeze = gc.get_freeze_count() < _FROZEN_BY_THE_INTERPRETER
        if not freeze or time.monotonic() - _last_capture > _BURST_SECONDS:
            gc.collect()
        enabled = gc.isenabled()
        try:
            gc.disable()
            if freeze:
                gc.freeze()
            _deferred = []
            yield
        finally:
            _deferred = None
            _last_capture = time.monotonic()
            if freeze:
                gc.unfreeze()
            if enabled:
                gc.enable()


def outlive_capture(resource: object) -> None:
    """If a capture is open on any thread, keep this alive until it closes."""
    if (deferred := _deferred) is not None:
        deferred.append(resource)


def collect_if_testing() -> None:
    if os.environ.get("GRAPHSAFE_COLLECT_IN_CAPTURE") == "1":
        gc.collect()
