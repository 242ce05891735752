"""Runs independent operations at once. Nothing here is imported for `streams=1`."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from graphsafe.runtime.backend import Backend, Recording
from graphsafe.runtime.cuda import CudaBackend
from graphsafe.runtime.options import AUTO_STREAMS
from graphsafe.runtime.parallel import planner
from graphsafe.runtime.parallel.branching import BranchingRecording
from graphsafe.runtime.parallel.plan import Plan
from graphsafe.runtime.parallel.quarantine import Quarantine
from graphsafe.runtime.parallel.schedule import with_regular_joins
from graphsafe.runtime.parallel.shuffling import ShufflingRecording
from graphsafe.runtime.parallel.tasks import logical_tasks
from graphsafe.runtime.trace import Trace


def begin(
    backend: Backend, generators: Sequence[torch.Generator], trace: Trace, streams: int | str
) -> Recording:
    """A recording that will be planned, unless that can gain nothing."""
    count, timed = (streams, False) if isinstance(streams, int) else (AUTO_STREAMS, True)
    if not isinstance(backend, CudaBackend):
        return ShufflingRecording(count, timed=timed)
    try:
        quarantine = _quarantine_for(trace, count)
    except Exception:  # The plan that counts is made later, and will say what is wrong.
        quarantine = Quarantine(trace.operations, (), Plan((), (), ()))
    if quarantine is None:
        return backend.begin(generators)
    return BranchingRecording(backend, generators, trace, quarantine, count, timed=timed)


def _quarantine_for(trace: Trace, streams: int) -> Quarantine | None:
    """None if the trace would be one chain even if it reused no memory."""
    on_device = (index for index, operation in enumerate(trace.operations) if not operation.constant)
    tasks = logical_tasks(trace.operations, on_device, trace.addresses, barriers=trace.on_host)
    ideal = planner.make_plan(with_regular_joins(tasks.values()), streams)
    return None if ideal.streams == 1 else Quarantine(trace.operations, [*tasks], ideal)
