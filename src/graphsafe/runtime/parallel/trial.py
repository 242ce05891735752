"""Launches a parallel graph, or times it against the serial one on real calls and keeps the faster."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from graphsafe.runtime import collector, private
from graphsafe.runtime.gain import timing_event
from graphsafe.runtime.parallel.driver import Instance
from graphsafe.runtime.parallel.schedule import Schedule

_PAIRS = 7  # After one that is disregarded, since first launches are slow.
_WORTHWHILE = 1.01
_CALL_SECONDS = 30e-6  # What a call costs the host in any case. A device that is done sooner only waits.


class _Sample(NamedTuple):
    host: float
    start: torch.cuda.Event
    end: torch.cuda.Event

    @property
    def seconds(self) -> float:
        return max(self.host + _CALL_SECONDS, self.start.elapsed_time(self.end) / 1e3)


class Rewired:
    """With a `serial` graph there is a trial, in which the two take turns. It never waits for the device."""

    def __init__(
        self,
        schedule: Schedule,
        parallel: Instance,
        serial: Instance | None,
        prologue: Callable[[], None] | None,
        device: torch.device,
    ) -> None:
        self._schedule, self._prologue, self._device, self._index = schedule, prologue, device, device.index
        self._chosen, self._rival = parallel, serial
        self._samples: list[_Sample] = []
        schedule.in_use, schedule.verdict = True, "being timed against one stream" if serial else "as asked"

    def replay(self) -> None:
        if self._prologue:
            self._prologue()
        if self._rival is None:
            self._launch(self._chosen)
        elif len(self._samples) < 2 * (_PAIRS + 1):
            # Parallel, serial, serial, parallel: a drift, or calls that alternate, then favour neither.
            self._time(self._rival if (len(self._samples) + 1) & 2 else self._chosen)
        else:
            if self._samples[-1].end.query():
                self._decide(self._rival)
            self._launch(self._chosen)

    def _launch(self, instance: Instance) -> None:
        stream = private.raw_current_stream(self._index)
        if private.current_device() != self._index or not instance.try_launch(stream):
            with torch.cuda.device(self._device):
                torch.cuda.current_stream().query()  # Makes the device's context current on this thread.
                instance.launch(stream)

    def _time(self, instance: Instance) -> None:
        start, began = timing_event(self._device), time.perf_counter()
        self._launch(instance)
        self._samples.append(_Sample(time.perf_counter() - began, start, timing_event(self._device)))

    def _decide(self, serial: Instance) -> None:
        times = [sample.seconds for sample in self._samples]
        ratios = [second / first for first, second in zip(times[::2], times[1::2], strict=True)]
        gain = statistics.median(1 / it if pair % 2 else it for pair, it in enumerate(ratios) if pair)
        schedule = self._schedule
        schedule.in_use = gain >= _WORTHWHILE
        if schedule.in_use:
            schedule.verdict = f"{gain:.2f} times as fast as one stream"
        else:
            schedule.verdict = f"serial, because its plan was only {gain:.2f} times as fast"
            self._chosen, serial = serial, self._chosen
        collector.outlive_capture((serial, self._samples))
        self._rival, self._samples = None, []
