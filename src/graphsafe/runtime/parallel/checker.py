"""Proves a plan free of races. It shares no logic with the planner, and trusts none of its bookkeeping.

The planner walks the tasks in order, with a clock for each stream. This works out the whole order that the
edges imply, as a set of bits for each event, and then sweeps over the addresses.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from itertools import pairwise
from typing import NamedTuple

from graphsafe.runtime.parallel.plan import Access, Plan, Task


class Flaw(NamedTuple):
    reason: str
    tasks: tuple[int, ...] = ()


class _Event(NamedTuple):
    """A task's work, or the reads that a dependent launch makes ahead of it."""

    task: int
    after: Sequence[int]
    accesses: Sequence[Access]


def find_flaw(tasks: Sequence[Task], plan: Plan, streams: int) -> Flaw | None:
    """A barrier must be ordered with all around it, so the stretches between barriers are proved apart."""
    if flaw := _malformed(tasks, plan, streams):
        return flaw
    barriers = (index for index, task in enumerate(tasks) if task.barrier)
    stretches = (range(first, last + 1) for first, last in pairwise([0, *barriers, len(tasks)]))
    return next(filter(None, (_flaw_among(stretch, tasks, plan) for stretch in stretches)), None)


def _flaw_among(stretch: range, tasks: Sequence[Task], plan: Plan) -> Flaw | None:
    events, work_of = _events(stretch, tasks, plan)
    ordered = _ordered_with(events)
    everything, last_on = (1 << len(events)) - 1, dict[int, int]()
    for index, work in work_of.items():
        if (index == len(tasks) or tasks[index].barrier) and ordered[work] != everything:
            loose = events[next(_bits(everything ^ ordered[work]))].task
            return Flaw(
                "a fork is never joined" if index == len(tasks) else "work overlaps a barrier", (loose,)
            )
    if race := _race(events, ordered):
        return Flaw("two tasks race for the same memory", tuple(sorted(events[it].task for it in race)))
    for index, stream in zip(stretch, plan.stream[stretch.start : stretch.stop], strict=False):
        previous, last_on[stream] = last_on.get(stream, index), index
        if not ordered[work_of[index]] >> work_of[previous] & 1:
            return Flaw("two tasks of one stream overlap", (previous, index))
    return None


def _malformed(tasks: Sequence[Task], plan: Plan, streams: int) -> Flaw | None:
    if not len(tasks) == len(plan.stream) == len(plan.after):
        return Flaw("it is a plan for other tasks")
    if not all(0 <= stream < streams for stream in plan.stream):
        return Flaw(f"it uses more than {streams} streams")
    for index, after in enumerate((*plan.after, plan.joined)):
        if not all(0 <= earlier < index for earlier in after):
            return Flaw("a task waits for one that does not come before it")
    for index in plan.dependent:
        if not (0 <= index < len(tasks) and tasks[index].may_be_dependent) or tasks[index].barrier:
            return Flaw("a task that does not wait by itself is launched early")
        if [plan.stream[earlier] for earlier in plan.after[index]] != [plan.stream[index]]:
            return Flaw("the first launch after a fork or a join is dependent", (index,))
    return None


def _events(stretch: range, tasks: Sequence[Task], plan: Plan) -> tuple[list[_Event], dict[int, int]]:
    """Also, for each task, the event that is its work. After the last task comes the return to the caller."""
    events, work_of, starts_after = list[_Event](), dict[int, int](), dict[int, Sequence[int]]()
    for index in stretch:
        task, waits = (tasks[index], plan.after[index]) if index < len(tasks) else (Task(), plan.joined)
        after = [work_of[earlier] for earlier in waits if earlier in stretch]
        dependent = index in plan.dependent
        starts_after[index] = starts_after.get(waits[0], ()) if dependent else tuple(after)
        if dependent and task.early_reads:
            after.append(len(events))
            events.append(_Event(index, starts_after[index], task.early_reads))
        work_of[index] = len(events)
        events.append(_Event(index, after, (*task.accesses, *task.early_reads)))
    return events, work_of


def _ordered_with(events: Sequence[_Event]) -> list[int]:
    """For each event: itself, those that must be over before it, and those that must wait for it."""
    ordered: list[int] = []
    for index, event in enumerate(events):
        known = 1 << index
        for earlier in event.after:
            known |= ordered[earlier]
        ordered.append(known)
    later = defaultdict[int, int](int)
    for index in reversed(range(len(events))):
        known = later.pop(index, 0) | 1 << index
        ordered[index] |= known
        for earlier in events[index].after:
            later[earlier] |= known
    return ordered


class _Users:
    """The events that have an access across the address which the sweep has reached."""

    def __init__(self) -> None:
        self.bits, self._counts = 0, defaultdict[int, int](int)

    def change(self, events: Sequence[int], by: int) -> None:
        for event in events:
            before = self._counts[event]
            self._counts[event] = before + by
            if not (before and before + by):
                self.bits ^= 1 << event


def _race(events: Sequence[_Event], ordered: Sequence[int]) -> tuple[int, int] | None:
    users_of = defaultdict[Access, list[int]](list)
    for index, event in enumerate(events):
        for access in event.accesses:
            users_of[access].append(index)
    readers, writers, endings = _Users(), _Users(), list[tuple[int, Access]]()
    for access, users in sorted(users_of.items()):
        while endings and endings[0][0] <= access.start:
            _, over = heappop(endings)
            (writers if over.writes else readers).change(users_of[over], -1)
        heappush(endings, (access.end, access))
        (writers if access.writes else readers).change(users, 1)
        suspects = cleared = writers.bits | readers.bits if access.writes else writers.bits
        for user in users if suspects else ():
            cleared &= ordered[user]
        for suspect in _bits(suspects ^ cleared):
            if any(_may_clash(access, other) for other in events[suspect].accesses):
                return suspect, next(user for user in users if not ordered[user] >> suspect & 1)
    return None


def _may_clash(one: Access, other: Access) -> bool:
    """Whether some byte of the one, less some byte of the other, could be 0 modulo each of their strides."""
    if not (one.writes or other.writes) or one.end <= other.start or other.end <= one.start:
        return False
    for _, modulus in (*one.repeats, *other.repeats):
        reach = [
            it.run - 1 + sum((count - 1) * stride for count, stride in it.repeats if stride % modulus)
            for it in (one, other)
        ]
        least, most = one.start - other.start - reach[1], one.start - other.start + reach[0]
        if most // modulus * modulus < least:
            return False
    return True


def _bits(bits: int) -> Iterator[int]:
    while bits:
        highest = bits.bit_length() - 1
        yield highest
        bits ^= 1 << highest
