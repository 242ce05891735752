"""Warnings that a call issues. Each replay issues them again, so the user's filters decide what is shown."""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

from graphsafe.runtime.source import is_runtime


class Moment(NamedTuple):
    """How far a call has got."""

    operations: int = 0
    in_operator: bool = False  # In the body of the next one.


class _Clock(threading.local):
    def __init__(self) -> None:
        self.read: Callable[[], Moment] = Moment


_clock = _Clock()


@contextmanager
def timed_by(read: Callable[[], Moment]) -> Iterator[None]:
    before = _clock.read
    try:
        _clock.read = read
        yield
    finally:
        _clock.read = before


@dataclass(frozen=True, eq=False)
class Warned:
    message: Any
    category: type[Warning]
    file: str
    line: int
    namespace: dict[str, Any]
    moment: Moment
    # If it names a frame outside the graphed function, which each call has its own of: how far up that is.
    levels_outside: int
    skipped: tuple[str, ...]

    @staticmethod
    def by_call(
        frame: FrameType,
        message: Any,
        category: Any = None,
        stacklevel: int = 1,
        source: object = None,
        skip_file_prefixes: Sequence[str] = (),
    ) -> Warned:
        """Given the arguments of a `warnings.warn` that is about to run."""
        skipped, outside = tuple(skip_file_prefixes), 0
        levels = max(stacklevel, 2 if skipped else 1) - 1
        named = unaided = frame
        for _ in range(levels):
            below, named, unaided = named, _caller(named, skipped), _above(unaided, skipped)
            outside += bool(outside) or _leaves_the_call(below, named)
        category = type(message) if isinstance(message, Warning) else category or UserWarning
        warned = Warned(message, category, *_place(named), _clock.read(), outside, skipped)
        if unaided is not named:
            _Redirection(warned, _module_of(unaided.f_globals)).install()
        return warned

    @staticmethod
    def at(frame: FrameType, text: str, category: type[Warning], moment: Moment) -> Warned:
        return Warned(text, category, *_place(frame), moment, 0, ())

    def issue(self) -> None:
        """In a replay, with only the runtime's frames between here and the caller."""
        if not self.levels_outside:
            self.issue_at(self.file, self.line, self.namespace)
            return
        frame = sys._getframe()
        for _ in range(self.levels_outside):
            frame = _caller(frame, self.skipped)
        self.issue_at(*_place(frame))

    def issue_at(self, file: str, line: int, namespace: dict[str, Any]) -> None:
        registry = namespace.setdefault("__warningregistry__", {})
        warnings.warn_explicit(self.message, self.category, file, line, _module_of(namespace), registry)

    def action(self) -> str:
        """What the filters now say to do with it."""
        filters: Any = [it for it in warnings.filters if not isinstance(it[3], (_Redirection, _Ear))]
        for action, text, category, module, line in filters:
            fits = _matches(text, str(self.message)) and _matches(module, _module_of(self.namespace))
            if fits and issubclass(self.category, category) and line in (0, self.line):
                return action
        return "default"

    def would_raise(self) -> bool:
        return self.action() == "error"

    def always_counts(self) -> bool:
        """True if it is shown or raised however often it has come before."""
        return self.action() in ("always", "all", "error")


class _OnThisThread:
    """A filter's pattern for the module."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, module: str) -> bool:
        return threading.get_ident() == self._thread


class _Redirection(_OnThisThread):
    """Takes the next warning, whose `stacklevel` counts the runtime's frames, and issues it as if it did not.

    It is a filter's pattern because nothing else of ours runs inside a call of `warnings.warn`.
    """

    def __init__(self, warned: Warned, module: str) -> None:
        super().__init__()
        self._warned, self._module = warned, module
        self._filters: Any = warnings.filters

    def install(self) -> None:
        self._filters.insert(0, ("ignore", None, Warning, self, 0))

    def match(self, module: str) -> bool:
        if not (super().match(module) and module == self._module):
            return False
        self._filters.remove(("ignore", None, Warning, self, 0))
        self._warned.issue_at(self._warned.file, self._warned.line, self._warned.namespace)
        return True


class _Ear(_OnThisThread):
    """A filter's category and module at once. It is told of each warning, and never fits."""

    def __init__(self, hear: Callable[[str, type[Warning], FrameType], None]) -> None:
        super().__init__()
        self.hear: Callable[..., None] | None = hear
        self.text = _Text()

    def __subclasscheck__(self, category: type[Warning]) -> bool:
        if self.hear and self.match(""):
            self.hear(self.text.latest, category, sys._getframe(1))
        return False


class _Text(threading.local):
    latest = ""

    def match(self, text: str) -> bool:
        self.latest = str(text)
        return True


@contextmanager
def overheard(hear: Callable[[str, type[Warning], FrameType], None]) -> Iterator[None]:
    """Tell of this thread's warnings, those from C included, without changing what becomes of them."""
    filters: Any = warnings.filters
    ear = _Ear(hear)
    entry = ("ignore", ear.text, ear, ear, 0)
    try:
        filters.insert(0, entry)
        yield
    finally:
        ear.hear = None  # A copy of the filters may outlive this.
        if entry in filters:
            filters.remove(entry)


@contextmanager
def silenced() -> Iterator[None]:
    """Ignore this thread's warnings. `catch_warnings` would silence all threads and forget what was shown."""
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


def _above(frame: FrameType, skipped: tuple[str, ...]) -> FrameType:
    frame = frame.f_back or frame
    while frame.f_back and frame.f_code.co_filename.startswith(skipped):
        frame = frame.f_back
    return frame


def _caller(frame: FrameType, skipped: tuple[str, ...]) -> FrameType:
    """One level up, as it would be without `graphed`."""
    frame = _above(frame, skipped)
    while frame.f_back and is_runtime(frame.f_globals.get("__name__")):
        frame = _above(frame, skipped)
    return frame


def _leaves_the_call(frame: FrameType | None, caller: FrameType) -> bool:
    while frame is not None and frame is not caller:
        if frame.f_code.co_qualname == "Observer.run" and is_runtime(frame.f_globals.get("__name__")):
            return True
        frame = frame.f_back
    return False


def _place(frame: FrameType) -> tuple[str, int, dict[str, Any]]:
    return frame.f_code.co_filename, frame.f_lineno, frame.f_globals


def _module_of(namespace: dict[str, Any]) -> str:
    return str(namespace.get("__name__", "<string>"))


def _matches(pattern: Any, text: str) -> bool:
    return pattern is None or (pattern == text if isinstance(pattern, str) else bool(pattern.match(text)))
