"""`data=`: scalar arguments travel to the device as tensors, so that all their values share a graph."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch

from graphsafe.runtime import selections
from graphsafe.runtime.call import argument_at, replace_argument
from graphsafe.runtime.number import Number, example, read, replace_numbers
from graphsafe.runtime.patches import Patches
from graphsafe.runtime.section import OnDevice
from graphsafe.runtime.signature import Places
from graphsafe.runtime.structure import Builder, Flattener, TooDeepError, take_apart
from graphsafe.runtime.tracing.hooks import follow

_INT64_LIMIT = 2**63


def upload(function: object, places: Places, args: list[Any], kwargs: dict[str, Any]) -> None:
    """Replace the numbers at these places. Anything else there is left as it is."""
    device = _device(function, [*args, *kwargs.values()])
    for place in places:
        value = argument_at(place, args, kwargs)
        if isinstance(value, numbers.Integral) and type(value) is not bool and abs(int(value)) < _INT64_LIMIT:
            exact = torch.full((), int(value), dtype=torch.int64, device=device)
        elif isinstance(value, float):
            exact = torch.full((), value, dtype=torch.float64, device=device)
        else:
            continue
        replace_argument(place, OnDevice(exact), args, kwargs)


def _device(function: object, values: list[Any]) -> torch.device:
    """Where the work is likely to be. A wrong guess costs a copy in each call."""
    for value in values:
        if isinstance(value, torch.Tensor) and value.is_cuda:
            return value.device
    owners = (
        it for it in (getattr(function, "__self__", function), *values[:1]) if isinstance(it, torch.nn.Module)
    )
    tensors = chain(
        take_apart([it for it in values if isinstance(it, (list, tuple, dict, torch.Tensor))])[1].tensors,
        *(it.parameters() for it in owners),
    )
    first = next(tensors, None)
    return (
        first.device if first is not None else torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
    )


@dataclass(frozen=True, eq=False)
class WithNumbers:
    """Calls the function with a `Number` for each uploaded argument."""

    function: Callable[..., Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        args = tuple(Number.of(it.exact) if type(it) is OnDevice else it for it in args)
        kwargs = {name: Number.of(it.exact) if type(it) is OnDevice else it for name, it in kwargs.items()}
        with _BUILDERS.applied(), _FILLERS.applied(), _NEW_FULL.applied(), selections.kept_in_step():
            result = follow(self.function, args, kwargs)
        return _without_numbers(result)


def _without_numbers(result: Any) -> Any:
    parts = Flattener()
    try:
        shape = parts.shape_of(result)
    except TooDeepError:
        return result
    if Number not in map(type, parts.tensors):
        return result
    return Builder(read(parts.tensors), parts.objects).build(shape)


def for_section(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def carried(value: Any) -> Any:
        return OnDevice(value.exact) if isinstance(value, Number) else value

    return tuple(map(carried, args)), {name: carried(value) for name, value in kwargs.items()}


def _numbers_in(data: Any, place: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Number]]:
    if isinstance(data, Number):
        yield place, data
    elif type(data) in (list, tuple):
        for index, item in enumerate(data):
            yield from _numbers_in(item, (*place, index))


def _building_on_device(name: str, build: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def built(data: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        found = list(_numbers_in(data, ()))
        tensor = build(replace_numbers(example, data) if found else data, *args, **kwargs)
        for place, number in found:
            tensor[place].copy_(number.exact)
        return tensor

    return built


def _filling_on_device(name: str, fill: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def filled(*args: Any, **kwargs: Any) -> torch.Tensor:
        value = kwargs.get("fill_value", args[-1] if args else None)
        if not isinstance(value, Number):
            return fill(*args, **kwargs)
        if "fill_value" in kwargs:
            return fill(*args, **{**kwargs, "fill_value": example(value)}).copy_(value.exact)
        return fill(*args[:-1], example(value), **kwargs).copy_(value.exact)

    return filled


# These would read a `Number` on the host, and offer it no say.
_BUILDERS = Patches(torch, ("tensor", "as_tensor"), _building_on_device)
_FILLERS = Patches(torch, ("full", "full_like"), _filling_on_device)
_NEW_FULL = Patches(torch.Tensor, ("new_full",), _filling_on_device)
