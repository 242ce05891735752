"""A segment's checked plan, with what is needed to report on it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphsafe.errors import first_line
from graphsafe.runtime.parallel import checker, planner
from graphsafe.runtime.parallel.plan import Plan, Task
from graphsafe.runtime.report import INDIVISIBLE

# The checker needs a bit for each pair of tasks between two barriers. A join this rare costs nothing.
_STRETCH, _JOIN = 1024, Task(barrier="a regular join")


class Label(NamedTuple):
    operation: int  # Its index in the trace, or for launches that nobody logged, that of the next one.
    barrier: str = ""
    launches: int = 1
    logged: bool = True


class NoPlanError(Exception):
    pass


def reason_of(error: Exception) -> str:
    return str(error) if isinstance(error, NoPlanError) else f"planning failed: {first_line(error)}"


@dataclass
class Schedule:
    operations: range
    labels: Sequence[Label] = ()
    plan: Plan | None = None
    in_use: bool = False
    was_refused: bool = False
    verdict: str = INDIVISIBLE

    @property
    def streams(self) -> int:
        return self.plan.streams if self.plan and self.in_use else 1

    @property
    def importance(self) -> tuple[int, ...]:
        """Which of a graph's segments its user would most want to hear of."""
        return self.streams, self.was_refused, self.plan is not None, len(self.operations)

    def refuse(self, error: Exception) -> None:
        """Whatever went wrong, the serial graph is there to serve."""
        self.plan, self.in_use, self.was_refused = None, False, True
        self.verdict = f"serial, because {reason_of(error)}"


def with_regular_joins(tasks: Iterable[Task]) -> list[Task]:
    return [task if number % _STRETCH else _JOIN for number, task in enumerate(tasks, 1)]


def checked_plan(tasks: Sequence[Task], streams: int) -> Plan | None:
    """None if the tasks are one chain."""
    tasks = with_regular_joins(tasks)
    plan = planner.make_plan(tasks, streams)
    if plan.streams == 1:
        return None
    if flaw := checker.find_flaw(tasks, plan, streams):
        raise NoPlanError(f"the checker rejected its plan: {flaw.reason}")
    return plan
