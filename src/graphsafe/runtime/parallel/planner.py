"""Puts tasks on streams, in one pass, with the fewest waits that keep conflicting ones in order."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from graphsafe.runtime.parallel.ledger import Ledger
from graphsafe.runtime.parallel.plan import Plan, Task

Clock = list[int]  # For each stream, the last of its tasks that is known to be over.
_NONE = -1


def make_plan(tasks: Sequence[Task], streams: int) -> Plan:
    planner = _Planner(streams)
    for task in tasks:
        planner.add(task)
    joined, _ = planner.fewest_waits(planner.tails)
    return Plan(tuple(planner.stream), tuple(planner.after), joined, planner.dependent_launches(tasks))


class _Planner:
    def __init__(self, streams: int) -> None:
        self.stream: list[int] = []
        self.after: list[tuple[int, ...]] = []
        self.tails = [_NONE] * streams
        self._clocks: list[Clock] = []  # As each task ends.
        self._early_writers: list[list[int]] = []
        self._ledger, self._barrier = Ledger(streams), _NONE

    def add(self, task: Task) -> None:
        index, ledger = len(self.stream), self._ledger
        self._early_writers.append([it for read in task.early_reads for it in ledger.conflicts(read)])
        if task.barrier:
            needs, stream = set(self.tails), 0
            self._ledger, self._barrier = Ledger(len(self.tails)), index
        else:
            accesses = [*map(ledger.simplified, task.accesses)]
            needs = {self._barrier, *(it for access in accesses for it in ledger.conflicts(access))}
            stream = self._stream_for(needs)
            for access in accesses:
                ledger.note(access, index, stream)
        after, clock = self.fewest_waits({*needs, self.tails[stream]})
        clock[stream] = self.tails[stream] = index
        self.stream.append(stream)
        self.after.append(after)
        self._clocks.append(clock)

    def fewest_waits(self, needs: Collection[int]) -> tuple[tuple[int, ...], Clock]:
        """Without those that another of them has waited for. Also all that is over once they are."""
        waits, clock = [], [_NONE] * len(self.tails)
        for task in sorted(needs, reverse=True):
            if task != _NONE and clock[self.stream[task]] < task:
                waits.append(task)
                clock = [*map(max, clock, self._clocks[task])]
        return tuple(waits), clock

    def _stream_for(self, needs: Collection[int]) -> int:
        """Go on from something that it needs; else a stream with nothing left to do; else the idlest."""
        waits, clock = self.fewest_waits(needs)
        for task in waits:
            if self.tails[self.stream[task]] == task:
                return self.stream[task]
        free = (stream for stream, tail in enumerate(self.tails) if tail <= clock[stream])
        return next(free, self.tails.index(min(self.tails)))

    def dependent_launches(self, tasks: Sequence[Task]) -> frozenset[int]:
        """Only for a task that waits for no other stream, and whose early reads were written in time."""
        head_of: dict[int, int] = {}  # The ordinary launch with which a run of dependent ones begins.
        for index, (task, after) in enumerate(zip(tasks, self.after, strict=True)):
            if not task.may_be_dependent or len(after) != 1 or self.stream[after[0]] != self.stream[index]:
                continue
            head = head_of.get(after[0], after[0])
            _, over = self.fewest_waits(self.after[head])
            settled = all(writer <= over[self.stream[writer]] for writer in self._early_writers[index])
            if settled and not (task.barrier or tasks[head].barrier):
                head_of[index] = head
        return frozenset(head_of)
