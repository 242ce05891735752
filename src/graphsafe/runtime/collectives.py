"""Lets a log name a process group, and run its collectives again, without keeping the group alive."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from graphsafe.runtime import private


class WeakGroup:
    """gloo's threads end only with the last reference to their group. At exit, they may abort the process."""

    def __init__(self, group: Any) -> None:
        self.get: Callable[[], Any] = weakref.ref(group)
        self._was_registered = private.group_is_registered(group)  # One that is made by hand never is.

    @property
    def destroyed(self) -> bool:
        group = self.get()
        return group is None or (self._was_registered and not private.group_is_registered(group))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WeakGroup) and self.get == other.get

    def __repr__(self) -> str:
        return "a process group"


def run_logged(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call an operator. A collective is waited for, since the caller's own wait is in no log."""
    if operator.namespace != "c10d":
        return operator(*args, **kwargs)
    result = operator(*(private.boxed(it.get()) if type(it) is WeakGroup else it for it in args), **kwargs)
    for work in result if isinstance(result, tuple) else (result,):
        if isinstance(work, torch.ScriptObject):
            work.wait()  # type: ignore[attr-defined]
    return result
