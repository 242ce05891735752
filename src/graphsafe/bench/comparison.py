"""Two ways to do one job, timed in one run."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

WARM_UPS = 2  # The second may still be choosing between a graph's serial and parallel forms.


@dataclass(frozen=True)
class Comparison:
    workload: str
    unit: str
    value: float
    other: str
    other_value: float


def in_turns(repeats: int, *contenders: Callable[[], float]) -> list[float]:
    """The median of each."""
    runs = [[measure() for measure in contenders] for _ in range(WARM_UPS + repeats)]
    return [statistics.median(values) for values in zip(*runs[WARM_UPS:], strict=True)]
