"""Layers that lie on another device than the rest, together with their state."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from graphsafe.cache.state import StateSpec
from graphsafe.layers.batch import Batch
from graphsafe.layers.block import Block, add_all, state_of
from graphsafe.layers.host import download
from graphsafe.runtime import eager

_BY_TOKEN = (
    "token_ids", "positions", "slots", "spans", "owners", "row_starts", "last_tokens", "cells", "depths",
)  # fmt: skip
_BY_SLOT = "page_table", "exits"
_PLAIN = "decode", "piecewise", "longest_row", "short", "deterministic"


class Away:
    """A section of the step's graph. `run` is what the section calls, and may be a graph on that device."""

    def __init__(self, blocks: Sequence[Block], device: torch.device) -> None:
        self.blocks, self.device = blocks, device
        self.run: Callable[..., Tensor] = self._run
        self._tables: dict[str, Any] = {}
        self._state: Mapping[StateSpec, Tensor] = {}

    @property
    def state(self) -> list[StateSpec]:
        return state_of(self.blocks)

    def settle(self, state: Mapping[StateSpec, Tensor], page_table: Tensor, exits: Tensor | None) -> None:
        """Give it its state, and tables by slot like these. A step copies the rows of its own slots there."""
        tables = zip(_BY_SLOT, (page_table, exits), strict=True)
        self._tables = {
            name: torch.zeros_like(it, device=self.device) for name, it in tables if it is not None
        }
        self._state = {spec: state[spec] for spec in self.state}

    def release(self) -> None:
        """`run` leads back here, so nothing would be freed before the next collection."""
        del self.run

    def add_to(self, stream: Tensor, batch: Batch) -> None:
        slots = batch.slots.index_select(0, batch.last_tokens)
        sent = {name: it for name in _BY_TOKEN if (it := getattr(batch, name)) is not None}
        sent |= {name: getattr(batch, name).index_select(0, slots) for name in self._tables}
        plain = {name: getattr(batch, name) for name in _PLAIN}
        self._visit(
            plain, tuple(sent), tuple(batch.turns), stream, slots, *sent.values(), *batch.turns.values()
        )

    @eager(borrow=True)
    def _visit(
        self, plain: dict[str, Any], names: Sequence[str], ropes: Sequence[str], *tensors: Tensor
    ) -> None:
        stream, slots, *rest = self._bring(tensors)
        sent: dict[str, Any] = dict(zip(names, rest[: len(names)], strict=True))
        sent["turns"] = dict(zip(ropes, rest[len(names) :], strict=True))
        if stream.is_cpu and not sent["row_starts"][-1]:  # Rehearsals are all padding, and a CPU is slow.
            return
        for name, table in self._tables.items():
            table[slots] = sent.pop(name)
        result = self.run(stream, sent, plain)
        if stream.is_cpu:  # The staging buffer is pinned, and the result may not be.
            result = stream.copy_(result)
        tensors[0].copy_(result, non_blocking=not tensors[0].is_cpu)

    def _bring(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self.device.type == "cpu":
            return download(*tensors)
        return [it.to(self.device, non_blocking=True, copy=True) for it in tensors]

    def _run(self, stream: Tensor, sent: dict[str, Any], plain: dict[str, Any]) -> Tensor:
        batch = Batch(**plain, **sent, **self._tables, state=self._state)
        # The copy is an ordinary launch, and so parts the writes of all inputs from the kernels' early reads.
        return add_all(self.blocks, stream * 1, batch)


def devices_of(
    specs: Sequence[StateSpec], main: torch.device, away: Sequence[Away]
) -> dict[StateSpec, torch.device]:
    return dict.fromkeys(specs, main) | {spec: it.device for it in away for spec in it.state}
