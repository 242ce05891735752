"""The first call of a kind: run it eagerly, and learn whether and where it can be captured."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch

from graphsafe.runtime import private
from graphsafe.runtime.call import Call
from graphsafe.runtime.guards import MAX_VALUES, Snapshot
from graphsafe.runtime.memory import span_elements, storage_address
from graphsafe.runtime.observer import Observer
from graphsafe.runtime.report import Fallback
from graphsafe.runtime.results import unrepeatable_part
from graphsafe.runtime.source import definition
from graphsafe.runtime.tape import Operation, Tape


@dataclass(frozen=True)
class Trace:
    operations: list[Operation]
    device: torch.device
    generators: list[torch.Generator]
    touched: dict[int, torch.UntypedStorage]  # By address: the storages used, other than the arguments'.
    written: set[int]  # The addresses of the storages written, the arguments' included.
    opaque: bool
    blockers: list[Fallback]  # Will happen again in the same state.
    side_effects: list[Fallback]  # May be set-up that happens once.


class _FirstRun(Observer):
    def __init__(self, state: Snapshot) -> None:
        super().__init__()
        self._state = state

    def entered(self, code: CodeType, namespace: dict[str, Any]) -> None:
        with self.unobserved():
            self._state.watch_globals(namespace, code.co_names)


def observe(function: Callable[..., Any], call: Call, state: Snapshot, *, keyed: bool) -> tuple[Any, Trace]:
    """Run the call. `state` grows by the globals of the functions that turn out to run."""
    observer = _FirstRun(state)
    result = observer.run(function, call)
    tape, home = observer.tape, definition(function)
    blockers = [found for found in observer.hazards if found.hazard != "H12"]
    side_effects = [found for found in observer.hazards if found.hazard == "H12"]

    gpus = (device for op in tape.operations for device in _devices(op) if device.type == "cuda")
    held: tuple[Any, ...] = (*call.tensors, *state.storages.values()) if observer.opaque else ()
    unseen_gpus = (holder.device for holder in held if holder.device.type == "cuda")
    device = next(gpus, None) or next(unseen_gpus, torch.device("cpu"))
    if device.type == "cuda":
        blockers += _work_elsewhere(tape.operations, device)
    elif observer.opaque:
        reason = (
            "native code runs outside torch's dispatcher, where the tape cannot log it; use torch.library"
        )
        blockers.append(Fallback("H8", reason, *observer.opaque))
    if observer.inner_key and not keyed:
        reason = (
            "this graphed function has a key=, which a replay of its caller would not ask; give that one too"
        )
        blockers.append(Fallback("H10", reason, *observer.inner_key))
    if state.too_large:
        reason = f"it can reach more than {MAX_VALUES:,} Python values, too many to guard"
        blockers.append(Fallback("H10", reason, *home))
    elif part := unrepeatable_part(result, call, state):
        blockers.append(Fallback("H12", f"it returns {part}, which a replay cannot rebuild", *home))
    if effect := side_effect(call, state):
        side_effects.append(Fallback("H12", effect, *home))

    arguments = set(map(storage_address, filter(private.is_plain, call.tensors)))
    blockers += _reads_around_arguments(tape, arguments)
    touched = {s.data_ptr(): s for s in tape.externals.values() if s.data_ptr() not in arguments}
    values = (value for op in tape.operations for value in (*op.args, *op.kwargs.values()))
    generators = {private.generator_identity(v): v for v in values if isinstance(v, torch.Generator)}
    opaque = observer.opaque is not None
    return result, Trace(
        tape.operations, device, [*generators.values()], touched, tape.written, opaque, blockers, side_effects
    )


def side_effect(call: Call, state: Snapshot) -> str | None:
    """What the call that just ran did to Python state, if anything."""
    if call.was_modified():
        return "it changes a list, dict or dataclass that it was given, or an argument's layout"
    if not state.untouched() and (name := state.difference(state.retake(state.roots))):
        return f"it changes `{name}`, which a replay would not repeat; keep that state in a tensor"
    return None


def _devices(operation: Operation) -> list[torch.device]:
    # Later results may be bookkeeping on the host, such as the seed that attention returns.
    places = (*operation.places(), *(place for _, place in operation.made[:1]))
    return [place.layout.device for place in places if 0 not in place.layout.shape]


def _work_elsewhere(operations: list[Operation], device: torch.device) -> Iterator[Fallback]:
    for operation in operations:
        if other := next((found for found in _devices(operation) if found != device), None):
            reason = f"{operation.operator} uses a tensor on {other}, which a graph on {device} would freeze"
            yield Fallback("H2" if other.type == "cpu" else "H8", reason, *operation.location)


def _reads_around_arguments(tape: Tape, arguments: set[int]) -> Iterator[Fallback]:
    """A graph gets a copy of an argument's elements, and nothing of the storage around them."""
    for operation in tape.operations:
        if operation.operator is torch.ops.aten.as_strided.default and operation.args[0].buffer < 0:
            source, shape, strides, *offset = operation.args
            own = span_elements(source.layout.shape, source.layout.strides)
            beyond = any(it is not None for it in offset) or span_elements(tuple(shape), tuple(strides)) > own
            if beyond and tape.externals[source.buffer].data_ptr() in arguments:
                yield Fallback(
                    "H8", "as_strided addresses an argument's storage; slice it instead", *operation.location
                )
