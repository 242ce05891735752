"""Measures what a graph saves: its first few real replays, beside a few eager runs made on request."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

_SAMPLES = 5
_EAGER_SECONDS = 0.5
_WORTHWHILE = 1.05


class Stopwatch:
    def __init__(self) -> None:
        self.wanted = _SAMPLES
        self.eager: float | None = None
        self._replays: list[tuple[float, float, list[torch.cuda.Event]]] = []

    @property
    def has_replays(self) -> bool:
        return bool(self._replays)

    def time_replay(self, replay: Callable[[], Any], started: float, device: torch.device) -> Any:
        """It never waits for the device. `started` is when the call began, before its guards."""
        self.wanted -= 1
        guards = time.perf_counter() - started
        events = [timing_event(device)] if device.type == "cuda" else []
        before = time.perf_counter()
        result = replay()
        host = time.perf_counter() - before
        self._replays.append((guards, host, events and [*events, timing_event(device)]))
        return result

    def time_eager(self, run: Callable[[], object], reset: Callable[[], None], device: torch.device) -> None:
        times: list[float] = []
        while len(times) < 2 or (len(times) <= _SAMPLES and sum(times) < _EAGER_SECONDS):
            _wait(device)
            started = time.perf_counter()
            try:
                run()
                _wait(device)
                times.append(time.perf_counter() - started)
            finally:
                reset()
        self.eager = statistics.median(times[1:])

    def describe(self, hint: str) -> str | None:
        if not self._replays:
            return None
        replay = statistics.median(
            guards + max(host, _between(events)) for guards, host, events in self._replays
        )
        took = f"a replay of the latest graph takes {_duration(replay)}"
        if self.eager is None:
            return f"{took}; {hint}"
        ratio = self.eager / replay
        verdict = f"{ratio:.1f}x" if ratio >= _WORTHWHILE else f"none, {ratio:.2f}x [H30]"
        return f"{verdict}: {took}, an eager call {_duration(self.eager)}"


def timing_event(device: torch.device) -> torch.cuda.Event:
    return torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=True))


def _between(events: list[torch.cuda.Event]) -> float:
    if not events:
        return 0.0
    events[1].synchronize()
    return events[0].elapsed_time(events[1]) / 1e3


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"
