"""Takes nested arguments and results apart into a hashable shape and its leaves, and rebuilds them."""

from __future__ import annotations

import copy
import dataclasses
import enum
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from graphsafe.runtime import private

Shape = tuple[Any, ...]
_ATOMS = frozenset(
    {type(None), bool, int, str, bytes, range, type(...), torch.Size}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format}
)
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
    if issubclass(kind, (float, complex)):
        return ("constant", Constant(value, repr(value)))
    if kind.__module__ in _NUMBER_TYPES and hasattr(kind, "__float__") and kind.__hash__ is not None:
        return ("constant", Constant(value, repr(value)))
    if issubclass(kind, (int, str, bytes)):
        return ("atom", kind, value)
    return None


class Flattener:
    """Collects distinct tensors, and the objects that it does not open, in order of first appearance.

    `opens` says which other objects are taken apart by their attributes, as dataclasses are.
    """

    def __init__(self, opens: Callable[[object], bool] | None = None) -> None:
        self.tensors: list[torch.Tensor] = []
        self.objects: list[object] = []
        self._numbers: dict[int, int] = {}
        self._opens = opens

    def shape_of(self, value: Any, depth: int = 0) -> Shape:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            return ("tensor", self._number(value, self.tensors))
        if leaf := constant(value):
            return leaf
        if depth > _MAX_DEPTH:
            raise TooDeepError
        if kind is tuple or kind is list or _is_record(kind):
            return ("sequence", kind, self._shapes(value, depth))
        if kind is dict or kind is OrderedDict:
            return ("mapping", kind, self._shapes(value, depth), self._shapes(value.values(), depth))
        if kind is slice:
            return ("slice", self._shapes((value.start, value.stop, value.step), depth))
        if issubclass(kind, dict) and _is_dataclass(kind) and (node := private.pytree_node(kind)):
            children, context = node.flatten_fn(value)  # Such as the results of transformers.
            return ("pytree", kind, self._shapes(children, depth), self.shape_of(context, depth + 1))
        if _is_dataclass(kind) or (self._opens is not None and self._opens(value)):
            attributes = _attributes(value)
            return ("attributes", kind, tuple(attributes), self._shapes(attributes.values(), depth))
        return ("object", self._number(value, self.objects))

    def _shapes(self, values: Any, depth: int) -> tuple[Shape, ...]:
        return tuple([self.shape_of(value, depth + 1) for value in values])

    def _number(self, value: Any, seen: list[Any]) -> int:
        number = self._numbers.setdefault(id(value), len(seen))
        if number == len(seen):
            seen.append(value)
        return number


def rebuild(shape: Shape, tensors: Sequence[torch.Tensor], objects: Sequence[object]) -> Any:
    def each(shapes: Sequence[Shape]) -> list[Any]:
        return [rebuild(child, tensors, objects) for child in shapes]

    match shape:
        case ("tensor", number):
            return tensors[number]
        case ("atom", _, value):
            return value
        case ("constant", leaf):
            return leaf.value
        case ("object", number):
            return objects[number]
        case ("sequence", kind, items):
            return kind._make(each(items)) if hasattr(kind, "_make") else kind(each(items))
        case ("mapping", kind, keys, values):
            return kind(zip(each(keys), each(values), strict=True))
        case ("slice", parts):
            return slice(*each(parts))
        case ("pytree", kind, children, context):
            return private.pytree_node(kind).unflatten_fn(each(children), rebuild(context, tensors, objects))
    _, kind, names, values = shape
    made = kind.__new__(kind)  # Not `kind(...)`: the user's `__init__` has run once already.
    for name, value in zip(names, each(values), strict=True):
        object.__setattr__(made, name, value)
    return made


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
