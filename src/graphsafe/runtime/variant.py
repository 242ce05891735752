"""One way that calls with a given key can go, and the guards that say whether this call goes that way."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from operator import is_
from typing import Any, cast

import torch

from graphsafe.runtime import private
from graphsafe.runtime.call import Call
from graphsafe.runtime.graph import Graph
from graphsafe.runtime.guards import Snapshot
from graphsafe.runtime.journal import Journal
from graphsafe.runtime.memory import overlaps, storage_address
from graphsafe.runtime.padding.output_sizes import OutputSizes
from graphsafe.runtime.report import INDIVISIBLE, Fallback
from graphsafe.runtime.trace import Trace


def argument_roots(call: Call) -> list[tuple[str, object]]:
    return [(f"<{type(value).__name__} argument>", value) for value in call.objects]


def all_roots(function: Callable[..., Any], call: Call) -> list[tuple[str, object]]:
    own = getattr(function, "__name__", "self"), function
    return [*argument_roots(call), own, ("<global module hooks>", private.global_module_hooks())]


class Variant:
    def __init__(self, key: Hashable, call: Call, trace: Trace, state: Snapshot, *, frozen: bool) -> None:
        self.key, self.trace, self.state = key, trace, state
        self.graph: Graph | None = None
        self.blocker: Fallback | None = trace.blockers[0] if trace.blockers else None
        self.failed_captures = self.replays = self.last_used = 0
        self.stays_serial = False
        self.output_sizes = OutputSizes()  # Of the calls that are padded for it.
        self._warm_threads = {threading.get_ident()}
        self._frozen = frozen
        self._guard = (
            Snapshot(argument_roots(call), open_modules=False, ignored=state.ignored) if frozen else state
        )
        self.objects = call.objects
        self.storages = {**trace.touched, **state.storages}
        self.storages.pop(0, None)
        # The guards notice when a storage that they can reach is moved. These they cannot reach.
        self._unguarded = [
            (s, at) for at, s in trace.touched.items() if at not in state.storages and not frozen
        ]
        self.written_arguments = trace.written_among(call.tensors)
        # Holding these is what keeps their addresses from being recycled.
        self.in_place = {index: call.tensors[index].detach() for index in self._uncopyable(call)}
        self.storages.update((storage_address(t), t.untyped_storage()) for t in self.in_place.values())
        # The call may tell these from their equals, as it does the keys of a dictionary.
        self._numbers = {
            at: number for at, it in enumerate(call.tensors) if (number := state.number_of(it)) is not None
        }
        self._container_numbers = [*map(state.number_of, call.containers)]
        self.own_containers = [at for at, it in enumerate(self._container_numbers) if it is not None]
        self._copied = [index for index in range(len(call.tensors)) if index not in self.in_place]
        self.own_generators = {at: it for at, it in enumerate(call.generators) if self._is_shared(it)}

    @property
    def modes(self) -> Hashable:
        """The part of its key that is not the arguments'."""
        return cast(tuple[Hashable, ...], self.key)[1:]

    @property
    def written_storages(self) -> list[torch.UntypedStorage]:
        """The state, and the arguments used in place, that its operators write."""
        return [storage for at, storage in self.storages.items() if at in self.trace.written]

    def save_state(self, journal: Journal, call: Call) -> None:
        """All that this call may write. No mode can make copies inside a capture or a replay."""
        trace = self.trace
        if not trace.opaque:
            journal.save(self.written_storages)
        if trace.opaque or trace.writes_unseen:
            journal.save_tensors(self.state.writable_tensors(call.tensors))
        elif self.written_arguments:
            journal.save_tensors(call.tensors)
        journal.save_generators([*trace.generators, *call.generators])

    def streams_verdict(self) -> str:
        """What became of the plan of its chief segment."""
        schedules = self.graph.executable.schedules if self.graph else ()
        if schedules:
            return max(schedules, key=lambda it: it.importance).verdict
        return (
            "serial, because its capture ran out of memory with streams" if self.stays_serial else INDIVISIBLE
        )

    def _uncopyable(self, call: Call) -> set[int]:
        """Static arguments, those whose copy would miss or hide a write to state, and their aliases."""
        found = set(range(call.static_count))
        found.update(index for index, tensor in enumerate(call.tensors) if self._conflicts(index, tensor))
        shared = {storage_address(call.tensors[index]) for index in found} - {0}
        found.update(i for i, tensor in enumerate(call.tensors) if storage_address(tensor) in shared)
        for group in overlaps(call.tensors):
            if any(index in found for index, _ in group):
                found.update(index for index, _ in group)
        return found

    def _conflicts(self, index: int, tensor: torch.Tensor) -> bool:
        address = tensor.untyped_storage().data_ptr()
        if address not in self.storages:
            return False
        is_state = self.state.number_of(tensor) is not None  # The function may ask `x is self.weight`.
        return is_state or index in self.written_arguments or address in self.trace.written

    def _is_shared(self, generator: torch.Generator) -> bool:
        """True if the function may also reach this argument by another way."""
        others = (*self.trace.generators, torch.default_generator, *torch.cuda.default_generators)
        identity = private.generator_identity
        return self.state.number_of(generator) is not None or identity(generator) in map(identity, others)

    def needs_warm_up(self) -> bool:
        """CUDA libraries make a handle for each thread, and cannot do that in a capture."""
        if self.trace.device.type != "cuda" or threading.get_ident() in self._warm_threads:
            return False
        self._warm_threads.add(threading.get_ident())
        return True

    def storage_changed(self, call: Call) -> bool:
        tensors = call.tensors
        if not (self.storages or self._numbers or call.containers or call.generators):
            return False
        for index, held in self.in_place.items():
            if tensors[index].data_ptr() != held.data_ptr():
                return True
        for index, number in self._numbers.items():
            if self.state.number_of(tensors[index]) != number:
                return True
        if call.containers and [*map(self.state.number_of, call.containers)] != self._container_numbers:
            return True
        for index in self._copied if self.storages else ():
            if self._conflicts(index, tensors[index]):
                return True
        for storage, address in self._unguarded:
            if storage.data_ptr() != address:
                return True
        for index, generator in enumerate(call.generators):
            if self.own_generators.get(index) is not (generator if self._is_shared(generator) else None):
                return True
        return False

    def untouched(self, call: Call) -> bool:
        """The quick test: the same objects as last time, and none of them changed."""
        return (not call.objects or all(map(is_, call.objects, self.objects))) and self._guard.untouched()

    def surely_differs(self, call: Call) -> bool:
        return all(map(is_, call.objects, self.objects)) and self._guard.surely_changed()

    def difference(self, function: Callable[..., Any], call: Call) -> str | None:
        """The full test: the name of a value that differs. If none does, the quick test passes next time."""
        fresh = self._guard.retake(argument_roots(call) if self._frozen else all_roots(function, call))
        if changes := self._guard.changes(fresh):
            return changes[0].path
        self._guard, self.objects = fresh, call.objects
        if not self._frozen:
            self.state = fresh
        return None

    def state_for_capture(self, function: Callable[..., Any], call: Call) -> Snapshot:
        if self._frozen:  # Nothing has kept it up to date.
            self.state = self.state.retake(all_roots(function, call))
        return self.state
