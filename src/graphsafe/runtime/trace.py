"""What one observed run did, and so whether and where it can be captured."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch

from graphsafe.runtime.collectives import WeakGroup
from graphsafe.runtime.memory import span_elements, storage_address
from graphsafe.runtime.modes import Modes
from graphsafe.runtime.operators import changes_only_layout, draws
from graphsafe.runtime.report import Fallback
from graphsafe.runtime.section import Section
from graphsafe.runtime.source import Location
from graphsafe.runtime.tape import Operation, Tape
from graphsafe.runtime.tracing.tracer import Account


@dataclass(frozen=True)
class Trace:
    operations: list[Operation]
    device: torch.device
    modes: Modes
    on_host: frozenset[int]  # The operations that a CUDA graph cannot hold, and that run in every call.
    generators: list[torch.Generator]  # Other than the arguments.
    groups: list[WeakGroup]
    addresses: dict[int, int]  # Of the external buffers, by their numbers.
    touched: dict[int, torch.UntypedStorage]  # By address: the storages used, other than the arguments'.
    written: set[int]  # The addresses of the storages written, the arguments' included.
    opaque: bool  # Native code ran outside the dispatcher, and may have written anything,
    writes_unseen: bool  # or a section's native code or a custom operator may have.
    exposed: list[torch.UntypedStorage] | None  # What native code other than Triton can reach; None for all.
    launches: dict[int, Location]  # Where it first did so since the last operation, by the index of the next.
    has_sections: bool
    section_names: frozenset[str]  # The attributes that only sections name.
    other_names: frozenset[str]
    catches: bool  # It deals with an error that one of its operators raises for some values.
    left_tensors: bool  # It kept something that it made, so the next call may find that and do less.
    account: Account
    blockers: list[Fallback]  # Will happen again in the same state.
    side_effects: list[Fallback]  # May be set-up that happens once.

    @property
    def draws(self) -> bool:
        return any(draws(operation.operator) for operation in self.operations)

    def reruns(self, index: int) -> bool:
        """True if replays call this operation's operator. A CUDA graph holds only its kernels."""
        return self.device.type != "cuda" or index in self.on_host

    @property
    def is_pointwise(self) -> bool:
        return not self.opaque and all(torch.Tag.pointwise in it.operator.tags for it in self.operations)

    def written_among(self, arguments: Sequence[torch.Tensor]) -> set[int]:
        """Of the observed call's tensors, the indices of those that it may have written."""
        return {at for at, it in enumerate(arguments) if self.opaque or storage_address(it) in self.written}

    @property
    def can_run_twice(self) -> bool:
        """Once its generators are put back."""
        return not (self.written or self.has_sections or self.groups or self.writes_unseen or self.opaque)


def devices_of(operation: Operation) -> list[torch.device]:
    # Later results may be bookkeeping on the host, such as the seed that attention returns.
    places = (*operation.places(), *(place for _, place in operation.made[:1]))
    return [place.layout.device for place in places if 0 not in place.layout.shape]


def operations_on_host(operations: list[Operation], device: torch.device) -> frozenset[int]:
    """Those that use another device, and the constant ones whose results they or sections need."""
    found, needed = set(), set[int]()
    for index, operation in reversed([*enumerate(operations)]):
        if changes_only_layout(operation.operator, made_any=bool(operation.made)):
            continue
        if operation.constant:
            changed = [place for _, place in operation.made] + [it for it in operation.places() if it.written]
            runs = any(place.buffer in needed for place in changed)
        else:
            runs = isinstance(operation.operator, Section) or any(
                it != device for it in devices_of(operation)
            )
        if runs:
            found.add(index)
            needed.update(place.buffer for place in operation.places())
    return frozenset(found)


def segments_of(operations: Sequence[Operation], on_host: Collection[int] = ()) -> list[range]:
    """The stretches between sections and operations on the host. Some may be empty."""
    cuts = [at for at, it in enumerate(operations) if at in on_host or isinstance(it.operator, Section)]
    return [range(cut + 1, stop) for cut, stop in pairwise([-1, *cuts, len(operations)])]


def reads_around_arguments(tape: Tape, arguments: set[int]) -> Iterator[Fallback]:
    """A graph gets a copy of an argument's elements, and nothing of the storage around them."""
    for operation in tape.operations:
        if operation.operator is torch.ops.aten.as_strided.default and operation.args[0].buffer < 0:
            source, shape, strides, *offset = operation.args
            own = span_elements(source.layout.shape, source.layout.strides)
            beyond = any(it is not None for it in offset) or span_elements(tuple(shape), tuple(strides)) > own
            if beyond and tape.externals[source.buffer].data_ptr() in arguments:
                reason = "as_strided addresses an argument's storage"
                yield Fallback("H8", reason, *operation.location, "slice it instead")
