"""Tells the user's code from the libraries under it, and finds the user's line."""

import inspect
import sys
from types import FrameType
from typing import Any, NamedTuple

_LIBRARIES = frozenset(sys.stdlib_module_names) | {"torch", "numpy", "triton"}


class Location(NamedTuple):
    file: str
    line: int


def is_library(module_name: object) -> bool:
    """True for code whose globals are not the user's state."""
    if not isinstance(module_name, str):
        return False
    return module_name.partition(".")[0] in _LIBRARIES or module_name.startswith("graphsafe.runtime")


def user_line(frame: FrameType | None = None) -> Location:
    frame = frame or inspect.currentframe()
    while frame is not None and is_library(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno) if frame else Location("<unknown>", 0)


def definition(function: Any) -> Location:
    """Where a callable is defined, for hazards that belong to no single line."""
    function = inspect.unwrap(getattr(function, "forward", function))
    code = getattr(function, "__code__", None)
    if code is None or is_library(getattr(function, "__module__", None)):
        return user_line()
    return Location(code.co_filename, code.co_firstlineno)
