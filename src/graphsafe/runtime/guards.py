"""Snapshots of the Python state that a call can reach.

A snapshot is two things. Its facts describe values and storage, and decide whether two states are
the same. Its watch lists hold every container that was opened, and prove in a few C loops that
nothing has been touched, so the facts are seldom rebuilt.
"""

from __future__ import annotations

import contextvars
import functools
import sys
import threading
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import chain, zip_longest
from operator import attrgetter, is_
from typing import Any

import torch

from graphsafe.runtime import private
from graphsafe.runtime.memory import Layout
from graphsafe.runtime.source import is_library
from graphsafe.runtime.structure import constant

MAX_VALUES = 500_000
_MAX_BUFFER_BYTES = 1 << 20
_MISSING = object()
# These keep caches and counters of their own, which say nothing about the computation.
_PLUMBING = tuple(
    f"{name}."
    for name in ("logging", "threading", "_thread", "concurrent", "asyncio", "weakref", "typing", "pathlib",
                 "triton", "torch._ops")
)  # fmt: skip
_MAPPINGS: tuple[Any, ...] = (OrderedDict, dict, types.MappingProxyType)
_TENSOR_FIELDS = attrgetter("shape", "dtype", "requires_grad")

# A root's name, or (parent, separator, key). Spelt out only when it is reported.
Path = Any
Roots = Iterable[tuple[str, object]]


class Transparent:
    """A wrapper whose own attributes are bookkeeping: only `__wrapped__` is the user's state."""

    __wrapped__: Callable[..., Any]


