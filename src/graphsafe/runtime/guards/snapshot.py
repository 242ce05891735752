"""Snapshots of the Python state that a call depends on.

A snapshot is two things. Its facts describe values and storage, and decide whether two states are
the same. Its watchlist holds every container that was opened, and proves quickly that nothing has
been touched, so the facts are seldom rebuilt.

It starts with all that its roots lead to, but leaves some objects *sealed*: modules, thread-locals, the
libraries' own containers, and whatever keeps its state in C. The tracer then adds each read of those before
it happens. So an object that the call holds is either in the snapshot, or was made by the call.
"""

from __future__ import annotations

import gc
import operator
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import Any

import torch

from graphsafe.runtime import cpython, private
from graphsafe.runtime.cpython import is_mutable
from graphsafe.runtime.guards.access import (
    attributes_of,
    buffer_contents,
    buffer_span,
    cell_contents,
    context_value,
    is_member,
    namespace_of,
    slot_contents,
)
from graphsafe.runtime.guards.changes import KEYS, Change, Path, changes_between, spell
from graphsafe.runtime.guards.natures import (
    Nature,
    Traits,
    native_base,
    traits_of,
)
from graphsafe.runtime.guards.torchscript import ScriptState
from graphsafe.runtime.guards.undo import Undo
from graphsafe.runtime.guards.watchlist import MISSING, Watchlist
from graphsafe.runtime.memory import Layout
from graphsafe.runtime.patches import unpatched
from graphsafe.runtime.source import is_library, is_runtime
from graphsafe.runtime.structure import constant

MAX_VALUES = 500_000
MAX_BUFFER_BYTES = 1 << 20
# Each module has these, so they would be most of the work. The flags of a hook come and go with it.
_UNUSED_BY_FORWARD = {
    "_backward_hooks", "_backward_pre_hooks", "_state_dict_hooks", "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks", "_non_persistent_buffers_set",
    "_forward_hooks_with_kwargs", "_forward_hooks_always_called", "_forward_pre_hooks_with_kwargs",
}  # fmt: skip
_CONTAINERS = (Nature.MAPPING, Nature.COLLECTION)
_SEALED = (Nature.WEAK, Nature.CACHE, Nature.HIDDEN)

Roots = Iterable[tuple[str, object]]
Reader = Callable[[], object]


