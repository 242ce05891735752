"""Warnings that a call issues. Each replay issues them again, so the user's filters decide what is shown."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any


@dataclass(frozen=True, eq=False)
class Warned:
    message: Any
    category: type[Warning]
    file: str
    line: int
    namespace: dict[str, Any]

    @staticmethod
    def by_call(
        frame: FrameType,
        message: Any,
        category: Any = None,
        stacklevel: int = 1,
        source: object = None,
        skip_file_prefixes: Sequence[str] = (),
    ) -> Warned:
        """Given the arguments of `warnings.warn`."""
        skipped = tuple(skip_file_prefixes)
        for _ in range(max(stacklevel, 2 if skipped else 1) - 1):
            frame = frame.f_back or frame
            while frame.f_back and frame.f_code.co_filename.startswith(skipped):
                frame = frame.f_back
        category = type(message) if isinstance(message, Warning) else category or UserWarning
        return Warned(message, category, frame.f_code.co_filename, frame.f_lineno, frame.f_globals)

    def issue(self) -> None:
        registry = self.namespace.setdefault("__warningregistry__", {})
        warnings.warn_explicit(self.message, self.category, self.file, self.line, self._module, registry)

    def action(self) -> str:
        """What the filters now say to do with it."""
        for action, text, category, module, line in warnings.filters:
            fits = _matches(text, str(self.message)) and _matches(module, self._module)
            if fits and issubclass(self.category, category) and line in (0, self.line):
                return action
        return "default"

    def would_raise(self) -> bool:
        return self.action() == "error"

    @property
    def _module(self) -> str:
        return str(self.namespace.get("__name__", "<string>"))


class _OnThisThread:
    """A filter's pattern for the module."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, module: str) -> bool:
        return threading.get_ident() == self._thread


@contextmanager
def silenced() -> Iterator[None]:
    """Ignore this thread's warnings. `catch_warnings` would silence every thread, and forget what was shown."""
    filters: Any = warnings.filters
    entry = ("ignore", None, Warning, _OnThisThread(), 0)
    try:
        filters.insert(0, entry)
        yield
    finally:
        if entry in filters:
            filters.remove(entry)


def filters_now() -> list[object]:
    return [it for it in warnings.filters if not isinstance(it[3], _OnThisThread)]


def _matches(pattern: Any, text: str) -> bool:
    return pattern is None or (pattern == text if isinstance(pattern, str) else bool(pattern.match(text)))
