"""Every use of CPython's memory layout, so that a new Python release has one file to break.

Python tells a tracer which instruction is next, but not its operands. They are read from the frame here.
"""

import _ctypes
import ctypes
import functools
import gc
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any

# Reading another layout could crash the process, so no other interpreter is even tried.
IS_KNOWN = (
    sys.implementation.name == "cpython"
    and sys.version_info < (3, 16)
    and not sysconfig.get_config_var("Py_GIL_DISABLED")
)
EMPTY = object()  # A slot that holds no object.
_WORD = ctypes.sizeof(ctypes.c_size_t)
_HEADER = object.__basicsize__
_TAGS = 3  # From Python 3.14, a slot's low bits say how it holds its object. Both mark a bare integer.
_IMMUTABLE_TYPE = 1 << 8
_CACHE_TABLE, _KEYWORD_MARK = -6, -4  # Among the objects that an `lru_cache` shows the collector.
_word_at = ctypes.c_size_t.from_address
_object_at: Any = _ctypes.PyObj_FromPtr


@functools.cache
def _words(count: int) -> Any:
    return (ctypes.c_size_t * count).from_address


def _data_of(frame: FrameType) -> int:
    return _word_at(id(frame) + _HEADER + _WORD).value  # It follows `f_back`.


def _offsets(first: object) -> tuple[int, int]:
    """Where a frame keeps its function and its first variable, found by looking for this call's own."""
    words = [it & ~_TAGS for it in _words(12)(_data_of(sys._getframe()))]
    try:
        return words.index(id(_offsets)) * _WORD, words.index(id(first)) * _WORD
    except ValueError:
        return -1, -1


_FUNCTION, _SLOTS = _offsets(object()) if IS_KNOWN else (-1, -1)
IS_KNOWN = _SLOTS > 0


def is_mutable(kind: type) -> bool:
    return not kind.__flags__ & _IMMUTABLE_TYPE


def variable_count(code: CodeType) -> int:
    """How many slots of a frame come before its stack."""
    return len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)


def slots(frame: FrameType, start: int, count: int) -> list[Any]:
    """Variables, and after them the stack. The slots must be in use, and the frame paused in this thread."""
    words = _words(count)(_data_of(frame) + _SLOTS + start * _WORD)[:]
    return [_object_at(it & ~_TAGS) if it > _TAGS and it & _TAGS != _TAGS else EMPTY for it in words]


def function_of(frame: FrameType) -> FunctionType:
    return _object_at(_word_at(_data_of(frame) + _FUNCTION).value & ~_TAGS)


def identities(values: list[Any]) -> bytes:
    """Their addresses. Comparing these is ten times as fast as `is` on each pair."""
    return ctypes.string_at(_word_at(id(values) + _HEADER + _WORD).value, len(values) * _WORD)


def referent(reference: object) -> object:
    """What a weak reference or a weak proxy leads to, or None. A proxy has no other way to tell."""
    return _object_at(_word_at(id(reference) + _HEADER).value)


def cache_entries(cached: Any) -> dict[Any, object]:
    """The results that an `lru_cache` holds, by key. A lookup through the cache would run its function."""
    parts = gc.get_referents(cached)
    if cached.cache_info().maxsize is None:
        return parts[_CACHE_TABLE]
    links = parts[1:_CACHE_TABLE]  # A key, a result and a type for each.
    return dict(zip(links[::3], links[1::3], strict=True))


def cache_key(cached: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """The key under which an `lru_cache` files this call."""
    key = [*args]
    if kwargs:
        mark = gc.get_referents(cached)[_KEYWORD_MARK]
        key += [mark, *(part for item in kwargs.items() for part in item)]
    if cached.cache_parameters()["typed"]:
        key += map(type, (*args, *kwargs.values()))
    return key[0] if len(key) == 1 and type(key[0]) in (int, str) else tuple(key)
