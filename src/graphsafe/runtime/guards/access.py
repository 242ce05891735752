"""Reads what an object holds without running any of its Python."""

import ctypes
import gc
import threading
import types
from typing import Any

from graphsafe.runtime.guards.watchlist import MISSING

_CLASS_DICT = vars(type)["__dict__"].__get__


def attributes_of(value: object) -> Any:
    """The instance's dictionary, or None, without running any of its class's Python."""
    owner: Any = threading.local if issubclass(type(value), threading.local) else object
    try:
        found = owner.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return found if issubclass(type(found), dict) else None


def namespace_of(kind: type) -> dict[str, Any]:
    """The dictionary behind a class's read-only `__dict__`."""
    return gc.get_referents(_CLASS_DICT(kind))[0]


def is_member(name: object, value: object) -> bool:
    """False for what Python and its libraries note on a class, some of it only when they are first asked."""
    name = str(name)
    return not (name.startswith("__annotate") or name == "_abc_impl") and (
        not name.startswith("__") or callable(value)
    )


def cell_contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def context_value(variable: Any) -> object:
    try:
        return variable.get()
    except LookupError:
        return MISSING


def slot_contents(slot: types.MemberDescriptorType, owner: object) -> object:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return MISSING


def buffer_contents(value: Any) -> object:
    try:
        with memoryview(value) as view:
            return view.format, view.shape, view.tobytes()
    except ValueError:  # It has been closed.
        return MISSING


def buffer_span(value: Any) -> range:
    """The addresses of a buffer that a tensor could share. Of a strided array, only some."""
    try:
        interface = getattr(value, "__array_interface__", None)
        start = interface["data"][0] if interface else ctypes.addressof(ctypes.c_char.from_buffer(value))
        with memoryview(value) as view:
            return range(start, start + view.nbytes)
    except (TypeError, ValueError, BufferError):
        return range(0)
