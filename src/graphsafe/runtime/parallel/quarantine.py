"""Keeps dead buffers from being reused until their branch is joined, within a budget.

Nothing here bears on safety. Plans are made from real addresses, so reuse that comes too soon is
one more dependency, and costs only parallelism.
"""

from __future__ import annotations

import weakref
from bisect import bisect_left
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, count

from torch import UntypedStorage as Storage

from graphsafe.runtime.parallel.budget import NOTHING, Budget, Size
from graphsafe.runtime.parallel.plan import Plan
from graphsafe.runtime.tape import Operation

_SLACK = 8  # Operations.
_LOOKS_AN_OPERATION = 32


class Quarantine:
    """`plan` is the one that the trace would get if no memory were reused, for the operations `planned`."""

    def __init__(self, operations: Sequence[Operation], planned: Sequence[int], plan: Plan) -> None:
        self.budget = Budget()
        self._joined_at = [*range(1, len(operations) + 1)]
        for index, task in zip(planned, _join_points(plan), strict=True):
            self._joined_at[index] = planned[task - 1] + 1
        self._fates: dict[tuple[int, int], tuple[int, int]] = {}  # A result's last use, and its join.
        self._live = self._follow_buffers(operations)
        self._dying, self._joining = (
            defaultdict[int, list[tuple[Storage, int]]](list),
            defaultdict[int, list[int]](list),
        )
        self._dead, self._keys = OrderedDict[int, tuple[Storage, Size]](), count()
        self._lingering = list[tuple[weakref.ref[Storage], Size]]()  # Released, and still held by Python.
        self._held = self._lingers = self._needed = self._scratch = NOTHING

    def before(self, index: int) -> None:
        """Let go of what is joined, and of the oldest of the rest until the operation has room."""
        for key in self._joining.pop(index, ()):
            self._release(key)
        if index % (len(self._lingering) // _LOOKS_AN_OPERATION + 1) == 0:  # A function may keep thousands.
            self._forget_the_freed()
        self._needed = self._live[index] + self._lingers
        while self._dead and not self.budget.allows(self._needed + self._scratch + self._held):
            self._needed += self._release(next(iter(self._dead)))
        self.budget.note(self._needed, self._held)

    def plug(self, index: int, temporaries: Sequence[int], allocate: Callable[[int], Storage]) -> None:
        """An operator frees its temporaries itself. Asking for the same sizes gets the same blocks back."""
        scratch = sum(map(self.budget.size_of, temporaries), NOTHING)
        self._scratch = self._scratch.at_least(scratch)
        self.budget.note(self._needed + scratch, self._held)
        for nbytes in temporaries if self._joined_at[index] > index + 1 else ():
            self._hold(allocate(nbytes), index, self._joined_at[index])

    def after(self, index: int, results: Mapping[int, Storage]) -> None:
        """`results` are its new storages, by their positions among its tensors."""
        for position, storage in results.items():
            # Some results lie on the device only in a capture, such as the seed that attention returns.
            last_use, join = self._fates.get((index, position), (index, self._joined_at[index]))
            self._dying[last_use].append((storage, join))
        for storage, join in self._dying.pop(index, ()):
            self._hold(storage, index, join)

    def release_all(self) -> None:
        self._dying.clear()
        while self._dead:
            self._release(next(iter(self._dead)))

    def _hold(self, storage: Storage, index: int, join: int) -> None:
        key, size = next(self._keys), self.budget.size_of(storage.nbytes())
        self._dead[key], self._held = (storage, size), self._held + size
        self._joining[max(join, index + 1)].append(key)

    def _release(self, key: int) -> Size:
        """Returns what stays in use all the same."""
        if key not in self._dead:
            return NOTHING
        storage, size = self._dead.pop(key)
        self._held -= size
        alive = weakref.ref(storage)
        del storage
        if alive() is None:
            return NOTHING
        self._lingering.append((alive, size))
        self._lingers += size
        return size

    def _forget_the_freed(self) -> None:
        freed = [size for alive, size in self._lingering if alive() is None]
        if freed:
            self._lingers -= sum(freed, NOTHING)
            self._lingering = [it for it in self._lingering if it[0]() is not None]

    def _follow_buffers(self, operations: Sequence[Operation]) -> list[Size]:
        """What is in use during each operation, from its making to its last use."""
        users = defaultdict[int, list[int]](list)
        for index, operation in enumerate(operations):
            for place in (*operation.places(), *(place for _, place in operation.made)):
                users[place.buffer].append(index)
        changes = [NOTHING] * (len(operations) + 1)
        for index, operation in enumerate(operations):
            for position, place in operation.made:
                if place.layout.device.type != "cpu":
                    own, size = users[place.buffer], self.budget.size_of(place.layout.span_bytes)
                    self._fates[index, position] = own[-1], max(self._joined_at[it] for it in own)
                    changes[index] += size
                    changes[own[-1] + 1] -= size
        live = [*accumulate(changes)]
        for size in live:
            self.budget.note(size, NOTHING)
        return live


def _join_points(plan: Plan) -> list[int]:
    """For each task, the first from which all the rest follow it, or could well afford to.

    The second is for a task that needs nothing, such as an `arange`: it would keep all before it unjoined.
    """
    total, heights, clocks = len(plan.after), [1] * len(plan.after), list[list[int]]()
    for task, after in enumerate(plan.after):
        clocks.append([*map(max, zip([-1] * plan.streams, *(clocks[it] for it in after), strict=True))])
        clocks[task][plan.stream[task]] = task
    for task in reversed(range(total)):
        for earlier in plan.after[task]:
            heights[earlier] = max(heights[earlier], heights[task] + 1)
    # Both rise from task to task: what all the rest have waited for, and how near to the end they all are.
    floors = [[*accumulate(reversed(column), min)][::-1] for column in zip(*clocks, strict=True)]
    nearness = [*accumulate((-it for it in reversed(heights)), min)][::-1]
    return [
        max(task + 1, min(bisect_left(floors[stream], task), bisect_left(nearness, _SLACK - heights[task])))
        for task, stream in enumerate(plan.stream)
    ]
