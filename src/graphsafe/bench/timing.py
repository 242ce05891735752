"""Repeats measurements, in turns, so that a drift favours none of them."""

import statistics
from collections.abc import Callable

from graphsafe.bench.catalog import Job
from graphsafe.engine.progress import progress_bar

WARM_UPS = 2  # The second may still be choosing between a graph's serial and parallel forms.


def in_turns(job: Job, *contenders: Callable[[], float], warm_ups: int | None = None) -> list[float]:
    """The median of each."""
    rounds, runs = (WARM_UPS if warm_ups is None else warm_ups) + job.repeats, []
    with progress_bar(job.workload, rounds) as show:
        for done in range(1, rounds + 1):
            runs.append([measure() for measure in contenders])
            show(done)
    return [statistics.median(values) for values in zip(*runs[-job.repeats :], strict=True)]
