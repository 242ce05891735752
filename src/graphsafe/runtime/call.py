"""One call's arguments, and the structural key under which its graphs are filed."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from operator import is_
from typing import Any

import torch

from graphsafe.runtime import private
from graphsafe.runtime.memory import overlaps
from graphsafe.runtime.structure import Builder, Flattener, Shape, TooDeepError, leaves


class UnkeyableError(Exception):
    """The arguments have no structural key. The message says why."""


class Call:
    __slots__ = (
        "_addresses", "_names", "_shapes", "_static_places", "args", "containers", "generators", "key",
        "kwargs", "objects", "static_count", "tensors",
    )  # fmt: skip

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], static: Collection[int | str]) -> None:
        self.args, self.kwargs = args, kwargs
        self._static_places = static
        self.generators: list[torch.Generator] = []
        flattener = Flattener()
        flattener.generators = self.generators
        shape_of = flattener.shape_of
        try:
            # Static arguments go first, which makes their tensors a prefix of the list.
            first = [shape_of(argument_at(place, args, kwargs)) for place in static] if static else ()
            self.static_count = len(flattener.tensors)
            self._shapes = (*first, *map(shape_of, args), *map(shape_of, kwargs.values()))
        except TooDeepError:
            raise UnkeyableError("an argument contains itself or is nested too deeply") from None
        self.tensors, self.containers, self.objects = (
            flattener.tensors,
            flattener.containers,
            flattener.objects,
        )
        self._names = tuple(kwargs)
        layouts = []
        for it in self.tensors:
            if not private.is_plain(it):
                raise UnkeyableError("an argument is a sparse, nested, quantized or subclassed tensor")
            if attributes := it.__dict__:  # Those that were set on a tensor are guarded as any object's are.
                self.objects.append(attributes)
            flags = it.is_conj(), it.is_neg(), it.requires_grad, not attributes
            layouts.append((it.shape, it.stride(), it.dtype, it.device, type(it), flags))
        self.key: Hashable = (self._shapes, self._names, tuple(layouts), overlaps(self.tensors))
        self._addresses = [*map(torch.Tensor.data_ptr, self.tensors)]

    @property
    def structure(self) -> Hashable:
        """The key without the layouts of tensors."""
        return self._shapes, self._names

    def like(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        return Call(tuple(args), kwargs, self._static_places)

    def with_leaves(self, *leaves: Any) -> Call:
        return self.like(*self.arguments_with(*leaves))

    def arguments_with(
        self,
        tensors: Sequence[torch.Tensor],
        generators: Sequence[torch.Generator],
        objects: Sequence[object],
        containers: Mapping[int, object] | None = None,
    ) -> tuple[list[Any], dict[str, Any]]:
        values = [*map(Builder(tensors, objects, generators, containers).build, self._shapes)]
        del values[: len(self._static_places)]
        return values[: len(self.args)], dict(zip(self._names, values[len(self.args) :], strict=True))

    def was_modified(self) -> bool:
        """True if the function changed a container that it was given, or a tensor's layout or storage."""
        try:
            now = Call(self.args, self.kwargs, self._static_places)
        except UnkeyableError:
            return True
        same_leaves = all(map(is_, (*now.tensors, *now.objects), (*self.tensors, *self.objects)))
        return now.key != self.key or now._addresses != self._addresses or not same_leaves

    def described(self, positional_names: Sequence[str]) -> Iterator[tuple[str, object]]:
        """What the key holds, piece by piece, in the user's words."""
        unnamed = (f"args[{at}]" for at in range(len(positional_names), len(self.args)))
        names = [*positional_names[: len(self.args)], *unnamed, *self._names]
        shapes: Sequence[Shape] = self._shapes[len(self._static_places) :]
        for name, shape in zip(names, shapes, strict=True):
            for path, leaf in leaves(shape, name):
                if path == f"{name}.exact":  # A number that is data.
                    yield f"the type of `{name}`", self.tensors[leaf[1]].dtype
                elif leaf[0] == "tensor":
                    yield f"the shape of `{path}`", self.tensors[leaf[1]].shape
                    yield (
                        f"the layout of `{path}`",
                        (self.tensors[leaf[1]].stride(), self.tensors[leaf[1]].dtype),
                    )
                else:
                    yield f"`{path}`", leaf
        yield "the choice of keyword arguments", self._names


def argument_at(place: int | str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if isinstance(place, str):
        return kwargs.get(place)
    return args[place] if place < len(args) else None


def replace_argument(place: int | str, value: object, args: list[Any], kwargs: dict[str, Any]) -> None:
    if isinstance(place, str):
        kwargs[place] = value
    else:
        args[place] = value
