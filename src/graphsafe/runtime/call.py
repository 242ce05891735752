"""One call's arguments, and the structural key under which its graphs are filed."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from operator import is_
from typing import Any

import torch

from graphsafe.errors import InputError, brief
from graphsafe.runtime import private
from graphsafe.runtime.memory import Layout, overlaps
from graphsafe.runtime.structure import Builder, Flattener, TooDeepError


class UnkeyableError(Exception):
    """The arguments have no structural key. The message says why."""


class Call:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], static: Collection[int | str]) -> None:
        self.args, self.kwargs = args, kwargs
        self._static_places = static
        flattener = Flattener()
        try:
            # Static arguments go first, which makes their tensors a prefix of the list.
            shapes = [flattener.shape_of(_argument_at(place, args, kwargs)) for place in static]
            self.static_count = len(flattener.tensors)
            self._shapes = (*shapes, flattener.shape_of(args), flattener.shape_of(kwargs))
        except TooDeepError:
            raise UnkeyableError("an argument contains itself or is nested too deeply") from None
        self.tensors, self.containers = flattener.tensors, flattener.containers
        # Attributes that were set on a tensor are guarded as any object's are.
        self.objects = flattener.objects + [vars(tensor) for tensor in self.tensors if vars(tensor)]
        if not all(map(private.is_plain, self.tensors)):
            raise UnkeyableError("an argument is a sparse, nested, quantized or subclassed tensor")
        self.key: Hashable = (
            self._shapes,
            tuple(
                [
                    (Layout.of(tensor), type(tensor), tensor.requires_grad, not vars(tensor))
                    for tensor in self.tensors
                ]
            ),
            overlaps(self.tensors),
        )

    def with_tensors(self, tensors: Sequence[torch.Tensor]) -> Call:
        *_, args, kwargs = map(Builder(tensors, self.objects).build, self._shapes)
        return Call(args, kwargs, self._static_places)

    def was_modified(self) -> bool:
        """True if the function changed a container that it was given, or a tensor's layout."""
        try:
            now = Call(self.args, self.kwargs, self._static_places)
        except UnkeyableError:
            return True
        same_leaves = all(map(is_, (*now.tensors, *now.objects), (*self.tensors, *self.objects)))
        return now.key != self.key or not same_leaves


def _argument_at(place: int | str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    if isinstance(place, str):
        return kwargs.get(place)
    return args[place] if place < len(args) else None


def static_places(function: Callable[..., Any], static: str | Iterable[int | str]) -> tuple[int | str, ...]:
    """Every position and keyword by which the named arguments can arrive."""
    if not isinstance(static, Iterable):
        raise InputError(f"static must list argument names or positions, not {brief(static)}")
    wanted = [static] if isinstance(static, str) else list(static)
    if not wanted:
        return ()
    try:
        target = function.forward if isinstance(function, torch.nn.Module) else function
        parameters = list(inspect.signature(target).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    kinds = {parameter.kind for parameter in parameters}
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names = positional + [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
    any_position = not parameters or inspect.Parameter.VAR_POSITIONAL in kinds
    places: list[int | str] = []
    for item in wanted:
        if isinstance(item, str) and (item in names or inspect.Parameter.VAR_KEYWORD in kinds):
            places += [item, positional.index(item)] if item in positional else [item]
        elif type(item) is int and item >= 0 and (item < len(positional) or any_position):
            places += [item, *positional[item : item + 1]]
        else:
            raise InputError(f"static names {brief(item)}, but the arguments are ({', '.join(names)})")
    return tuple(dict.fromkeys(places))
