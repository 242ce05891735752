"""Lets a log name a process group, and run its collectives again, without keeping the group alive."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graphsafe.runtime import private


class WeakGroup:
    """gloo's threads end only with the last reference to their group. At exit, they may abort the process."""

    def __init__(self, group: Any) -> None:
        self.get: Callable[[], Any] = weakref.ref(group)
        self.rank, self.size = group.rank(), group.size()
        self.was_registered = private.group_is_registered(group)
        # One that is made by hand never is. It has no end that all ranks see, so they go on voting in it.
        self._store = None if self.was_registered else group.get_group_store()

    @property
    def destroyed(self) -> bool:
        return self.was_registered and not private.group_is_registered(self.get())

    @property
    def store(self) -> Any:
        """Do not keep it: the next group at the same port or file would find this one's keys."""
        return self.get().get_group_store() if self.was_registered else self._store

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WeakGroup) and self.get == other.get

    def __repr__(self) -> str:
        return "a process group"


def with_weak_groups(operator: Any, args: Sequence[Any]) -> Sequence[Any]:
    """The arguments for a log. Only a group whose end the runtime will notice is held weakly."""
    if operator.namespace != "c10d":
        return args
    groups = map(private.process_group, args)
    return [
        WeakGroup(group) if private.group_is_registered(group) else value
        for value, group in zip(args, groups, strict=True)
    ]


def run_logged(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call an operator. A collective is waited for, since the caller's own wait is in no log."""
    if operator.namespace != "c10d":
        return operator(*args, **kwargs)
    result = operator(*(private.boxed(it.get()) if type(it) is WeakGroup else it for it in args), **kwargs)
    for value in result if isinstance(result, tuple) else (result,):
        if (work := private.pending_work(value)) is not None:
            work.wait()
    return result
