"""Tells the user's code from the libraries under it, and finds the user's line."""

import dis
import inspect
import os
import re
import sys
from collections.abc import Collection, Iterable
from functools import cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

_PACKAGES = frozenset({"torch", "numpy", "triton", "typing_extensions"})
_STANDARD_FOLDER = os.path.join(os.path.dirname(inspect.__file__), "")
_TRACER = "graphsafe.runtime.tracing.tracer"  # The frames above its own are outside the graphed function.
_INSTALLED = re.compile(r"[/\\](site|dist)-packages[/\\]")
_MACHINERY = re.compile(
    r"(abc|enum|re|_?typing|_frozen_importlib\w*|importlib(?!\.resources)|triton"
    r"|torch\.(_dynamo|_inductor|_functorch|_ops|_?library|_subclasses|_higher_order_ops|_logging|_guards|_compile"
    r"|utils\._python_dispatch|profiler|autograd\.profiler|distributed\.(distributed_c10d|c10d_logger|_functional_collectives)))(\..+)?"
)


class Location(NamedTuple):
    file: str
    line: int


def is_library(module_name: object) -> bool:
    """True for Python's and torch's own code. Any other package counts as the user's."""
    return type(module_name) is str and _names_a_library(module_name)


@cache
def _names_a_library(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _PACKAGES or is_runtime(module_name)
    # A program may have a `code.py` or a `profile.py` of its own.
    origin = str(getattr(getattr(sys.modules.get(package), "__spec__", None), "origin", None))
    return not origin.endswith(".py") or origin.startswith(_STANDARD_FOLDER)


def is_users_frame(frame: FrameType) -> bool:
    return not is_library(frame.f_globals.get("__name__"))


def is_runtime(module_name: object) -> bool:
    return type(module_name) is str and module_name.startswith("graphsafe.runtime")


def is_machinery(module_name: object) -> bool:
    """True for code that only dispatches, compiles or imports. Its caches are not the program's state."""
    return type(module_name) is str and _MACHINERY.fullmatch(module_name) is not None


def user_line(frame: FrameType | None = None) -> Location:
    frame = frame or inspect.currentframe()
    while frame is not None and is_library(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno) if frame else Location("<unknown>", 0)


def called_from(frame: FrameType) -> str:
    """For a line in an installed package: a clause that names the graphed function's own line above it."""
    if not _INSTALLED.search(user_line(frame).file):
        return ""
    caller: FrameType | None = frame
    while caller is not None and caller.f_globals.get("__name__") != _TRACER:
        if is_users_frame(caller) and not _INSTALLED.search(caller.f_code.co_filename):
            return f" (reached from {caller.f_code.co_filename}:{caller.f_lineno})"
        caller = caller.f_back
    return ""


def definition(function: Any) -> Location:
    """Where a callable is defined, for hazards that belong to no single line."""
    function = inspect.unwrap(getattr(function, "forward", function))
    code = getattr(function, "__code__", None)
    if code is None or is_library(getattr(function, "__module__", None)):
        return user_line()
    return Location(code.co_filename, code.co_firstlineno)


def names_in(codes: Iterable[CodeType]) -> frozenset[str]:
    """Every attribute that the code can name, `getattr` with a literal included."""
    return frozenset(
        name for code in codes for name in (*code.co_names, *code.co_consts) if type(name) is str
    )


def line_that_changes(name: str, codes: Collection[CodeType]) -> Location | None:
    """The first line that assigns to this name, or failing that the first that mentions it."""
    mentions = [
        (not step.opname.startswith(("STORE", "DELETE")), Location(code.co_filename, step.positions.lineno))
        for code in codes
        if name in code.co_names or name in code.co_freevars
        for step in dis.get_instructions(code)
        if step.argval == name and step.positions and step.positions.lineno
    ]
    return min(mentions, key=lambda mention: mention[0])[1] if mentions else None


def is_inside(package: str) -> bool:
    """True if the user's line has called into this package."""
    frame = inspect.currentframe()
    while frame is not None and is_library(module := frame.f_globals.get("__name__")):
        if str(module).startswith(package):
            return True
        frame = frame.f_back
    return False
