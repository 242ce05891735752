"""Saves tensors and generators just before they change, so that a run can be taken back."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from graphsafe.runtime import private
from graphsafe.runtime.guards.undo import Undo
from graphsafe.runtime.memory import as_bytes, span_bytes
from graphsafe.runtime.operator_mode import OperatorMode
from graphsafe.runtime.operators import LIFT, draws, tensors_in, written_tensors

Storage = torch.UntypedStorage


class _Current(threading.local):
    journal: Journal | None = None


current = _Current()


def before_writing(tensors: Iterable[torch.Tensor]) -> None:
    """Announce a write that the dispatcher will not see."""
    if current.journal is not None:
        current.journal.save_tensors(tensors)


class Journal(OperatorMode):
    """As a mode, it saves what operators write. Past `budget` bytes it stops, and is not `complete`."""

    def __init__(self, budget: float = float("inf")) -> None:
        super().__init__()
        self.complete = True
        self.saved: dict[int, tuple[Storage, torch.Tensor]] = {}  # By id.
        self.spans: dict[int, slice] = {}  # The bytes of each that may have been written.
        self.dtypes: dict[int, torch.dtype] = {}
        self.generators: dict[int, tuple[torch.Generator, torch.Tensor]] = {}
        self.recently_written: set[int] = set()
        self.python: Undo | None = None  # If set, an observation fills it.
        self._room, self._listening = budget, False
        self._temporary: dict[int, weakref.ref[Storage]] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        before = current.journal
        try:
            current.journal = self
            yield
        finally:
            current.journal = before

    @contextmanager
    def listening(self) -> Iterator[None]:
        """As a mode, unless it is one already."""
        if self._listening:
            yield
            return
        depth = private.mode_depth()
        try:
            self._listening = True
            with self:
                yield
        finally:
            self._listening = False
            private.pop_modes_to(depth)

    def spend(self, size: int) -> bool:
        self._room -= size
        self.complete &= self._room >= 0
        return self.complete

    def save(self, storages: Iterable[Storage]) -> None:
        listed = list(storages)
        self._copy(listed)
        self.spans.update((id(it), slice(0, sys.maxsize)) for it in listed if id(it) in self.saved)

    def save_tensors(self, tensors: Iterable[torch.Tensor]) -> None:
        """With all that lies round them in their storages."""
        plain = [*filter(private.is_plain, tensors)]
        self.save(tensor.untyped_storage() for tensor in plain)
        self.dtypes.update((id(it.untyped_storage()), it.dtype) for it in plain)

    def save_elements(self, tensors: Iterable[torch.Tensor]) -> None:
        """The rest of their storages is not put back."""
        for tensor in filter(private.is_plain, tensors):
            storage, start = tensor.untyped_storage(), int(tensor.storage_offset()) * tensor.itemsize
            self._copy([storage])
            if id(storage) in self.saved:
                span = self.spans.get(id(storage), slice(start, start))
                self.spans[id(storage)] = slice(
                    min(span.start, start), max(span.stop, start + span_bytes(tensor))
                )
                self.dtypes[id(storage)] = tensor.dtype

    def covers(self, tensor: torch.Tensor) -> bool:
        span, start = self.spans.get(id(tensor.untyped_storage())), tensor.storage_offset() * tensor.itemsize
        return span is not None and span.start <= start and start + span_bytes(tensor) <= span.stop

    def put_back(self, storage: Storage, contents: torch.Tensor) -> None:
        size, span = min(storage.nbytes(), len(contents)), self.spans[id(storage)]
        as_bytes(storage)[:size][span] = contents[:size][span]

    def _copy(self, storages: list[Storage]) -> None:
        self.recently_written.update(map(id, storages))
        new = {id(it): it for it in storages if id(it) not in self.saved and not self.is_temporary(it)}
        if self.spend(sum(storage.nbytes() for storage in new.values())):
            self.saved.update((at, (storage, as_bytes(storage).clone())) for at, storage in new.items())

    def save_generators(self, generators: Iterable[torch.Generator] = ()) -> None:
        """These, and the default ones."""
        for it in (*generators, torch.default_generator, *torch.cuda.default_generators):
            if private.generator_identity(it) not in self.generators:
                self.generators[private.generator_identity(it)] = it, it.get_state()

    def disregard(self, storages: Iterable[Storage]) -> None:
        self._temporary.update((id(storage), weakref.ref(storage)) for storage in storages)

    def is_temporary(self, storage: Storage) -> bool:
        held = self._temporary.get(id(storage))
        return held is not None and held() is storage

    def restore(self) -> None:
        for storage, contents in self.saved.values():
            self.put_back(storage, contents)
        for generator, state in self.generators.values():
            generator.set_state(state)

    def dispatch(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = [*args, *kwargs.values()]
        written = written_tensors(operator, args, kwargs) if isinstance(operator, private.Operator) else []
        self.save_elements(written)
        if isinstance(operator, private.Operator) and draws(operator):
            self.save_generators(it for it in given if isinstance(it, torch.Generator))
        result = operator(*args, **kwargs)
        self.save_elements(it for it in written if self._has(it))  # An `out=` may have grown.
        old = {id(it.untyped_storage()) for it in tensors_in(given) if private.is_plain(it)}
        old.update(id(it) for it in given if isinstance(it, Storage))
        if operator is LIFT and args[0].untyped_storage().resizable():  # Just built, and not on an array.
            old.clear()
        made = (it.untyped_storage() for it in tensors_in(result) if private.is_plain(it))
        self.disregard(it for it in made if id(it) not in old and id(it) not in self.saved)
        return result

    def _has(self, tensor: torch.Tensor) -> bool:
        return private.is_plain(tensor) and id(tensor.untyped_storage()) in self.saved
