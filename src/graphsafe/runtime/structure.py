"""Takes nested arguments and results apart into a hashable shape and its leaves, and rebuilds them."""

from __future__ import annotations

import copy
import dataclasses
import enum
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from graphsafe.runtime import private

Shape = tuple[Any, ...]
Test = Callable[[object], bool]
_ATOMS = frozenset(
    {type(None), bool, int, str, bytes, range, type(...), torch.Size}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format}
)
_CONTAINERS = (list, dict, OrderedDict)
_NUMBER_TYPES = {"decimal", "fractions", "numpy"}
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
    if kind is float or (issubclass(kind, (float, complex)) and not getattr(value, "__dict__", None)):
        return ("constant", Constant(value, repr(value)))
    if kind.__module__ in _NUMBER_TYPES and hasattr(kind, "__float__") and kind.__hash__ is not None:
        return ("constant", Constant(value, repr(value)))
    if issubclass(kind, (int, str, bytes)) and not getattr(value, "__dict__", None):
        return ("atom", kind, value)
    return None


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
        if kind is tuple or _is_record(kind):
            return ("sequence", kind, self._shapes(value, depth))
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
        if kind is list:
            return ("sequence", kind, self._shapes(value, depth))
        if kind in _CONTAINERS:
            return ("mapping", kind, self._shapes(value, depth), self._shapes(value.values(), depth))
        if issubclass(kind, dict) and (node := private.pytree_node(kind)):
            children, context = node.flatten_fn(value)  # Such as the results of transformers.
            fields = tuple(context) if type(context) is list else context
            return ("pytree", kind, self._shapes(children, depth), self.shape_of(fields, depth + 1))
        attributes = _attributes(value)
        return ("attributes", kind, tuple(attributes), self._shapes(attributes.values(), depth))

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
                return kind._make(self._each(items)) if hasattr(kind, "_make") else kind(self._each(items))
            case ("mapping", kind, keys, values):
                return kind(zip(self._each(keys), self._each(values), strict=True))
            case ("slice", parts):
                return slice(*self._each(parts))
            case ("pytree", kind, children, context):
                return private.pytree_node(kind).unflatten_fn(self._each(children), self.build(context))
        _, kind, names, values = shape
        made = kind.__new__(kind)  # Not `kind(...)`: the user's `__init__` has run once already.
        for name, value in zip(names, self._each(values), strict=True):
            object.__setattr__(made, name, value)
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
        case ("pytree", _, items, ("sequence", _, keys)) if len(keys) == len(items):
            parts = zip((f"[{key[-1]!r}]" for key in keys), items, strict=True)
        case ("pytree", _, items, _):
            parts = ((f"[{index}]", item) for index, item in enumerate(items))
        case ("attributes", _, names, items):
            parts = zip((f".{name}" for name in names), items, strict=True)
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
    slotted = any(vars(base).get("__slots__") for base in kind.__mro__)
    return kind.__new__ is object.__new__ and hasattr(value, "__dict__") and not slotted


def _is_record(kind: type) -> bool:
    return issubclass(kind, tuple) and (hasattr(kind, "_make") or hasattr(kind, "n_fields"))


def _is_dataclass(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) and not issubclass(kind, torch.nn.Module)


def _attributes(value: Any) -> dict[str, Any]:
    attributes = copy.copy(getattr(value, "__dict__", {}))
    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value))
        attributes.update((name, getattr(value, name)) for name in names if hasattr(value, name))
    return attributes
