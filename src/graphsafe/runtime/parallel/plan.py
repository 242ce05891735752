"""What the planner is given and what it returns. This is all that it shares with the checker."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple


class Access(NamedTuple):
    """`run` bytes from `start`, repeated along each (count, stride). The smallest stride comes first."""

    start: int
    end: int
    run: int
    repeats: tuple[tuple[int, int], ...]
    writes: bool

    @staticmethod
    def of_block(start: int, size: int, *, writes: bool = True) -> Access:
        return Access(start, start + size, size, (), writes)


class Task(NamedTuple):
    """Work that is scheduled as a whole: one operation, or launches that nobody logged."""

    accesses: tuple[Access, ...] = ()
    barrier: str = ""  # Why it may touch anything.
    may_be_dependent: bool = False  # It can be launched while the task before it still runs,
    early_reads: tuple[Access, ...] = ()  # and then makes these reads before it waits.


@dataclass(frozen=True)
class Plan:
    """Tasks are numbered in the program's order."""

    stream: tuple[int, ...]
    after: tuple[tuple[int, ...], ...]  # The tasks that each waits for directly, on any stream.
    joined: tuple[int, ...]  # Those that the caller waits for.
    dependent: frozenset[int] = frozenset()  # Those that start early, and wait by themselves.

    @cached_property
    def streams(self) -> int:
        return max(self.stream, default=0) + 1
