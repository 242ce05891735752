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
from graphsafe.runtime.structure import Flattener, TooDeepError, rebuild


class UnkeyableError(Exception):
    """The arguments have no structural key. The message says why."""


class Call:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], static: Collection[int | str]) -> None:
        self.args, self.kwargs = args, kwargs
        self._static_places = static
        flattener = Flattener()
        try:
            # Static arguments go first, which makes their tensors a prefix of the list.
            for place in static:
                if isinstance(place, str):
                    flattener.shape_of(kwargs.get(place))
                elif place < len(args):
                    flattener.shape_of(args[place])
            self.static_count = len(flattener.tensors)
            self._shape = (flattener.shape_of(args), flattener.shape_of(kwargs) if kwargs else None)
        except TooDeepError:
            raise UnkeyableError("an argument contains itself or is nested too deeply") from None
        self.tensors, self.objects = flattener.tensors, flattener.objects
        if not all(map(private.is_plain, self.tensors)):
            raise UnkeyableError("an argument is a sparse, nested, quantized or subclassed tensor")
        self.key: Hashable = (
            self._shape,
            tuple([(Layout.of(tensor), type(tensor), tensor.requires_grad) for tensor in self.tensors]),
            overlaps(self.tensors),
        )

    def with_tensors(self, tensors: Sequence[torch.Tensor]) -> Call:
        positional, named = self._shape
        args = rebuild(positional, tensors, self.objects)
        return Call(args, rebuild(named, tensors, self.objects) if named else {}, self._static_places)

    def was_modified(self) -> bool:
        """True if the function changed a container that it was given, or a tensor's layout."""
        try:
            now = Call(self.args, self.kwargs, self._static_places)
        except UnkeyableError:
            return True
        same_leaves = all(map(is_, (*now.tensors, *now.objects), (*self.tensors, *self.objects)))
        return now.key != self.key or not same_leaves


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
    return tuple(places)
