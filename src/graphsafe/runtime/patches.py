"""Replaces an attribute of torch for as long as any thread needs that."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType
from typing import Any

from graphsafe.runtime.source import is_runtime

_LOCK = threading.Lock()
_REPLACES = "graphsafe_replaces"


def unpatched(value: Any, missing: object) -> object:
    """What will be in this value's place once the patches are gone."""
    if type(value) is FunctionType and is_runtime(value.__module__) and _REPLACES in vars(value):
        return vars(value)[_REPLACES] or missing
    return value


class Patches:
    """`wrap` gets a name and its original. What it returns must behave the same for other threads."""

    def __init__(self, owner: Any, names: tuple[str, ...], wrap: Callable[[str, Any], Any]) -> None:
        self._owner, self._names, self._wrap = owner, names, wrap
        self._users: set[object] = set()
        self._own: Mapping[str, Any] | None = None

    @contextmanager
    def applied(self) -> Iterator[None]:
        user = object()
        try:
            with _LOCK:
                self._users.add(user)
                if self._own is None:
                    self._own = {name: vars(self._owner).get(name) for name in self._names}
                    for name in self._names:
                        patch = self._wrap(name, getattr(self._owner, name))
                        vars(patch)[_REPLACES] = self._own[name]
                        setattr(self._owner, name, patch)
            yield
        finally:
            with _LOCK:
                self._users.discard(user)
                if not self._users and self._own is not None:
                    self._remove(self._own)
                    self._own = None

    def _remove(self, own: Mapping[str, Any]) -> None:
        for name, original in own.items():
            if original is not None:
                setattr(self._owner, name, original)
            elif name in vars(self._owner):  # It was inherited.
                delattr(self._owner, name)
