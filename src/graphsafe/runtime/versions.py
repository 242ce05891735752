"""Autograd, and caches of derived weights, tell by a tensor's version that it was written."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import increment_version

from graphsafe.runtime import private
from graphsafe.runtime.call import Call
from graphsafe.runtime.guards import Snapshot


class Bumps(NamedTuple):
    """The tensors whose versions a replay must advance, since it writes their memory behind their backs."""

    of_state: list[int]
    of_arguments: list[int]

    def apply(self, call: Call, state: Snapshot) -> None:
        tensors: list[Any] = [*map(state.objects.__getitem__, self.of_state)]
        tensors += map(call.tensors.__getitem__, self.of_arguments)
        increment_version(tensors)


class Versions:
    """Taken before a capture. Which storages it writes would not do: a write to `.data` advances nothing."""

    def __init__(self, call: Call, in_place: Collection[int], state: Snapshot) -> None:
        self._of_state = _versions(enumerate(state.objects))
        self._of_arguments = _versions((at, call.tensors[at]) for at in in_place)

    def bumps(self) -> Bumps | None:
        with private.without_torch_function():
            moved = [
                [at for at, tensor, version in seen if private.versions([tensor]) != [version]]
                for seen in (self._of_state, self._of_arguments)
            ]
        return Bumps(*moved) if any(moved) else None


def _versions(values: Iterable[tuple[int, object]]) -> list[tuple[int, torch.Tensor, int]]:
    tensors: list[tuple[int, Any]] = [it for it in values if issubclass(type(it[1]), torch.Tensor)]
    with private.without_torch_function():  # A lazy parameter refuses to be asked anything.
        return [(at, it, private.versions([it])[0]) for at, it in tensors]
