"""Takes nested arguments and results apart into a hashable shape and its leaves, and rebuilds them."""

from __future__ import annotations

import dataclasses
import enum
import logging
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from graphsafe.runtime.cpython import is_mutable

Shape = tuple[Any, ...]
Test = Callable[[object], bool]
_ATOMS = frozenset(
    {type(None), bool, int, str, bytes, range, type(...), torch.Size}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format}
)
_CONTAINERS = (list, dict, OrderedDict)
_VALUES = (int, float, complex, str, bytes)
_NUMBER_TYPES = {"decimal", "fractions", "numpy"}
_REBUILT_BASES = (object, types.SimpleNamespace, *_CONTAINERS)
_MAX_DEPTH = 64


class TooDeepError(Exception):
    """The value contains itself, or nests too far to follow."""


class Constant:
    """An immutable value that equals only values that behave the same: 0.0 is not -0.0, and NaN is NaN."""

    __slots__ = ("spelling", "value")

    def __init__(self, value: object, spelling: Hashable) -> None:
        self.value, self.spelling = value, (type(value), spelling)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self.spelling == other.spelling

    def __hash__(self) -> int:
        return hash(self.spelling)


def constant(value: Any) -> Shape | None:
    """The shape of an immutable leaf, or None for anything else."""
    kind = type(value)
    if kind in _ATOMS or issubclass(kind, enum.Enum):
        return ("atom", kind, value)
    if kind is float:
        return ("constant", Constant(value, repr(value)))
    if kind.__module__ in _NUMBER_TYPES and hasattr(kind, "__float__") and kind.__hash__ is not None:
        # One of NumPy's records is a view of its array.
        return None if hasattr(kind, "__setitem__") else ("constant", Constant(value, repr(value)))
    return _bare_value(value) if issubclass(kind, _VALUES) and not kind.__dictoffset__ else None


def _bare_value(value: Any) -> Shape | None:
    """The shape of a subclass's number or text, for as long as it has no attributes."""
    if _attributes(value):
        return None
    if isinstance(value, (float, complex)):
        return ("constant", Constant(value, repr(value)))
    return ("atom", type(value), value)


class Flattener:
    """Collects distinct tensors, containers, and the objects that it does not open, in order of appearance.

    `keeps` says what to leave unopened whatever its type. `opens` says which other objects are taken
    apart by their attributes, as dataclasses are.
    """

    def __init__(self, keeps: Test | None = None, opens: Test | None = None) -> None:
        self.tensors: list[torch.Tensor] = []
        self.containers: list[object] = []
        self.objects: list[object] = []
        self.generators: list[torch.Generator] | None = None  # If set, they are leaves of their own.
        self._numbers: dict[int, int] = {}
        self._keeps, self._opens = keeps, opens

    def shape_of(self, value: Any, depth: int = 0) -> Shape:
        kind = type(value)
        if self._keeps is not None and self._keeps(value):
            return ("object", self._number(value, self.objects))
        if issubclass(kind, torch.Tensor):
            return ("tensor", self._number(value, self.tensors))
        if leaf := constant(value):
            return leaf
        if depth > _MAX_DEPTH:
            raise TooDeepError
        if kind is tuple:
            return ("sequence", kind, self._shapes(value, depth))
        if _is_record(kind):
            items = ("sequence", kind, self._shapes(value, depth))
            return self._filled(value, items, depth) if kind.__dictoffset__ else items
        if issubclass(kind, _VALUES) and (leaf := _bare_value(value)):
            return leaf
        if kind is torch.Generator and self.generators is not None:
            return ("generator", self._number(value, self.generators), value.device)
        if kind is slice:
            return ("slice", self._shapes((value.start, value.stop, value.step), depth))
        if not (kind in _CONTAINERS or _is_dataclass(kind) or (self._opens and self._opens(value))):
            return ("object", self._number(value, self.objects))
        if id(value) in self._numbers:
            return ("again", self._numbers[id(value)])
        contents = self._contents(value, depth)
        return ("container", self._number(value, self.containers), contents)

    def _contents(self, value: Any, depth: int) -> Shape:
        kind = type(value)
        base: Any = kind if kind in _CONTAINERS else _native_base(kind)
        if base is list:
            items: Shape = ("sequence", kind, self._shapes(list.__iter__(value), depth))
        elif base in _CONTAINERS:
            keys, values = base.keys(value), base.values(value)
            items = ("mapping", kind, self._shapes(keys, depth), self._shapes(values, depth))
        else:
            attributes = _attributes(value)
            return ("attributes", kind, tuple(attributes), self._shapes(attributes.values(), depth))
        return items if kind is list or kind is dict else self._filled(value, items, depth)

    def _filled(self, value: Any, items: Shape, depth: int) -> Shape:
        """For a container that may have attributes too, as a state dict and transformers' results do."""
        attributes = _attributes(value)
        if not attributes:
            return items
        return ("filled", items, tuple(attributes), self._shapes(attributes.values(), depth))

    def _shapes(self, values: Any, depth: int) -> tuple[Shape, ...]:
        return tuple([self.shape_of(value, depth + 1) for value in values])

    def _number(self, value: Any, seen: list[Any]) -> int:
        number = self._numbers.setdefault(id(value), len(seen))
        if number == len(seen):
            seen.append(value)
        return number