class Snapshot:
    """A value is followed `deep` if it is the user's. Otherwise its containers and objects stay sealed."""

    def __init__(
        self,
        roots: Roots,
        *,
        open_modules: bool = True,
        ignored: frozenset[str] = frozenset(),
        undo: Undo | None = None,
        entered: Iterable[types.CodeType] = (),
    ) -> None:
        self.roots = list(roots)
        self.ignored = ignored  # Attributes that only eager sections use.
        self.objects: list[object] = []  # Held, so that no id or address in the facts is ever reused.
        self.storages: dict[int, torch.UntypedStorage] = {}
        self.sealed: dict[int, Path] = {}  # By id.
        self.too_large = False
        self.unknown: Path | None = None  # State that TorchScript may use, and that cannot be guarded.
        self.found_tensor: Callable[[torch.Tensor], None] | None = None
        self._open_modules, self._undo = open_modules, undo
        self._numbers: dict[int, int] = {}
        self._facts: list[object] = []
        self._paths: list[Path] = []
        self._object_paths: list[Path] = []
        self._pending: deque[tuple[Path, object, bool]] = deque((*root, True) for root in self.roots)
        self._reads: dict[Hashable, tuple[Any, ...]] = {}  # A method of this class, and its arguments.
        self._buffers: list[object] = []
        self._entered = {id(code): code for code in entered}
        self._scripted: set[int] = set()
        self._watch = Watchlist()
        self.untouched, self.surely_changed = self._watch.untouched, self._watch.replaced_a_plain_value
        self._drain()

    def guard_entry(self, path: Path, space: dict[Any, Any], key: Hashable, *, deep: bool) -> None:
        """One key of a dictionary or namespace, which need not have it."""
        if (id(space), key) not in self._reads:
            self._read((id(space), key), Snapshot._read_entry, path, space, key, deep)

    def guard_slot(self, path: Path, owner: object, slot: types.MemberDescriptorType) -> None:
        self._read((id(owner), slot), Snapshot._read_slot, path, owner, slot, False)

    def guard_result(self, path: Path, key: Hashable, read: Reader, write: Any = None) -> None:
        """The object that `read` returns, and all that it leads to. A `key` is guarded once."""
        self._read(("result", key), Snapshot._probe, path, read, write)

    def guard_value(self, path: Path, key: Hashable, read: Reader) -> None:
        """What `read` returns, by equality."""
        self._read(("value", key), Snapshot._read_value, path, read)

    def pin(self, path: Path, value: object, *, deep: bool = True) -> None:
        """This very object. An equal one in its place no longer makes an equal state."""
        self._read(("pin", id(value)), Snapshot._read_object, path, value, deep)

    def unseal(self, value: object) -> bool:
        """Guard all that a sealed object holds. False if that lies in C."""
        if traits_of(type(value)).nature in (Nature.CACHE, Nature.HIDDEN):
            return False
        self._read(("unseal", id(value)), Snapshot._read_contents, self.sealed[id(value)], value)
        return True

    def enter(self, function: types.FunctionType) -> None:
        """Only the functions that run have their code watched. A model can reach hundreds of others."""
        if id(function) not in self._numbers:
            self.pin(function.__name__, function)
        self._entered[id(function.__code__)] = function.__code__
        self._read(("enter", id(function)), Snapshot._watch_function, function)

    def enter_code(self, code: types.CodeType) -> None:
        """For code that runs in a compiled form, which does not say whose it is."""
        for it in [it for it in self.objects if type(it) is types.FunctionType and it.__code__ is code]:
            self.enter(it)

    def retake(self, roots: Roots, ignored: frozenset[str] | None = None) -> Snapshot:
        ignored = self.ignored if ignored is None else ignored
        entered = self._entered.values()
        fresh = Snapshot(roots, open_modules=self._open_modules, ignored=ignored, entered=entered)
        for key, read in self._reads.items():
            if read[0] is not Snapshot._watch_function:
                fresh._read(key, *read)
        return fresh

    def changes(self, other: Snapshot) -> list[Change]:
        return changes_between(self._facts, other._facts, self._paths, other._paths)

    def writable_tensors(self, arguments: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """What native code might write. Parameters are left out: there would be no room to save them."""
        return [it for it in (*arguments, *self._watch.tensors) if not isinstance(it, torch.nn.Parameter)]

    def named_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((spell(self.path_of(it)).path, it) for it in self._watch.tensors)

    def buffers_over(self, storages: Iterable[torch.UntypedStorage]) -> list[Path]:
        """The guarded arrays that share memory with any of these."""
        held = [(it.data_ptr(), it.data_ptr() + it.nbytes()) for it in storages if it.device.type == "cpu"]
        spans = ((it, buffer_span(it)) for it in (self._buffers if held else ()))
        return [
            self.path_of(it)
            for it, span in spans
            if any(span.start < stop and start < span.stop for start, stop in held)
        ]

    def number_of(self, value: object) -> int | None:
        """The place of an object in `objects`, which is the same in every equal snapshot."""
        return self._numbers.get(id(value))

    def path_of(self, value: object) -> Path:
        number = self._numbers.get(id(value))
        return f"<{type(value).__name__}>" if number is None else self._object_paths[number]

    def _read(self, key: Hashable, method: Any, *args: object) -> None:
        if key not in self._reads:
            self._reads[key] = (method, *args)
            method(self, *args)
            self._drain()

    def _read_entry(self, path: Path, space: dict[Any, Any], key: Hashable, deep: bool) -> None:
        value = unpatched(dict.get(space, key, MISSING), MISSING)
        self._watch.entry(space, key, value)
        self._pending.append((path, value, deep))
        if self._undo and deep and value is not MISSING:
            self._undo.note_variable(partial(space.get, key), partial(space.__setitem__, key))

    def _read_slot(self, path: Path, owner: object, slot: types.MemberDescriptorType, deep: bool) -> None:
        self._probe(path, partial(slot_contents, slot, owner), partial(slot.__set__, owner), deep)

    def _read_value(self, path: Path, read: Reader) -> None:
        self._note(path, ("value", self._watch.equal_value(read)))

    def _read_object(self, path: Path, value: object, deep: bool) -> None:
        self._pending.append((path, value, deep))

    def _read_contents(self, path: Path, value: Any) -> None:
        self.sealed.pop(id(value), None)
        traits = traits_of(type(value))
        if traits.nature is Nature.WEAK:
            self._probe(path, partial(cpython.referent, value))
        elif traits.nature is Nature.THREAD_LOCAL:
            self._probe(path, partial(attributes_of, value))
        deep = traits.nature is Nature.MODULE and not is_library(attributes_of(value).get("__name__"))
        contents = self._visit_contents(path, value, traits.nature, deep)
        self._note(path, (contents, self._visit_attributes(path, value, traits, deep)))

    def _note(self, path: Path, fact: object) -> None:
        self._paths.append(path)
        self._facts.append(fact)

    def _drain(self) -> None:
        while self._pending and not self.too_large:
            path, value, deep = self._pending.popleft()
            self._note(path, constant(value) or self._visit(path, value, deep))
            self.too_large |= len(self._facts) + len(self._pending) > MAX_VALUES
        self._pending.clear()

    def _visit(self, path: Path, value: Any, deep: bool) -> object:
        kind = type(value)
        if kind is tuple:  # Whether two equal tuples are one object is the interpreter's whim.
            self._follow(path, "[", enumerate(value), deep)
            return (tuple, len(value))
        if value is MISSING:
            return "missing"
        number = self._numbers.setdefault(id(value), len(self.objects))
        if number < len(self.objects):
            return ("again", number)
        self.objects.append(value)
        self._object_paths.append(path)
        traits = traits_of(kind)
        if visit := _VISITS.get(traits.nature):
            return visit(self, path, value, traits, deep)
        if issubclass(kind, torch.nn.Module) and not self._open_modules:
            return id(value)
        deep = deep or traits.is_users
        contents = self._visit_buffer(value) if traits.nature is Nature.HIDDEN else None
        if traits.by_name or (not deep and (traits.nature in _CONTAINERS or traits.nature is Nature.PLAIN)):
            return self._seal(path, value, traits)
        if traits.nature in _SEALED and contents is None:
            self.sealed[id(value)] = path
        contents = contents or self._visit_contents(path, value, traits.nature, deep)
        names = self._visit_attributes(path, value, traits, deep)
        if contents is None and (names is None or traits.nature is not Nature.PLAIN):
            return (id(value), names)  # Part of it is in C, so only the same object will do.
        return (kind, contents, names)

    def _seal(self, path: Path, value: object, traits: Traits) -> object:
        self.sealed[id(value)] = path
        if traits.nature is not Nature.PLAIN:
            return id(value)
        self._watch_holder(value)
        return (id(value), id(type(value)), id(attributes_of(value)))

    def _visit_tensor(self, path: Path, tensor: torch.Tensor, traits: Traits, deep: bool) -> object:
        names = self._visit_attributes(path, tensor, traits, True)
        if not private.is_plain(tensor) or torch.nn.parameter.is_lazy(tensor):
            return (id(tensor), type(tensor), names)
        storage = tensor.untyped_storage()
        self.storages[storage.data_ptr()] = storage
        self._watch.tensor(tensor)
        if self.found_tensor:
            self.found_tensor(tensor)
        return (tensor.data_ptr(), Layout.of(tensor), tensor.requires_grad, type(tensor), names)

    def _visit_wrapper(self, path: Path, wrapper: Any, traits: Traits, deep: bool) -> object:
        self._follow(path, ".", [("__wrapped__", wrapper.__wrapped__)], True)
        return type(wrapper)

    def _visit_method(self, path: Path, method: types.MethodType, traits: Traits, deep: bool) -> object:
        self._pending += [("self", method.__self__, deep), (path, method.__func__, deep)]
        return types.MethodType

    def _visit_trusted(self, path: Path, value: object, traits: Traits, deep: bool) -> object:
        return id(value)

    def _visit_class(self, path: Path, kind: type, traits: Traits, deep: bool) -> object:
        """A library's classes are guarded by the names that a call looks up."""
        if traits_of(kind).is_librarys:
            return id(kind)
        members = namespace_of(kind)
        self._watch.mapping(members, members.keys(), members.values())
        self._watch.parts(kind)
        kept = [(name, it) for name, it in members.items() if is_member(name, it)]
        self._follow(kind.__name__, ".", kept, True)
        self._pending += [(path, it, True) for it in (*kind.__bases__, type(kind))]
        return (id(kind), tuple(name for name, _ in kept))

    def _visit_function(self, path: Path, function: types.FunctionType, traits: Traits, deep: bool) -> object:
        module, code = function.__globals__.get("__name__"), function.__code__
        if is_runtime(module):
            return code
        deep = not is_library(module)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._visit_cell(name, cell, deep)
        self._follow(path, ".", [("defaults", (function.__defaults__, function.__kwdefaults__))], deep)
        if id(code) in self._entered:
            self._watch_function(function)
        if not deep:
            self.sealed[id(function)] = path
        names = self._visit_attributes(path, function, traits, True) if deep else None
        return (code, id(function.__globals__), names)

    def _watch_function(self, function: types.FunctionType) -> None:
        self._watch.parts(function)

    def _visit_cell(self, path: Path, cell: types.CellType, deep: bool) -> None:
        contents = cell_contents(cell)
        if self._undo or contents is MISSING:
            self._probe(path, partial(cell_contents, cell), partial(setattr, cell, "cell_contents"), deep)
        else:
            self._watch.cell(cell)
            self._pending.append((path, contents, deep))

    def _visit_script(self, path: Path, value: Any, traits: Traits, deep: bool) -> object:
        is_method = isinstance(value, torch.ScriptMethod)
        state = ScriptState(value.owner if is_method else value, self._scripted)
        path = path[0] if type(path) is tuple and path[2] == "_c" else path
        values: Any = self._watch.equal_value(state.read) if state.places else ()
        for (name, _, _), fingerprint in zip(state.places, values, strict=True):
            self._note((path, ".", name), fingerprint)
        self._pending += [(path, it, True) for it in state.tensors]
        self.unknown = self.unknown or (state.unknown and (path, ".", state.unknown))
        return id(value)

    def _visit_buffer(self, value: Any) -> object:
        """The contents of a NumPy array or other buffer, if they are few enough to compare in every call."""
        try:
            with memoryview(value) as view:
                fits = view.nbytes <= MAX_BUFFER_BYTES and "O" not in view.format
        except (TypeError, ValueError, BufferError):
            return None
        if not fits:
            return None
        self._buffers.append(value)
        return self._watch.equal_value(partial(buffer_contents, value))

    def _visit_contents(self, path: Path, value: Any, nature: Nature, deep: bool) -> object:
        if nature in _CONTAINERS and self._undo and deep:
            self._undo.note_container(value)
        if nature is Nature.MAPPING:
            base: Any = OrderedDict if isinstance(value, OrderedDict) else dict
            keys = base.keys(value)
            self._watch.mapping(value, keys, base.values(value))
            if keys:
                self._pending.append(((path, KEYS, None), tuple(keys), deep))
                self._follow(path, "[", base.items(value), deep)
            if isinstance(value, defaultdict):
                self._probe(path, partial(getattr, value, "default_factory"))
            return len(keys)
        if nature is Nature.COLLECTION:
            self._watch.items(value)
            self._follow(path, "[", enumerate(value), deep)
            return len(value)
        if nature is Nature.PARTIAL:
            self._follow(path, ".", [(it, getattr(value, it)) for it in ("func", "args", "keywords")], True)
            return ()
        if nature is Nature.HOLDER:
            held = (it for it in gc.get_referents(value) if not isinstance(it, (str, types.ModuleType)))
            self._pending += [(path, it, deep) for it in held]
        elif nature is Nature.CELL:
            self._visit_cell(path, value, True)
        elif nature is Nature.CONTEXT_VARIABLE:
            self._probe(path, partial(context_value, value))
        elif nature is Nature.FIXED and isinstance(value, (str, bytes, int, float, complex)):
            return native_base(type(value)).__repr__(value)  # type: ignore[call-arg]
        return None

    def _visit_attributes(self, path: Path, value: object, traits: Traits, deep: bool) -> Any:
        """Their names, or None if it can have none."""
        kind = type(value)
        is_bare = kind is OrderedDict or traits.nature is Nature.THREAD_LOCAL
        attributes = None if is_bare else attributes_of(value)
        # The collector shows every attribute at once, so it is no use where some may change.
        at_once = traits.nature is Nature.PLAIN and not (self.ignored or self._undo)
        if at_once:
            self._watch.parts(value)
        elif not is_bare and traits.nature not in (Nature.TENSOR, Nature.FUNCTION):
            self._watch_holder(value)
        slots = [
            (slot, slot_contents(slot, value)) for slot in traits.slots if slot.__name__ not in self.ignored
        ]
        for slot, contents in slots:
            if at_once and contents is not MISSING:
                self._pending.append(((path, ".", slot.__name__), contents, deep))
            else:
                self._read_slot((path, ".", slot.__name__), value, slot, deep)
        if traits.is_users:
            self._pending.append((path, kind, True))
        if attributes is None:
            return () if traits.slots else None
        if self._undo and deep:
            self._undo.note_container(attributes)
        if self.ignored and traits.nature is not Nature.TENSOR:
            return self._visit_some_attributes(path, attributes, deep)
        self._watch.mapping(attributes, attributes.keys(), attributes.values())
        unused = _UNUSED_BY_FORWARD if issubclass(kind, torch.nn.Module) else ()
        self._follow(path, ".", [item for item in attributes.items() if item[0] not in unused], deep)
        return tuple(attributes)

    def _visit_some_attributes(
        self, path: Path, attributes: dict[str, object], deep: bool
    ) -> tuple[str, ...]:
        names = tuple(name for name in attributes if name not in self.ignored)
        self._watch.equal_value(partial(operator.sub, attributes.keys(), self.ignored))
        for name in names:
            self._watch.entry(attributes, name, attributes[name])
        self._follow(path, ".", [(name, attributes[name]) for name in names], deep)
        return names

    def _watch_holder(self, value: object) -> None:
        """For another `__class__` or `__dict__`, where a change of one attribute must not count."""
        if is_mutable(type(value)):
            self._watch.same_object(partial(type, value))
        if attributes_of(value) is not None:
            self._watch.same_object(partial(attributes_of, value))

    def _follow(self, path: Path, separator: str, items: Iterable[tuple[object, object]], deep: bool) -> None:
        for key, value in items:
            self._pending.append(((path, separator, key), value, deep))
            if len(self._pending) > MAX_VALUES:
                break

    def _probe(self, path: Path, read: Reader, write: Any = None, deep: bool = True) -> None:
        value = self._watch.same_object(read)
        self._pending.append((path, value, deep))
        if self._undo and deep and write and value is not MISSING:
            self._undo.note_variable(read, write)


_VISITS: dict[Nature, Callable[[Snapshot, Path, Any, Traits, bool], object]] = {
    Nature.TENSOR: Snapshot._visit_tensor,
    Nature.WRAPPER: Snapshot._visit_wrapper,
    Nature.METHOD: Snapshot._visit_method,
    Nature.TRUSTED: Snapshot._visit_trusted,
    Nature.CLASS: Snapshot._visit_class,
    Nature.FUNCTION: Snapshot._visit_function,
    Nature.SCRIPT: Snapshot._visit_script,
}
