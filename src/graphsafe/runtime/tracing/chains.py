"""Guards chains of attributes that code in C follows: `attrgetter`, `reduce(getattr)` and `str.format`."""

from __future__ import annotations

import _string  # type: ignore[import-not-found]
import sys
import types
from collections.abc import Iterable, Sequence
from inspect import getattr_static
from types import FrameType
from typing import Any

import torch

from graphsafe.runtime.guards.access import attributes_of
from graphsafe.runtime.guards.natures import Nature, traits_of
from graphsafe.runtime.guards.watchlist import MISSING
from graphsafe.runtime.tracing.reads import TENSOR_STATE, Reads

_REGISTRIES = ("_parameters", "_buffers", "_modules")
_NOT_WALKED = (Nature.WRAPPER, Nature.TRUSTED)


class Chains:
    """Where a link cannot be told without running Python, the names after it are guarded on every object."""

    def __init__(self, reads: Reads) -> None:
        self._reads = reads
        self._ownerless: dict[tuple[str, ...], None] = {}

    def follow(self, frame: FrameType, owner: object, names: Sequence[str]) -> bool:
        """False if it cannot be guarded. `owner` is `MISSING` if it is not known."""
        self._reads.names.update(names)
        for at, name in enumerate(names):
            if owner is MISSING:
                self._ownerless[tuple(names[at:])] = None
                return TENSOR_STATE.isdisjoint(names[at:]) and "__dict__" not in names[at:]
            self._reads.on_attribute(frame, name, owner)
            owner = _peek(owner, name)
        return True

    def follow_fields(self, frame: FrameType, text: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """The replacement fields of a format string, such as `{config.model.width}`."""
        try:
            fields = [*_fields_in(text)]
        except ValueError:
            return True  # The call will raise that too.
        given: dict[Any, object] = dict(enumerate(args))
        given.update(kwargs)
        for first, steps in fields:
            is_plain = all(is_attribute for is_attribute, _ in steps)
            owner = given.get(first, MISSING) if is_plain else MISSING
            if not self.follow(frame, owner, [name for is_attribute, name in steps if is_attribute]):
                return False
        return True

    def finish(self) -> None:
        """By now the snapshot has every object that a chain can have passed, or one that leads to it."""
        state = self._reads.state
        for names in self._ownerless:
            for name in names:
                for owner in [*state.objects]:
                    if id(owner) in state.sealed or traits_of(type(owner)).nature in _NOT_WALKED:
                        self._reads.on_attribute(sys._getframe(), name, owner)


def _fields_in(text: str) -> Iterable[tuple[Any, list[tuple[bool, Any]]]]:
    for _, field, specification, _ in _string.formatter_parser(text):
        if field:
            first, steps = _string.formatter_field_name_split(field)
            yield first, [*steps]
        yield from _fields_in(specification) if specification else ()


def _peek(owner: Any, name: str) -> object:
    """An attribute, or `MISSING` if finding it would run Python."""
    kind = type(owner)
    if traits_of(kind).nature is Nature.THREAD_LOCAL:
        return attributes_of(owner).get(name, MISSING)
    if type(kind.__getattribute__) is types.FunctionType:
        return MISSING
    found = getattr_static(owner, name, MISSING)
    if found is MISSING and getattr(kind, "__getattr__", None) is torch.nn.Module.__getattr__:
        registries = (attributes_of(owner).get(it) for it in _REGISTRIES)
        return next((it[name] for it in registries if type(it) is dict and name in it), MISSING)
    return MISSING if hasattr(type(found), "__get__") else found