class Builder:
    """The inverse of `Flattener`, with new leaves. The `containers` that are given, by number, are kept."""

    def __init__(
        self,
        tensors: Sequence[torch.Tensor],
        objects: Sequence[object],
        generators: Sequence[object] = (),
        containers: Mapping[int, object] | None = None,
    ) -> None:
        self._tensors, self._objects, self._generators = tensors, objects, generators
        self._containers = dict(containers or {})

    def build(self, shape: Shape) -> Any:
        match shape:
            case ("tensor", number):
                return self._tensors[number]
            case ("atom", _, value):
                return value
            case ("constant", leaf):
                return leaf.value
            case ("object", number):
                return self._objects[number]
            case ("generator", number, _):
                return self._generators[number]
            case ("container", number, contents):
                return self._containers.setdefault(number, self.build(contents))
            case ("again", number):
                return self._containers[number]
            case ("sequence", kind, items):
                return _sequence(kind, self._each(items))
            case ("mapping", kind, keys, values):
                return _mapping(kind, zip(self._each(keys), self._each(values), strict=True))
            case ("slice", parts):
                return slice(*self._each(parts))
        tag, inner, names, values = shape
        # None of the class's own Python runs: it has run once already, and left these attributes.
        made = self.build(inner) if tag == "filled" else _native_base(inner).__new__(inner)
        for name, value in zip(names, self._each(values), strict=True):
            if type(name) is types.MemberDescriptorType:
                name.__set__(made, value)
            else:
                object.__getattribute__(made, "__dict__")[name] = value
        return made

    def _each(self, shapes: Sequence[Shape]) -> list[Any]:
        return [self.build(shape) for shape in shapes]


def leaves(shape: Shape, path: str) -> Iterator[tuple[str, Shape]]:
    """Each leaf of a shape, with the way to it as Python would spell it."""
    parts: Iterable[tuple[str, Shape]]
    match shape:
        case ("container", _, contents):
            parts = [("", contents)]
        case ("sequence", kind, items) if hasattr(kind, "_fields"):
            parts = zip((f".{name}" for name in kind._fields), items, strict=True)
        case ("sequence", _, items) | ("slice", items):
            parts = ((f"[{index}]", item) for index, item in enumerate(items))
        case ("mapping", _, keys, items):
            parts = zip((f"[{key[-1]!r}]" for key in keys), items, strict=True)
        case ("filled", contents, names, items):
            own = (it for it in zip(map(_dotted, names), items, strict=True) if it[1] not in contents[-1])
            parts = [("", contents), *own]
        case ("attributes", _, names, items):
            parts = zip(map(_dotted, names), items, strict=True)
        case _:
            yield path, shape
            return
    for step, part in parts:
        yield from leaves(part, path + step)


def take_apart(value: object, keeps: Test | None = None) -> tuple[Shape, Flattener]:
    """A result's shape and leaves. One that is too deep to follow is a single object."""
    flattener = Flattener(keeps, is_plain_object)
    try:
        return flattener.shape_of(value), flattener
    except TooDeepError:
        flattener = Flattener(keeps=lambda _: True)
        return flattener.shape_of(value), flattener


def is_plain_object(value: object) -> bool:
    """True if the instance dictionary is all there is to the object."""
    kind = type(value)
    if kind is types.SimpleNamespace:
        return True
    if issubclass(kind, logging.Logger):  # Its name stands for one object in the whole process.
        return False
    slotted = any(vars(base).get("__slots__") for base in kind.__mro__)
    return kind.__new__ is object.__new__ and hasattr(value, "__dict__") and not slotted


def _is_record(kind: type) -> bool:
    return issubclass(kind, tuple) and (hasattr(kind, "_make") or hasattr(kind, "n_fields"))


def _is_dataclass(kind: type) -> bool:
    """True for one that can be rebuilt. An exception, say, keeps part of its state in C."""
    is_data = dataclasses.is_dataclass(kind) and not issubclass(kind, torch.nn.Module)
    return is_data and _native_base(kind) in _REBUILT_BASES


def _native_base(kind: Any) -> Any:
    """The nearest base that lays out its instances in C."""
    while is_mutable(kind) and type(vars(kind).get("__new__")) is not type(len):
        kind = kind.__base__
    return kind


def _attributes(value: Any) -> dict[Any, Any]:
    """What the instance itself holds, by name or by slot."""
    kind = type(value)
    attributes = dict(object.__getattribute__(value, "__dict__")) if kind.__dictoffset__ else {}
    for base in kind.__mro__:
        for slot in vars(base).values() if vars(base).get("__slots__") else ():
            if type(slot) is types.MemberDescriptorType:
                with suppress(AttributeError):
                    attributes[slot] = slot.__get__(value)
    return attributes


def _dotted(name: object) -> str:
    return f".{getattr(name, '__name__', name)}"


def _sequence(kind: Any, items: list[Any]) -> Any:
    if kind is list or kind is tuple or hasattr(kind, "n_fields"):
        return kind(items)
    if issubclass(kind, tuple):
        return tuple.__new__(kind, items)
    made = list.__new__(kind)
    list.extend(made, items)
    return made


def _mapping(kind: Any, items: Iterable[tuple[Any, Any]]) -> Any:
    if kind in _CONTAINERS:
        return kind(items)
    base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
    made = base.__new__(kind)
    for key, value in items:
        base.__setitem__(made, key, value)
    return made
