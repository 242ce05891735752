"""Where the instances of a class keep their state, and so how far the guards can follow it."""

from __future__ import annotations

import contextvars
import enum
import functools
import operator
import re
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from graphsafe.runtime.cpython import is_mutable
from graphsafe.runtime.source import is_library, is_machinery


class Transparent:
    """A wrapper that keeps its own books. The guards follow `__wrapped__`, and the attributes a call uses."""

    __wrapped__: Callable[..., Any]


class Opaque:
    """The guards compare its instances by identity, and never look inside."""


class Marker(Opaque):
    """It stands in for a function, so the attributes that a call uses on it are guarded."""


class Nature(enum.Enum):
    PLAIN = enum.auto()  # Its attributes are all there is to it.
    TENSOR = enum.auto()
    MAPPING = enum.auto()
    COLLECTION = enum.auto()
    CLASS = enum.auto()
    MODULE = enum.auto()
    FUNCTION = enum.auto()
    METHOD = enum.auto()
    PARTIAL = enum.auto()
    WRAPPER = enum.auto()  # It stands for its `__wrapped__`.
    HOLDER = enum.auto()  # It never changes, but leads to objects that may.
    CELL = enum.auto()
    CONTEXT_VARIABLE = enum.auto()
    THREAD_LOCAL = enum.auto()
    WEAK = enum.auto()
    CACHE = enum.auto()
    SCRIPT = enum.auto()
    FIXED = enum.auto()  # Its part in C never changes, or is followed by other means.
    TRUSTED = enum.auto()  # Nothing in it counts as the program's state.
    HIDDEN = enum.auto()  # Its state lies in C. Unless it is a small buffer, using it makes a call fall back.


class Traits(NamedTuple):
    nature: Nature
    by_name: bool  # Only the attributes that a call reads are guarded.
    is_librarys: bool  # The class itself is guarded only by the names that a call looks up.
    is_users: bool  # Wherever it is found, all that it leads to is guarded.
    slots: tuple[types.MemberDescriptorType, ...]


_NATURES: tuple[tuple[Any, Nature], ...] = (
    (torch.Tensor, Nature.TENSOR),
    ((Transparent, staticmethod, classmethod), Nature.WRAPPER),
    (type, Nature.CLASS),
    (types.ModuleType, Nature.MODULE),
    (types.FunctionType, Nature.FUNCTION),
    (types.MethodType, Nature.METHOD),
    (functools.partial, Nature.PARTIAL),
    (dict, Nature.MAPPING),
    ((list, tuple, deque, set, frozenset), Nature.COLLECTION),
    ((types.BuiltinFunctionType, types.MethodWrapperType, types.MappingProxyType, property), Nature.HOLDER),
    ((slice, type({}.keys()), type({}.values()), type({}.items())), Nature.HOLDER),
    ((operator.attrgetter, operator.itemgetter, operator.methodcaller), Nature.HOLDER),
    (types.CellType, Nature.CELL),
    (contextvars.ContextVar, Nature.CONTEXT_VARIABLE),
    (threading.local, Nature.THREAD_LOCAL),
    ((weakref.ref, *weakref.ProxyTypes), Nature.WEAK),
    (type(functools.cache(len)), Nature.CACHE),
    ((torch.ScriptModule, torch.ScriptMethod), Nature.SCRIPT),
)
_FIXED = re.compile(
    r"builtins\.(str|bytes|int|float|complex|code|NotImplementedType|\w+_descriptor|instancemethod)"
    r"|types\.(GenericAlias|UnionType)|_?collections\._tuplegetter|re\.(Pattern|Match)|_struct\.Struct"
    r"|datetime\.\w+|zoneinfo\.ZoneInfo|_cython\w*\.\w+|_ctypes\.CFuncPtr"
    r"|_json\.(Scanner|Encoder)|numpy\.(dtypes\.\w+|dtype|ufunc|_ArrayFunctionDispatcher|datetime64)"
    r"|torch\.(_C\.)?(finfo|iinfo|qscheme|Generator|Stream|Event|_Cuda(Stream|Event)Base|_CudaDeviceProperties"
    r"|_VariableFunctionsClass|DispatchKeySet|FunctionSchema|Argument|_AliasInfo|_FunctionBase)"
    r"|gmpy2\.mp[zq]|torch\.jit\.ScriptFunction|torch\._C\.(Module|Parameter|Buffer)Dict"
    r"|torch\.(distributed\.distributed_c10d|_C\._distributed_c10d)\.(ProcessGroup\w*|ReduceOp)"
)
# Their objects keep caches and counters, or lead to much of the process.
_BY_NAME = {
    "logging", "threading", "concurrent", "asyncio", "weakref", "_weakrefset", "pathlib", "os", "queue",
    "multiprocessing",
}  # fmt: skip
_SLOT_TYPES = (types.WrapperDescriptorType, types.MethodDescriptorType)
_known: weakref.WeakKeyDictionary[type, Traits] = weakref.WeakKeyDictionary()


def traits_of(kind: type) -> Traits:
    traits = _known.get(kind)
    if traits is None:
        module = _home_of(kind)
        nature = _nature(kind, module)
        by_name = nature in (Nature.MODULE, Nature.THREAD_LOCAL) or str(module).partition(".")[0] in _BY_NAME
        members = (it for base in kind.__mro__ if "__slots__" in vars(base) for it in vars(base).values())
        slots = tuple(it for it in members if isinstance(it, types.MemberDescriptorType))
        is_users = not is_library(module) or issubclass(kind, torch.nn.Module)
        traits = _known[kind] = Traits(nature, by_name, is_library(module), is_users, slots)
    return traits


def native_base(kind: Any) -> type:
    """The nearest base that is written in C."""
    while not _is_native(kind):
        kind = kind.__base__
    return kind


def _is_native(kind: type) -> bool:
    if not is_mutable(kind):
        return True
    return any(
        (type(it) in _SLOT_TYPES and it.__objclass__ is kind)
        or (type(it) is types.BuiltinFunctionType and it.__self__ is kind)
        or type(it).__name__ == "instancemethod"  # As pybind11 makes them.
        for it in vars(kind).values()
    )


def _home_of(kind: type) -> str | None:
    """Its module, or None if that names a library which only made it for somebody else.

    `type(name, bases, {})` takes `__module__` from the nearest frame, which may be a metaclass's.
    """
    module, name = kind.__module__, kind.__qualname__
    if not is_library(module) or "<locals>" in name or _is_native(kind):
        return module
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    # Some modules delete a class's name, or put another object in their own place.
    methods = (it for it in vars(kind).values() if type(it) is types.FunctionType)
    has_body = any(
        it.__code__.co_qualname.startswith(f"{name}.") and is_library(it.__globals__.get("__name__"))
        for it in methods
    )
    return module if found is kind or has_body else None


def _nature(kind: type, module: str | None) -> Nature:
    if issubclass(kind, Opaque) or (issubclass(kind, types.ModuleType) and is_machinery(module)):
        return Nature.TRUSTED
    for bases, nature in _NATURES:
        if issubclass(kind, bases):
            return nature
    if is_machinery(module) and not issubclass(kind, torch.nn.Module):
        return Nature.TRUSTED
    base = native_base(kind)
    if base in (object, types.SimpleNamespace) or is_machinery(base.__module__):  # Such as `Generic`.
        return Nature.PLAIN
    is_enum = "__members__" in vars(base)
    return (
        Nature.FIXED if is_enum or _FIXED.fullmatch(f"{base.__module__}.{base.__name__}") else Nature.HIDDEN
    )
