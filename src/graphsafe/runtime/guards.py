"""Snapshots of the Python state that a call can reach.

A snapshot is two things. Its facts describe values and storage, and decide whether two states are
the same. Its watchlist holds every container that was opened, and proves quickly that nothing has
been touched, so the facts are seldom rebuilt.
"""

from __future__ import annotations

import contextvars
import functools
import gc
import operator
import pickle
import sys
import threading
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch

from graphsafe.runtime import private
from graphsafe.runtime.changes import Change, Path, changes_between, spell
from graphsafe.runtime.memory import Layout
from graphsafe.runtime.source import is_library
from graphsafe.runtime.structure import constant
from graphsafe.runtime.undo import Undo
from graphsafe.runtime.watchlist import MISSING, Watchlist

MAX_VALUES = 500_000
_MAX_BUFFER_BYTES = 1 << 20
# These keep caches and counters of their own, which say nothing about the computation.
_PLUMBING = tuple(
    f"{name}."
    for name in ("logging", "threading", "_thread", "concurrent", "asyncio", "weakref", "typing", "pathlib",
                 "triton", "torch._ops", "torch._dynamo", "torch._inductor", "torch._functorch")
)  # fmt: skip
_NUMPY_RANDOM = {f"numpy.random.{name}" for name in ("_generator", "mtrand")}
_MAPPINGS: tuple[Any, ...] = (OrderedDict, dict, types.MappingProxyType)
# Each module has these, so they would be most of the work. The flags of a hook come and go with it.
_UNUSED_BY_FORWARD = {
    "_backward_hooks", "_backward_pre_hooks", "_state_dict_hooks", "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks", "_non_persistent_buffers_set",
    "_forward_hooks_with_kwargs", "_forward_hooks_always_called", "_forward_pre_hooks_with_kwargs",
}  # fmt: skip

Roots = Iterable[tuple[str, object]]


class Transparent:
    """A wrapper whose own attributes are bookkeeping: only `__wrapped__` is the user's state."""

    __wrapped__: Callable[..., Any]


class Opaque:
    """The guards compare its instances by identity, and never look inside."""


