"""Has the ranks of a collective agree on how to run each call, before any of them starts it.

Votes go through the group's store and not through a collective, so a rank that never votes cannot
mistake one for its own traffic.
"""

from __future__ import annotations

import enum
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch

from graphsafe.runtime import private
from graphsafe.runtime.collectives import WeakGroup
from graphsafe.runtime.operator_mode import OperatorMode
from graphsafe.runtime.operators import groups_of

_JOIN_TIMEOUT = timedelta(seconds=10)  # The ranks have just met in a collective, so they are close together.


class Stand(enum.IntEnum):
    """The most that a rank can do with a call. All do the least of these."""

    BLOCKED = 0
    OBSERVE = 1
    CAPTURE = 2
    REPLAY = 3


class _Ballot:
    """One function's votes in one group."""

    def __init__(self, group: WeakGroup, name: str) -> None:
        self.group, self._round = group, 0
        opened = self._store(name).add(f"opened by {group.rank}", 1)  # Functions may share a name.
        self._prefix = f"{name}/{opened}"
        store = self._store(self._prefix)
        if store.add("joined", 1) == group.size:
            store.compare_set("who", "", "all")
        with suppress(RuntimeError):
            store.wait(["who"], _JOIN_TIMEOUT)
        self.complete = store.compare_set("who", "", "some") == b"all"

    def vote(self, stand: Stand) -> Stand:
        group = self.group
        if group.size == 1 or group.destroyed:
            return stand
        self._round += 1
        store = self._store(self._prefix)
        store.set(f"{self._round}/{group.rank}", str(int(stand)))
        votes = store.multi_get([f"{self._round}/{rank}" for rank in range(group.size)])
        if self._round > 1:  # Whoever votes in this round has read the last.
            with suppress(RuntimeError):  # Some stores cannot delete.
                store.delete_key(f"{self._round - 1}/{group.rank}")
        return Stand(min(map(int, votes)))

    def _store(self, prefix: str) -> torch.distributed.Store:
        return torch.distributed.PrefixStore(f"graphsafe/{prefix}", self.group.store)


class Ranks:
    """Every call that runs a collective votes once, from the second such call on."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.ballots: list[_Ballot] = []

    @property
    def all_take_part(self) -> bool:
        return all(ballot.complete for ballot in self.ballots)

    def meet(self, groups: list[WeakGroup], device: torch.device) -> None:
        known = [ballot.group for ballot in self.ballots]
        new = [group for group in groups if not (group.destroyed or group in known)]
        if new and device.type == "cuda":  # Until then, a rank that still compiles may be far behind.
            torch.cuda.current_stream(device).synchronize()
        self.ballots += [_Ballot(group, self._name) for group in new]

    def drop_destroyed(self) -> bool:
        count, self.ballots = len(self.ballots), [it for it in self.ballots if not it.group.destroyed]
        return len(self.ballots) < count

    def agree(self, stand: Stand) -> Stand:
        for ballot in self.ballots:
            stand = ballot.vote(stand) if ballot.complete else Stand.BLOCKED
        return stand


class LateVote(OperatorMode):
    """For an eager call that may or may not run a collective: votes just before the first."""

    def __init__(self, ranks: Ranks, stand: Stand) -> None:
        super().__init__()
        self._ranks: Ranks | None = ranks
        self._stand = stand

    def dispatch(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._ranks and isinstance(operator, private.Operator) and groups_of(operator, args):
            ranks, self._ranks = self._ranks, None
            ranks.agree(self._stand)
        return operator(*args, **kwargs)
