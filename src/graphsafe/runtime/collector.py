"""Keeps finalizers out of captures. Destroying a CUDA object while one is open can abort the process."""

import gc
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

Result = TypeVar("Result")
_BURST_SECONDS = 30.0
_FROZEN_BY_THE_INTERPRETER = 2_000  # Python 3.12 keeps a few hundred immortal objects frozen.

_one_capture_at_a_time = threading.RLock()
_last_capture: float | None = None
_deferred: list[object] | None = None
_holders = 0  # More than one while captures wait in eager sections.
_froze = _was_enabled = False


@contextmanager
def held_off() -> Iterator[None]:
    """Inside, the collector does not start by itself, and a forced collection finds no older garbage."""
    global _last_capture, _deferred, _holders, _froze, _was_enabled
    with _one_capture_at_a_time:
        if not _holders:
            # Thawing is all or nothing, so an application's frozen heap is left alone. It collects quickly.
            _froze, _was_enabled = gc.get_freeze_count() < _FROZEN_BY_THE_INTERPRETER, gc.isenabled()
            # Dead graphs hold much memory. Before the first capture there are none.
            if not _froze or (_last_capture and time.monotonic() - _last_capture > _BURST_SECONDS):
                gc.collect()
        try:
            _holders += 1
            gc.disable()
            if _froze:
                gc.freeze()
            _deferred = []
            yield
        finally:
            _holders -= 1
            _deferred, _last_capture = [] if _holders else None, time.monotonic()
            if _froze and not _holders:
                gc.unfreeze()
            if _was_enabled and not _holders:
                gc.enable()


def letting_others_capture(section: Callable[[], Result]) -> Result:
    """No capture is open between two segments, and a section may wait for a thread that needs to open one."""
    _one_capture_at_a_time.release()
    try:
        return section()
    finally:
        _one_capture_at_a_time.acquire()


def outlive_capture(resource: object) -> None:
    """If a capture is open on any thread, keep this alive until it closes."""
    if (deferred := _deferred) is not None:
        deferred.append(resource)


def collect_if_testing() -> None:
    if os.environ.get("GRAPHSAFE_COLLECT_IN_CAPTURE") == "1":
        gc.collect()
