"""Notices when the guards may be all that keeps alive an object which a call reaches by a weak reference."""

import sys
import weakref
from collections.abc import Iterable
from typing import Any

Counts = dict[int, tuple[weakref.ref[Any], int]]  # By id: the object, and how many held it when last counted.


class Referents:
    """Once the program has let go of one, an eager call would find its reference dead."""

    def __init__(self) -> None:
        self.only_weak: Counts = {}
        self.others: Counts = {}  # The guards reach these by other ways too, so they fail first.

    def add(self, referents: Iterable[tuple[weakref.ref[Any], bool]]) -> None:
        for reference, only_weak in referents:
            (self.only_weak if only_weak else self.others)[id(reference())] = reference, 0

    def recount(self) -> None:
        """After the guards have taken or dropped references of their own."""
        for counts in (self.only_weak, self.others):
            for key, (reference, _) in [*counts.items()]:
                counts[key] = reference, _holders(reference)
                if reference() is None:
                    del counts[key]

    @staticmethod
    def any_lost_a_holder(counts: Counts) -> bool:
        return any(_holders(reference) < count for reference, count in counts.values())

    def clear(self) -> None:
        self.only_weak.clear()
        self.others.clear()


def _holders(reference: weakref.ref[Any]) -> int:
    return sys.getrefcount(reference())