class Snapshot:
    def __init__(self, roots: Roots, *, open_modules: bool = True) -> None:
        self.roots = list(roots)
        self.objects: list[object] = []  # Held, so that no id or address in the facts is ever reused.
        self.storages: dict[int, torch.UntypedStorage] = {}
        self.too_large = False
        self._open_modules = open_modules
        self._numbers: dict[int, int] = {}
        self._facts: list[object] = []
        self._paths: list[Path] = []
        self._pending: deque[tuple[Path, object]] = deque(self.roots)
        self._globals: dict[tuple[int, str], dict[str, Any]] = {}
        self._names: dict[str, None] = {}
        self._held_modules: list[types.ModuleType] = []
        self._containers: list[Collection[object]] = []
        self._sizes: list[int] = []
        self._contents: list[object] = []
        self._probes: list[tuple[Callable[[], object], object]] = []
        self._buffers: list[tuple[object, object]] = []
        self._tensors: list[torch.Tensor] = []
        self._tensor_marks: list[object] = []
        self._drain()

    def watch_globals(self, namespace: dict[str, Any], names: Collection[str]) -> None:
        """Add what a function's names may mean: its globals, and attributes of the modules within reach."""
        prefixes = ("", f"{namespace.get('__package__')}.")
        imported = [sys.modules.get(prefix + name) for name in names for prefix in prefixes]
        self._watch_names([namespace, *_user_namespaces(imported)], names)
        self._names.update(dict.fromkeys(names))
        self._watch_names(_user_namespaces(self._held_modules), self._names)

    def untouched(self) -> bool:
        return (
            list(map(len, self._containers)) == self._sizes
            and all(map(is_, chain.from_iterable(self._containers), self._contents))
            and list(map(_mark, self._tensors)) == self._tensor_marks
            and all(read() is value for read, value in self._probes)
            and all(_buffer_contents(buffer) == contents for buffer, contents in self._buffers)
        )

    def retake(self, roots: Roots) -> Snapshot:
        fresh = Snapshot(roots, open_modules=self._open_modules)
        for (_, name), namespace in self._globals.items():
            fresh._watch_global(namespace, name)
        return fresh

    def difference(self, other: Snapshot) -> str | None:
        """The name of the first value that differs, if any does."""
        if self._facts == other._facts:
            return None
        paired = zip_longest(self._facts, other._facts, self._paths, other._paths)
        return _spell(next(path or later for mine, theirs, path, later in paired if mine != theirs))

    def number_of(self, value: object) -> int | None:
        """The place of an object in `objects`, which is the same in every equal snapshot."""
        return self._numbers.get(id(value))

    def _watch_names(self, spaces: list[dict[str, Any]], names: Collection[str]) -> None:
        for space in spaces:  # It grows: `package.module.value` is found a step at a time.
            for name in [name for name in names if name in space]:
                spaces += [
                    it for it in _user_namespaces([space[name]]) if not any(it is seen for seen in spaces)
                ]
                self._watch_global(space, name)

    def _watch_global(self, namespace: dict[str, Any], name: str) -> None:
        if (id(namespace), name) not in self._globals:
            self._globals[id(namespace), name] = namespace
            read = functools.partial(namespace.get, name, _MISSING)
            self._probe(name, read, by_identity=isinstance(read(), types.ModuleType))
            self._drain()

    def _drain(self) -> None:
        while self._pending and not self.too_large:
            path, value = self._pending.popleft()
            self._paths.append(path)
            self._facts.append(constant(value) or self._visit(path, value))
            self.too_large |= len(self._facts) + len(self._pending) > MAX_VALUES
        self._pending.clear()

    def _visit(self, path: Path, value: Any) -> object:
        kind = type(value)
        if kind is tuple:  # Whether two equal tuples are one object is the interpreter's whim.
            self._follow(path, "[", enumerate(value))
            return (tuple, len(value))
        number = self._numbers.setdefault(id(value), len(self.objects))
        if number < len(self.objects):
            return ("again", number)
        self.objects.append(value)
        if issubclass(kind, torch.Tensor):
            return self._visit_tensor(path, value)
        if issubclass(kind, (Transparent, staticmethod, classmethod)):
            self._follow(path, ".", [("__wrapped__", value.__wrapped__)])
            return kind
        if issubclass(kind, type):
            return self._visit_class(path, value)
        if kind is types.FunctionType:
            return self._visit_function(path, value)
        if kind is types.MethodType:
            self._pending += [("self", value.__self__), (path, value.__func__)]
            return kind
        if issubclass(kind, types.ModuleType):
            self._held_modules.append(value)
        elif kind is weakref.ref:
            self._probe(path, value)
        elif kind is threading.Event:
            self._probe(path, value.is_set)
        closed = issubclass(kind, torch.nn.Module) and not self._open_modules
        if closed or issubclass(kind, types.ModuleType) or f"{kind.__module__}.".startswith(_PLUMBING):
            return id(value)
        contents = self._visit_contents(path, value)
        names = self._visit_attributes(path, value)
        if contents is None and (names is None or not _is_python_class(kind)):
            return (id(value), names)  # Part of it is hidden in C, so only the same object will do.
        return (kind, contents, names)

    def _visit_tensor(self, path: Path, tensor: torch.Tensor) -> object:
        names = self._visit_attributes(path, tensor)
        if not private.is_plain(tensor) or torch.nn.parameter.is_lazy(tensor):
            return (id(tensor), type(tensor), names)
        storage = tensor.untyped_storage()
        self.storages[storage.data_ptr()] = storage
        self._tensors.append(tensor)
        self._tensor_marks.append(_mark(tensor))
        return (tensor.data_ptr(), Layout.of(tensor), tensor.requires_grad, names)

    def _visit_class(self, path: Path, kind: type) -> object:
        if not is_library(kind.__module__):
            members = vars(kind)
            self._watch(members.values())
            kept = [item for item in members.items() if not item[0].startswith("__") or callable(item[1])]
            self._follow(kind.__name__, ".", kept)
            self._pending += [(path, base) for base in kind.__bases__]
            return (id(kind), tuple(name for name, _ in kept))
        return id(kind)

    def _visit_function(self, path: Path, function: types.FunctionType) -> object:
        library = is_library(function.__globals__.get("__name__"))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            read = functools.partial(_cell_contents, cell)
            if not library or isinstance(read(), (types.FunctionType, types.MethodType, torch.nn.Module)):
                self._probe(name, read)
        if not library:
            self._follow(path, ".", [("defaults", (function.__defaults__, function.__kwdefaults__))])
        names = None if library else self._visit_attributes(path, function)
        return (function.__code__, id(function.__globals__), names)

    def _visit_contents(self, path: Path, value: Any) -> object:
        kind = type(value)
        if base := next((base for base in _MAPPINGS if issubclass(kind, base)), None):
            self._watch(base.values(value))
            if keys := base.keys(value):
                self._watch(keys)
                self._pending.append((path, tuple(keys)))
                self._follow(path, "[", base.items(value))
            return len(keys)
        if issubclass(kind, (list, tuple, deque, set, frozenset)):
            self._watch(value)
            self._follow(path, "[", enumerate(value))
            return len(value)
        if issubclass(kind, functools.partial):
            self._follow(path, ".", [(name, getattr(value, name)) for name in ("func", "args", "keywords")])
            return ()
        if kind is property:
            self._pending.append((path, value.fget))
        elif kind is contextvars.ContextVar:
            self._probe(path, functools.partial(value.get, _MISSING))
        elif kind is types.BuiltinMethodType and isinstance(value.__self__, (torch.Tensor, list, dict)):
            self._pending.append((path, value.__self__))
        elif (contents := _buffer_contents(value)) is not None:
            self._buffers.append((value, contents))
            return contents
        return None

    def _visit_attributes(self, path: Path, value: object) -> tuple[str, ...] | None:
        kind = type(value)
        slots = _slots(kind)
        for slot in slots:
            self._probe((path, ".", slot.__name__), functools.partial(_slot_contents, slot, value))
        if not is_library(kind.__module__):
            self._pending.append((path, kind))
        if not kind.__dictoffset__:
            return () if slots else None
        attributes: Mapping[str, object] = object.__getattribute__(value, "__dict__")
        self._watch(attributes.values())
        self._follow(path, ".", attributes.items())
        return tuple(attributes)

    def _follow(self, path: Path, separator: str, items: Iterable[tuple[object, object]]) -> None:
        for key, value in items:
            self._pending.append(((path, separator, key), value))
            if len(self._pending) > MAX_VALUES:
                break

    def _watch(self, container: Collection[object]) -> None:
        self._containers.append(container)
        self._sizes.append(len(container))
        self._contents.extend(container)

    def _probe(self, path: Path, read: Callable[[], object], *, by_identity: bool = False) -> None:
        value = read()
        self._probes.append((read, value))
        self._pending.append((path, id(value) if by_identity else value))