class Snapshot:
    def __init__(
        self,
        roots: Roots,
        *,
        open_modules: bool = True,
        ignored: frozenset[str] = frozenset(),
        undo: Undo | None = None,
    ) -> None:
        self.roots = list(roots)
        self.ignored = ignored  # Attributes that only eager sections use.
        self.has_unguarded_array = False
        self.objects: list[object] = []  # Held, so that no id or address in the facts is ever reused.
        self.storages: dict[int, torch.UntypedStorage] = {}
        self.too_large = False
        self._open_modules, self._undo = open_modules, undo
        self._numbers: dict[int, int] = {}
        self._facts: list[object] = []
        self._paths: list[Path] = []
        self._pending: deque[tuple[Path, object]] = deque(self.roots)
        self._globals: dict[tuple[int, str], dict[str, Any]] = {}
        self._names: dict[str, None] = {}
        self._held_modules: list[types.ModuleType] = []
        self._tensor_paths: list[Path] = []
        self._watch = Watchlist()
        self.untouched, self.surely_changed = self._watch.untouched, self._watch.replaced_a_plain_value
        self._drain()

    def watch_globals(self, namespace: dict[str, Any], names: Collection[str]) -> None:
        """Add what a function's names may mean: its globals, and attributes of the modules within reach."""
        prefixes = ("", f"{namespace.get('__package__')}.")
        imported = [sys.modules.get(prefix + name) for name in names for prefix in prefixes]
        self._watch_names([namespace, *_user_namespaces(imported)], names)
        self._names.update(dict.fromkeys(names))
        self._watch_names(_user_namespaces(self._held_modules), self._names)

    def retake(self, roots: Roots, ignored: frozenset[str] | None = None) -> Snapshot:
        ignored = self.ignored if ignored is None else ignored
        fresh = Snapshot(roots, open_modules=self._open_modules, ignored=ignored)
        for (_, name), namespace in self._globals.items():
            fresh._watch_global(namespace, name)
        return fresh

    def changes(self, other: Snapshot) -> list[Change]:
        return changes_between(self._facts, other._facts, self._paths, other._paths)

    def writable_tensors(self, arguments: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """What native code might write. Parameters are left out: there would be no room to save them."""
        return [it for it in (*arguments, *self._watch.tensors) if not isinstance(it, torch.nn.Parameter)]

    def named_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        return (
            (spell(path).path, it) for path, it in zip(self._tensor_paths, self._watch.tensors, strict=True)
        )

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
            value = namespace.get(name, MISSING)
            self._watch.name(namespace, name)
            self._pending.append((name, id(value) if isinstance(value, types.ModuleType) else value))
            if self._undo and value is not MISSING:
                self._undo.note_variable(
                    functools.partial(namespace.get, name), functools.partial(namespace.__setitem__, name)
                )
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
        elif kind.__module__ in _NUMPY_RANDOM and not issubclass(kind, dict):
            return (id(value), self._watch.equal_value(functools.partial(_numpy_state, value)))
        if not self._opens(kind):
            return id(value)
        contents = self._visit_contents(path, value)
        names = self._visit_attributes(path, value)
        if contents is None and (names is None or not _is_python_class(kind)):
            return (id(value), names)  # Part of it is hidden in C, so only the same object will do.
        return (kind, contents, names)

    def _opens(self, kind: type) -> bool:
        if issubclass(kind, torch.nn.Module):
            return self._open_modules
        return not (
            issubclass(kind, (types.ModuleType, Opaque)) or f"{kind.__module__}.".startswith(_PLUMBING)
        )

    def _visit_tensor(self, path: Path, tensor: torch.Tensor) -> object:
        names = self._visit_attributes(path, tensor)
        if not private.is_plain(tensor) or torch.nn.parameter.is_lazy(tensor):
            return (id(tensor), type(tensor), names)
        storage = tensor.untyped_storage()
        self.storages[storage.data_ptr()] = storage
        self._watch.tensor(tensor)
        self._tensor_paths.append(path)
        return (tensor.data_ptr(), Layout.of(tensor), tensor.requires_grad, names)

    def _visit_class(self, path: Path, kind: type) -> object:
        if not is_library(kind.__module__):
            members = vars(kind)
            self._watch.mapping(gc.get_referents(members)[0], members.keys(), members.values())
            kept = [item for item in members.items() if not item[0].startswith("__") or callable(item[1])]
            self._follow(kind.__name__, ".", kept)
            self._pending += [(path, base) for base in kind.__bases__]
            return (id(kind), tuple(name for name, _ in kept))
        if issubclass(kind, torch.nn.Module):
            self._probe(f"{kind.__name__}.forward", functools.partial(getattr, kind, "forward"))
        return id(kind)

    def _visit_function(self, path: Path, function: types.FunctionType) -> object:
        library = is_library(function.__globals__.get("__name__"))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            read = functools.partial(_cell_contents, cell)
            if not library or isinstance(read(), (types.FunctionType, types.MethodType, torch.nn.Module)):
                self._probe(name, read, functools.partial(setattr, cell, "cell_contents"))
        if not library:
            self._follow(path, ".", [("defaults", (function.__defaults__, function.__kwdefaults__))])
        names = None if library else self._visit_attributes(path, function)
        return (function.__code__, id(function.__globals__), names)

    def _visit_contents(self, path: Path, value: Any) -> object:
        kind = type(value)
        if self._undo:
            self._undo.note_container(value)
        if base := next((base for base in _MAPPINGS if issubclass(kind, base)), None):
            keys = base.keys(value)
            self._watch.mapping(value, keys, base.values(value))
            if keys:
                self._pending.append((path, tuple(keys)))
                self._follow(path, "[", base.items(value))
            return len(keys)
        if issubclass(kind, (list, tuple, deque, set, frozenset)):
            self._watch.items(value)
            self._follow(path, "[", enumerate(value))
            return len(value)
        if issubclass(kind, functools.partial):
            self._follow(path, ".", [(name, getattr(value, name)) for name in ("func", "args", "keywords")])
            return ()
        if kind is property:
            self._pending.append((path, value.fget))
        elif kind is contextvars.ContextVar:
            self._probe(path, functools.partial(value.get, MISSING))
        elif kind is types.BuiltinMethodType and isinstance(value.__self__, (torch.Tensor, list, dict)):
            self._pending.append((path, value.__self__))
        elif (size := _buffer_bytes(value)) is not None:
            if size <= _MAX_BUFFER_BYTES:
                return self._watch.equal_value(functools.partial(_buffer_contents, value))
            self.has_unguarded_array = True
        return None

    def _visit_attributes(self, path: Path, value: object) -> tuple[str, ...] | None:
        kind = type(value)
        slots = [slot for slot in _slots(kind) if slot.__name__ not in self.ignored]
        for slot in slots:
            self._probe(
                (path, ".", slot.__name__),
                functools.partial(_slot_contents, slot, value),
                functools.partial(slot.__set__, value),
            )
        if issubclass(kind, torch.jit.ScriptModule):
            self._pending.append((path, self._watch.equal_value(functools.partial(_scripted_state, value))))
        elif not is_library(kind.__module__) or issubclass(kind, torch.nn.Module):
            self._pending.append((path, kind))
        if not kind.__dictoffset__ or kind is OrderedDict:
            return () if slots else None
        attributes: dict[str, object] = object.__getattribute__(value, "__dict__")
        if self._undo:
            self._undo.note_container(attributes)
        if self.ignored and not issubclass(kind, torch.Tensor):
            return self._visit_some_attributes(path, attributes)
        self._watch.mapping(attributes, attributes.keys(), attributes.values())
        unused = _UNUSED_BY_FORWARD if issubclass(kind, torch.nn.Module) else ()
        self._follow(path, ".", [item for item in attributes.items() if item[0] not in unused])
        return tuple(attributes)

    def _visit_some_attributes(self, path: Path, attributes: dict[str, object]) -> tuple[str, ...]:
        names = tuple(name for name in attributes if name not in self.ignored)
        self._watch.equal_value(functools.partial(operator.sub, attributes.keys(), self.ignored))
        for name in names:
            self._watch.name(attributes, name)
        self._follow(path, ".", [(name, attributes[name]) for name in names])
        return names

    def _follow(self, path: Path, separator: str, items: Iterable[tuple[object, object]]) -> None:
        for key, value in items:
            self._pending.append(((path, separator, key), value))
            if len(self._pending) > MAX_VALUES:
                break

    def _probe(
        self, path: Path, read: Callable[[], object], write: Callable[[object], None] | None = None
    ) -> None:
        value = self._watch.same_object(read)
        self._pending.append((path, value))
        if self._undo and write and value is not MISSING:
            self._undo.note_variable(read, write)


def _user_namespaces(values: Iterable[object]) -> list[dict[str, Any]]:
    spaces = (vars(value) for value in values if issubclass(type(value), types.ModuleType))
    return [space for space in spaces if not is_library(space.get("__name__"))]


def _scripted_state(module: Any) -> object:
    """TorchScript keeps these in C."""
    tensors = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    return module.training, *((it.data_ptr(), it.shape, it.stride()) for it in tensors)


def _cell_contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _slot_contents(slot: types.MemberDescriptorType, owner: object) -> object:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return MISSING


def _buffer_bytes(value: Any) -> int | None:
    """The size of a NumPy array or other buffer."""
    try:
        return memoryview(value).nbytes
    except (TypeError, ValueError, BufferError):
        return None


def _buffer_contents(value: Any) -> object:
    view = memoryview(value)
    return view.format, view.shape, view.tobytes()


def _numpy_state(generator: Any) -> bytes:
    return pickle.dumps(
        generator.get_state() if hasattr(generator, "get_state") else generator.bit_generator.state
    )


def _slots(kind: type) -> list[types.MemberDescriptorType]:
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values())
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]


def _is_python_class(kind: type) -> bool:
    return kind is types.SimpleNamespace or kind.__new__ is object.__new__
