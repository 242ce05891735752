"""Puts Python containers and variables back as they were."""

from collections import deque
from collections.abc import Callable
from functools import partial
from operator import is_
from typing import Any


class Undo:
    """A `Snapshot` fills it during its walk."""

    def __init__(self) -> None:
        self._entries: list[tuple[Callable[[], bool], Callable[[], None]]] = []

    def note_container(self, container: Any) -> None:
        if isinstance(container, (dict, list, set, deque)):
            items = _items(container)
            self._entries.append((partial(_differs, container, items), partial(_refill, container, items)))

    def note_variable(self, read: Callable[[], object], write: Callable[[object], None]) -> None:
        value = read()
        self._entries.append((lambda: read() is not value, partial(write, value)))

    def keep_only_changed(self) -> None:
        self._entries = [entry for entry in self._entries if entry[0]()]

    def apply(self) -> bool:
        """True if anything had changed."""
        self.keep_only_changed()
        for _, restore in reversed(self._entries):
            restore()
        return bool(self._entries)


def _items(container: Any) -> list[Any]:
    return (
        [part for pair in container.items() for part in pair] if isinstance(container, dict) else [*container]
    )


def _differs(container: Any, items: list[Any]) -> bool:
    now = _items(container)
    return len(now) != len(items) or not all(map(is_, now, items))


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)