def _user_namespaces(values: Iterable[object]) -> list[dict[str, Any]]:
    spaces = (vars(value) for value in values if issubclass(type(value), types.ModuleType))
    return [space for space in spaces if not is_library(space.get("__name__"))]


def _mark(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor.stride(), _TENSOR_FIELDS(tensor)


def _cell_contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _slot_contents(slot: types.MemberDescriptorType, owner: object) -> object:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return _MISSING


def _buffer_contents(value: Any) -> object:
    """The bytes of a small NumPy array or other buffer."""
    try:
        view = memoryview(value)
    except (TypeError, ValueError, BufferError):
        return None
    return (view.format, view.shape, view.tobytes()) if view.nbytes <= _MAX_BUFFER_BYTES else None


def _slots(kind: type) -> list[types.MemberDescriptorType]:
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values())
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]


def _is_python_class(kind: type) -> bool:
    return kind is types.SimpleNamespace or kind.__new__ is object.__new__


def _spell(path: Path) -> str:
    steps = []
    while not isinstance(path, str):
        path, separator, key = path
        if isinstance(path, tuple) and path[2] in ("_modules", "_parameters", "_buffers"):
            path, separator = path[0], "."
        steps.append(f".{key}" if separator == "." else f"[{key!r}]")
    return path + "".join(reversed(steps))
