"""Guards what each instruction is about to read or write, and reports what no guard can follow."""

from __future__ import annotations

import enum
import logging
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import FrameType
from typing import Any, Protocol

import torch

from graphsafe.runtime import cpython, private
from graphsafe.runtime.call import Call
from graphsafe.runtime.cpython import is_mutable
from graphsafe.runtime.guards import Snapshot
from graphsafe.runtime.guards.access import attributes_of, is_member, namespace_of
from graphsafe.runtime.guards.changes import Path, spell
from graphsafe.runtime.guards.natures import Marker, Nature, Opaque, traits_of
from graphsafe.runtime.guards.watchlist import MISSING
from graphsafe.runtime.memory import storage_address
from graphsafe.runtime.report import Fallback
from graphsafe.runtime.source import is_library, is_users_frame, user_line
from graphsafe.runtime.structure import constant
from graphsafe.runtime.tracing.bytecode import program_of
from graphsafe.runtime.tracing.listener import Listener
from graphsafe.runtime.tracing.refusals import hidden_state, is_array, lost_in_the_copy

Rule = Callable[[FrameType, str, Any], None]
_ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, type(...), slice, object}
    | {torch.Size, torch.dtype, torch.device}
)
_CONTAINERS = frozenset({tuple, list, dict, set, frozenset, deque, OrderedDict, defaultdict})
_VIEWS: tuple[Any, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_DATA_IN_C = (types.GetSetDescriptorType, types.MemberDescriptorType)
_ARRAY_LAYOUT = {"shape", "ndim", "size", "dtype", "itemsize", "nbytes", "strides", "__len__"}
_AUTOGRAD_STATE = {"grad_fn", "is_leaf", "retains_grad", "output_nr"}
TENSOR_STATE = {"grad", "_grad", "_version", "_base", "_cdata", *_AUTOGRAD_STATE}
_FUNCTION_PARTS = {"__code__", "__defaults__", "__kwdefaults__"}
_TITLES = {"__name__", "__qualname__", "__module__", "__doc__"}


class Caller(Protocol):
    """Accounts for a function that an instruction calls without saying so, such as a property's."""

    def call(self, frame: FrameType, callee: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None: ...

    def applied(self, frame: FrameType, function: Any) -> None: ...

    def unaccounted(self, frame: FrameType, name: str) -> None: ...


class Reads:
    def __init__(self, listener: Listener, state: Snapshot, given: Call, calls: Caller) -> None:
        self.state = state
        self.names: set[str] = set()  # Attributes that are reached other than by a name in the code.
        self.referents: dict[int, tuple[weakref.ref[Any], bool]] = {}
        self.uses_gradients = False
        self._listener, self._calls, self._sealed = listener, calls, state.sealed
        self._arguments = {id(it) for it in (*given.tensors, *given.containers)}
        copied = filter(private.is_plain, given.tensors[given.static_count :])
        self._copied = set(map(storage_address, copied)) - {0}
        self._globals: set[tuple[int, str]] = set()
        self._rules: dict[tuple[int, str], tuple[Rule, type]] = {}
        self._natives: dict[tuple[int, tuple[str, ...]], tuple[list[Any], type]] = {}
        self._inspected: set[int] = set()
        self._made: dict[int, types.CodeType] = {}
        self._identified: dict[int, types.CodeType] = {}  # Generators whose items are given to `id`.
        self._lazy: dict[tuple[int, str], object] = {}  # Attributes of machinery, with their owners.

    def finish(self) -> None:
        """Machinery fills in its attributes when first asked, so what counts is what later calls find."""
        for (_, name), owner in self._lazy.items():
            if self.state.number_of(owner) is not None:
                self._guard_attribute(owner, name, deep=False)

    def on_function(self, frame: FrameType) -> None:
        """A frame starts. Its function may come from a place in C, such as the dispatcher's table."""
        function, code = cpython.function_of(frame), frame.f_code
        is_new = id(code) in self._made or not program_of(code).is_function
        if not is_new or self.state.number_of(function) is not None:
            self.state.enter(function)
        if code.co_name.startswith("__") and code.co_argcount:  # C may have found it on the class.
            self.look_up(type(cpython.slots(frame, 0, 1)[0]), code.co_name)

    def on_kernel(self, frame: FrameType) -> None:
        """The dispatcher calls a kernel. A method or a partial also brings objects of its own."""
        code = frame.f_code
        for name, value in zip(
            code.co_varnames, cpython.slots(frame, 0, code.co_argcount + code.co_kwonlyargcount), strict=False
        ):
            value = value.cell_contents if name in code.co_cellvars else value
            if not (type(value) in _ATOMS or isinstance(value, (torch.Tensor, list, torch.Generator))):
                self.state.pin(name, value)

    def on_make_function(self, frame: FrameType, _: object, code: types.CodeType) -> None:
        self._made[id(code)] = code

    def on_global(self, frame: FrameType, name: str) -> None:
        space = frame.f_globals
        if (id(space), name) in self._globals:
            return
        module = space.get("__name__")
        if not program_of(frame.f_code).is_function and not _is_module_namespace(space):
            self.on_item(frame, ("__getitem__",), space, name)  # `eval` was given a dictionary.
            return
        self._globals.add((id(space), name))
        if name == "_cache_enabled" and module == "torch.nn.utils.parametrize" and not space[name]:
            self._globals.add((id(space), "_cache"))  # It is then empty before the call, and after it.
        self.state.guard_entry(name, space, name, deep=not is_library(module))
        if name not in space:
            self.state.guard_entry(name, frame.f_builtins, name, deep=False)

    def on_attribute(self, frame: FrameType, name: str, owner: Any) -> None:
        kind = type(owner)
        if kind not in _ATOMS:
            rule = self._rules.get((id(kind), name))
            if rule is None:
                rule = self._rules[id(kind), name] = self._rule_for(kind, name), kind
            rule[0](frame, name, owner)

    def on_super_attribute(self, frame: FrameType, name: str, instance: Any) -> None:
        kind = instance if issubclass(type(instance), type) else type(instance)
        for base in kind.__mro__:
            self.look_up(base, name)

    def on_operate(self, frame: FrameType, methods: tuple[str, ...], *operands: Any) -> None:
        for value in operands:
            kind = type(value)
            if kind in _CONTAINERS:
                self.touch(frame, value)
            elif kind not in _ATOMS:
                self._operate(frame, methods, value, ())

    def on_inspect(self, frame: FrameType, methods: tuple[str, ...], *operands: Any) -> None:
        self.on_operate(frame, methods, *operands)
        for value in operands:
            if type(value) in _CONTAINERS or not methods:
                self.inspect(frame, [value])

    def on_item(self, frame: FrameType, methods: tuple[str, ...], container: Any, key: Any) -> None:
        kind = type(container)
        if kind in _CONTAINERS:
            self.keyed(frame, container, key)
        elif kind not in _ATOMS:
            self._operate(frame, methods, container, (key,))
            if issubclass(kind, torch.Tensor):
                self.inspect(frame, [key])

    def on_contains(self, frame: FrameType, methods: tuple[str, ...], key: Any, container: Any) -> None:
        self.on_item(frame, methods, container, key)
        if type(container) in (tuple, list) and type(key) in _CONTAINERS:
            self.inspect(frame, [key, container])

    def on_yield(self, frame: FrameType, _: object, value: object) -> None:
        if id(frame.f_code) in self._identified:
            self.identify(value)
        if hasattr(type(value), "__next__"):  # Code in C may advance it, as `itertools.chain` does.
            self.touch(frame, value)

    def on_unknown(self, frame: FrameType, name: str) -> None:
        raise ValueError(f"{name} is not an instruction that graphsafe knows")

    def keyed(self, frame: FrameType, container: Any, key: Any) -> None:
        """One key of a container is used."""
        path = self._sealed.get(id(container))
        if path is not None and isinstance(container, dict) and _is_plain_key(key):
            self.state.guard_entry(_entry_path(path, key), container, key, deep=False)
        else:
            self.touch(frame, container)
        factory = container.default_factory if issubclass(type(container), defaultdict) else None
        if factory is not None and not (_is_plain_key(key) and dict.__contains__(container, key)):
            self._calls.applied(frame, factory)

    def touch(self, frame: FrameType, value: object) -> None:
        """Code in C is about to look into this object."""
        if id(value) not in self._sealed:
            return
        nature = traits_of(type(value)).nature
        if nature is Nature.WEAK:
            self.dereference(value)
        elif not self.state.unseal(value) and nature is not Nature.CACHE:
            self._listener.effect(hidden_state(value, self._sealed[id(value)], frame))

    def inspect(self, frame: FrameType, values: Iterable[Any]) -> None:
        """Code in C is about to look into these, and into what they contain."""
        waiting, seen = [*values], set[int]()
        while waiting:
            value = waiting.pop()
            kind = type(value)
            if kind in _ATOMS or kind is torch.Tensor or id(value) in seen or id(value) in self._inspected:
                continue
            (seen if self.state.number_of(value) is None else self._inspected).add(id(value))
            self.touch(frame, value)
            if traits_of(kind).is_users:
                self.look_up(kind, "__init__")  # Which guards the whole class.
            items = _items_of(value)
            if not _ATOMS.issuperset(map(type, items)):
                waiting += items

    def dereference(self, reference: object) -> object:
        """What a weak reference or proxy leads to."""
        found = cpython.referent(reference)
        if id(reference) in self._sealed:
            if found is not None:
                self.referents[id(found)] = weakref.ref(found), self.state.number_of(found) is None
            self.state.unseal(reference)
        return found

    def identify(self, value: object) -> None:
        """The call depends on which object this is, and not only on what it holds."""
        if self.state.number_of(value) is not None or id(value) in self._arguments:
            self.state.pin(f"the identity of {spell(self.state.path_of(value)).path}", value)

    def identify_each(self, items: Any) -> bool:
        """False if there is no telling what an iteration will give."""
        if type(items) is types.GeneratorType:
            self._identified[id(items.gi_code)] = items.gi_code
        elif type(items) in _CONTAINERS or type(items) in _VIEWS[:2]:
            for item in items:
                self.identify(item)
        else:
            return False
        return True

    def namespace(self, space: dict[str, Any]) -> None:
        """A module's dictionary is about to be used as one."""
        self.state.pin(str(space.get("__name__")), space, deep=False)

    def all_attributes(self, frame: FrameType, owner: object) -> None:
        if issubclass(type(owner), types.ModuleType):
            self.namespace(attributes_of(owner))
            return
        self.touch(frame, owner)
        if _has_loose_attributes(type(owner)) and self.state.number_of(owner) is not None:
            attributes = attributes_of(owner)
            self.state.guard_value(self.state.path_of(owner), (id(owner), "names"), partial(list, attributes))
            for name in [it for it in attributes if type(owner) is OrderedDict or not it.startswith("_")]:
                self._of_loose(frame, name, owner)
        if frame.f_globals.get("__name__") != "torch.nn.modules.module":  # It only looks for its registries.
            self.names.update(attributes_of(owner) or ())

    def place_of(self, frame: FrameType, name: str, tensor: object) -> None:
        """The call asks for something that a copy of a tensor does not keep."""
        if self._is_copied(tensor) and not self._listener.in_operator:
            self._listener.hazard(lost_in_the_copy(name, frame))

    def look_up(self, kind: type, name: str) -> Any:
        """What a class has under this name. The classes that are searched for it are guarded."""
        for base in kind.__mro__:
            members = namespace_of(base)
            found = members.get(name, MISSING)
            if is_mutable(base):
                is_librarys = traits_of(base).is_librarys
                if is_librarys or not is_member(name, len if found is MISSING else found):
                    self.state.guard_entry((base.__name__, ".", name), members, name, deep=False)
                if not is_librarys and self.state.number_of(base) is None:
                    self.state.pin(base.__name__, base)
            if found is not MISSING:
                return found
        return MISSING

    def _operate(self, frame: FrameType, methods: tuple[str, ...], value: Any, rest: Sequence[Any]) -> None:
        kind = type(value)
        if kind in weakref.ProxyTypes:
            self.on_operate(frame, methods, self.dereference(value))
            return
        known = self._natives.get((id(kind), methods))
        if known is None:
            known = self._natives[id(kind), methods] = self._unheard_methods(kind, methods), kind
        for method in known[0]:
            if getattr(method, "__name__", "") not in _ARRAY_LAYOUT or not self._of_array("__len__", value):
                self._calls.call(frame, method, (value, *rest), {})

    def _unheard_methods(self, kind: type, names: tuple[str, ...]) -> list[Any]:
        """Those that are not Python functions, whose frames are heard anyway."""
        nature = traits_of(kind).nature
        if nature is Nature.TRUSTED:
            return []
        found = {name: self.look_up(kind, name) for name in names}
        if "__repr__" in found and all(it is vars(object).get(name) for name, it in found.items()):
            return [id]  # It shows the address.
        unheard = [
            it
            for name, it in found.items()
            if it not in (MISSING, None, vars(object).get(name)) and type(it) is not types.FunctionType
        ]
        return [] if nature in (Nature.TENSOR, Nature.CLASS) else unheard

    def _rule_for(self, kind: type, name: str) -> Rule:
        nature = traits_of(kind).nature
        if nature is Nature.TRUSTED and not issubclass(kind, Marker):
            return _nothing if issubclass(kind, Opaque) else self._of_machinery
        if kind in weakref.ProxyTypes:
            return lambda frame, name, proxy: self.on_attribute(frame, name, self.dereference(proxy))
        if kind is super:
            return lambda frame, name, it: self.on_super_attribute(frame, name, it.__self__)
        found, _ = self.look_up(kind, name), self.look_up(kind, "__getattribute__")
        if nature is Nature.CLASS:
            return self._of_class
        if name == "__dict__":
            return lambda frame, name, owner: self.all_attributes(frame, owner)
        if found is MISSING and _has_loose_attributes(kind):
            return self._of_loose
        if found is MISSING and nature is Nature.METHOD:
            return lambda frame, name, method: self.on_attribute(frame, name, method.__func__)
        if kind is FrameType:
            return self._of_frame
        if nature is Nature.FUNCTION and (name in _TITLES or name == "__annotations__"):
            return self._of_description
        if nature is Nature.MODULE or issubclass(kind, (enum.Enum, logging.Logger)):
            return self._of_singleton
        if nature is Nature.TENSOR and name in TENSOR_STATE:
            return self._of_tensor
        if nature is Nature.FUNCTION and (name in _FUNCTION_PARTS or name == "__globals__"):
            return self._of_function
        if type(found) is property and nature is Nature.FIXED and not getattr(found.fget, "__name__", ""):
            return _nothing  # A field, as pybind11 shows one.
        if type(found) is property and type(getter := found.fget) not in (types.FunctionType, type(None)):
            return lambda frame, name, owner: self._calls.call(frame, getter, (owner,), {})
        is_data = type(found) in _DATA_IN_C and found.__objclass__ is not object
        return partial(self._of_instance, found if is_data else None)

    def _of_singleton(self, frame: FrameType, name: str, owner: Any) -> None:
        """No call makes these, whether or not a guard has seen them yet."""
        space = attributes_of(owner)
        is_module = issubclass(type(owner), types.ModuleType)
        name = "_value_" if name == "value" and isinstance(owner, enum.Enum) else name
        title = space.get("__name__") if is_module else type(owner).__name__
        deep = not is_library(title) if is_module else isinstance(owner, enum.Enum)
        self.state.guard_entry((str(title), ".", name), space, name, deep=deep)
        if is_module and name not in space:
            self.state.guard_entry((str(title), ".", "__getattr__"), space, "__getattr__", deep=deep)

    def _of_class(self, frame: FrameType, name: str, kind: type) -> None:
        self.look_up(kind, name)
        if name in ("__name__", "__qualname__") and not traits_of(kind).is_librarys:
            self._of_description(frame, name, kind)

    def _of_description(self, frame: FrameType, name: str, owner: Any) -> None:
        """The libraries only copy these, or put them in messages."""
        if self.state.number_of(owner) is not None and is_users_frame(frame):
            self.guard_description(owner, name)

    def guard_description(self, owner: Any, name: str) -> None:
        """A name or the annotations of a function or class, which lie in C."""
        path, read = (self.state.path_of(owner), ".", name), partial(getattr, owner, name)
        self.identify(owner)
        guard = self.state.guard_value if name in _TITLES else self.state.guard_result
        guard(path, (id(owner), name), read)

    def _of_loose(self, frame: FrameType, name: str, owner: object) -> None:
        if self.state.number_of(owner) is not None:
            self.identify(owner)
            self._guard_attribute(owner, name, deep=True)

    def _of_machinery(self, frame: FrameType, name: str, owner: object) -> None:
        """Its own code is not followed, so this is an attribute that other code reads, or has replaced."""
        attributes = attributes_of(owner)
        if attributes is None:
            return
        if name in attributes and self.state.number_of(owner) is not None:
            self._guard_attribute(owner, name, deep=False)
        else:
            self._lazy[id(owner), name] = owner

    def _guard_attribute(self, owner: object, name: str, *, deep: bool) -> None:
        self.state.guard_entry((self.state.path_of(owner), ".", name), attributes_of(owner), name, deep=deep)

    def _of_frame(self, frame: FrameType, name: str, seen: FrameType) -> None:
        if name == "f_back":
            self._calls.unaccounted(frame, "sys._getframe")
        elif name in ("f_globals", "f_builtins"):
            self.namespace(getattr(seen, name))

    def _of_function(self, frame: FrameType, name: str, function: types.FunctionType) -> None:
        if name == "__globals__":
            self.namespace(function.__globals__)
        elif self.state.number_of(function) is not None:
            self.state.enter(function)

    def _of_instance(self, data: Any, frame: FrameType, name: str, owner: Any) -> None:
        """`data` is the class's descriptor for a slot or a field in C, if the name is one."""
        path = self._sealed.get(id(owner))
        if path is None:
            return
        nature, attributes = traits_of(type(owner)).nature, attributes_of(owner)
        if data in traits_of(type(owner)).slots and nature is not Nature.THREAD_LOCAL:
            self.state.guard_slot((path, ".", name), owner, data)
        elif data is not None:
            if nature is not Nature.FUNCTION and not self._of_array(name, owner):
                self.touch(frame, owner)
        elif nature is Nature.THREAD_LOCAL:
            read, write = partial(_local_value, owner, name), partial(setattr, owner, name)
            self.state.guard_result((path, ".", name), (id(owner), name), read, write)
        elif attributes is not None:
            self.state.guard_entry((path, ".", name), attributes, name, deep=False)

    def _of_array(self, name: str, array: Any) -> bool:
        """The layout of an array can be guarded however large it is."""
        if name not in _ARRAY_LAYOUT or id(array) not in self._sealed or not is_array(array):
            return False
        read = partial(len, array) if name == "__len__" else partial(getattr, array, name)
        self.state.guard_value((self._sealed[id(array)], ".", name), (id(array), name), read)
        return True

    def _of_tensor(self, frame: FrameType, name: str, tensor: torch.Tensor) -> None:
        path, is_state = (self.state.path_of(tensor), ".", name), self.state.number_of(tensor) is not None
        if name in ("grad", "_grad") and is_state:
            self.uses_gradients = True
            self.identify(tensor)
            self.state.guard_result(path, (id(tensor), "grad"), partial(_gradient, tensor))
        elif name in ("grad", "_grad") and id(tensor) in self._arguments:
            reason = "it uses the `.grad` of an argument, which the graph's copy of it does not keep"
            self._listener.hazard(Fallback("H26", reason, *user_line(frame), "pass gradients in as tensors"))
        elif name == "_version" and is_state and not tensor.is_inference():
            self.identify(tensor)
            self.state.guard_value(path, (id(tensor), name), partial(getattr, tensor, name))
        elif name in ("_version", "_base", "_cdata") or (name in _AUTOGRAD_STATE and tensor.requires_grad):
            self.place_of(frame, name, tensor)

    def _is_copied(self, tensor: Any) -> bool:
        if not isinstance(tensor, torch.Tensor) or self.state.number_of(tensor) is not None:
            return False
        with private.without_torch_function():
            return private.is_plain(tensor) and storage_address(tensor) in self._copied


def _nothing(frame: FrameType, name: str, owner: object) -> None:
    """What lies in an `Opaque` is its author's affair."""


def _has_loose_attributes(kind: type) -> bool:
    """True if a snapshot leaves them out, as they are bookkeeping or hardly ever there."""
    return kind is OrderedDict or issubclass(kind, Marker) or traits_of(kind).nature is Nature.WRAPPER


def _gradient(tensor: torch.Tensor) -> object:
    return tensor.grad if tensor.is_leaf or tensor.retains_grad else None  # Any other would warn.


def _local_value(local: object, name: str) -> object:
    return attributes_of(local).get(name, MISSING)


def _is_module_namespace(space: dict[str, Any]) -> bool:
    return getattr(sys.modules.get(str(space.get("__name__"))), "__dict__", None) is space


def _is_plain_key(key: object) -> bool:
    if type(key) is tuple:
        return all(map(_is_plain_key, key))
    return constant(key) is not None or issubclass(type(key), type)


def _entry_path(path: Path, key: Any) -> Path:
    if type(path) is tuple and path[2] == "_data" and isinstance(key, bytes):  # As `os.environ` keeps it.
        return path[0], "[", key.decode(errors="replace")
    return path, "[", key


def _items_of(value: Any) -> list[Any]:
    kind = type(value)
    if issubclass(kind, dict):
        return [*dict.keys(value), *dict.values(value)]
    base: Any = next(
        (it for it in (tuple, list, set, frozenset, deque, *_VIEWS) if issubclass(kind, it)), None
    )
    return [*base.__iter__(value)] if base else []
