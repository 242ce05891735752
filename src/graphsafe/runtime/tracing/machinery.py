"""Accounts for what a call asks of machinery, whose own instructions are not followed."""

from __future__ import annotations

import types
from functools import partial
from types import FrameType
from typing import Any

from graphsafe.runtime import cpython
from graphsafe.runtime.guards.access import attributes_of
from graphsafe.runtime.guards.watchlist import MISSING
from graphsafe.runtime.tracing.calls import Calls
from graphsafe.runtime.tracing.reads import Reads

_IMPORTERS = ("importlib", "_frozen_importlib")
# The interpreter calls most of these by itself, for an `import` statement or to show a module.
_HARMLESS_IN_IMPORTERS = {
    "_handle_fromlist", "_lock_unlock_module", "_module_repr", "cb", "parent", "has_location", "cached",
    "resolve_name", "__repr__", "__eq__",
}  # fmt: skip
_PROFILERS = ("profile", "_KinetoProfile", "KinetoStepTracker")


def on_entry(frame: FrameType, calls: Calls) -> None:
    """Followed code has called the function of this frame."""
    module, code = str(frame.f_globals.get("__name__")), frame.f_code
    match module, code.co_name:
        case "abc", "__instancecheck__":
            base, instance = _arguments(frame, 2)
            calls.ambient.tested(type(instance), base)
        case "abc", "__subclasscheck__":
            base, kind = _arguments(frame, 2)
            if issubclass(type(kind), type):
                calls.ambient.tested(kind, base)
        case "abc", "register":
            calls.unaccounted(frame, "ABCMeta.register")
        case "importlib", "import_module":
            calls.ambient.imported(*_arguments(frame, 2))
        case "importlib.util", "find_spec":
            calls.ambient.searched(*_arguments(frame, 2))
        case ("inspect", "signature" | "getfullargspec") | ("typing", "get_type_hints"):
            _guard_declaration(frame, calls.reads, *_arguments(frame, 1), hints=module == "typing")
        case _, name if module.startswith(_IMPORTERS) and not module.startswith("importlib.metadata"):
            if name not in _HARMLESS_IN_IMPORTERS:
                calls.unaccounted(frame, code.co_qualname)
        case _ if "profiler" in module and code.co_qualname.partition(".")[0] in _PROFILERS:
            calls.unaccounted(frame, f"{module}.{code.co_qualname}")


def _arguments(frame: FrameType, count: int) -> list[Any]:
    code = frame.f_code
    named = zip(code.co_varnames, cpython.slots(frame, 0, count), strict=False)
    return [it.cell_contents if name in code.co_cellvars else it for name, it in named]


def _guard_declaration(frame: FrameType, reads: Reads, subject: Any, *, hints: bool) -> None:
    """The parameters of a callable, or the annotations of a function or class."""
    waiting, seen = [subject], {id(MISSING)}
    while waiting:
        it = waiting.pop()
        if id(it) in seen:
            continue
        seen.add(id(it))
        kind = type(it)
        if kind is types.MethodType:
            waiting.append(it.__func__)
        elif kind is partial:
            waiting.append(it.func)
        elif issubclass(kind, type) and hints:
            reads.inspect(frame, [reads.look_up(base, "__annotations__") for base in it.__mro__])
        elif issubclass(kind, type):
            waiting += [reads.look_up(it, "__init__"), reads.look_up(it, "__new__")]
        else:
            waiting.append((attributes_of(it) or {}).get("__wrapped__", MISSING))
            if kind is not types.FunctionType:
                waiting.append(reads.look_up(kind, "__call__"))
            elif reads.state.number_of(it) is not None:
                reads.state.enter(it)
                if hints:
                    reads.guard_description(it, "__annotations__")
