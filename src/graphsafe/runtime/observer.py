"""Runs the user's function once while logging its operators and noticing its hazards."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

import torch

from graphsafe.runtime import interpreter, private
from graphsafe.runtime.call import Call
from graphsafe.runtime.operators import hazard_of, is_composite, tensors_in, written_tensors
from graphsafe.runtime.report import Fallback
from graphsafe.runtime.source import Location, user_line
from graphsafe.runtime.tape import Operation, Tape


class _Current(threading.local):
    observer: Observer | None = None


_current = _Current()


def joins_another_graph(*, keyed: bool) -> bool:
    """True if the function about to run will be part of some other graph, ours or a hand-made one."""
    if _current.observer is None:
        return private.really_capturing()
    if keyed:
        _current.observer.inner_key = user_line()
    return True


class Observer(private.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.tape = Tape()
        self.hazards: list[Fallback] = []
        self.opaque: Location | None = None  # The first launch that bypassed the dispatcher.
        self.inner_key: Location | None = None  # A call of a graphed function that has a key of its own.
        self.logging = True
        self.busy = False

    def run(self, function: Callable[..., Any], call: Call) -> Any:
        """Observation and capture must do the same work, so both run under these conditions."""
        private.install_capture_answer()
        depth, caching_casts = private.mode_depth(), torch.is_autocast_cache_enabled()
        try:
            torch.set_autocast_cache_enabled(False)  # A cached cast of a weight would never be redone.
            _current.observer, private.capture_answer.yes = self, True
            with self:
                return interpreter.watch(self, function, call.args, call.kwargs)
        finally:
            _current.observer, private.capture_answer.yes = None, False
            torch.set_autocast_cache_enabled(caching_casts)
            private.pop_modes_to(depth)

    def entered(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """A function of the user's is about to run for the first time in this call."""

    def hazard(self, fallback: Fallback) -> None:
        """Something that no graph can hold is about to happen."""
        if fallback not in self.hazards:
            self.hazards.append(fallback)

    def builds_tensor(self, location: Location) -> None:
        """Python data is about to be uploaded. The dispatcher will hear of it only afterwards."""

    def opaque_launch(self, location: Location) -> None:
        self.opaque = self.opaque or location

    def execute(self, operation: Operation, run: Callable[[], Any]) -> Any:
        return run()

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        before, self.busy = self.busy, True
        try:
            yield
        finally:
            self.busy = before

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.busy:
            return func(*args, **kwargs)
        if isinstance(func, private.Operator) and is_composite(func):
            # Inference mode delivers these whole, which would hide the host reads inside them.
            return private.run_recipe(self, func, args, kwargs)
        self.busy = True
        try:
            return self._dispatch(func, args, kwargs)
        finally:
            self.busy = False

    def _dispatch(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if getattr(operator, "namespace", None) in ("profiler", "prim"):
            return operator(*args, **kwargs)
        location = user_line()
        if found := hazard_of(operator, args, kwargs):
            self.hazard(Fallback(*found, *location))
        if found or not self.logging:
            if isinstance(operator, private.Operator):
                written = filter(private.is_plain, written_tensors(operator, args, kwargs))
                self.tape.written.update(tensor.untyped_storage().data_ptr() for tensor in written)
            return operator(*args, **kwargs)
        operation = self.tape.describe(operator, args, kwargs, location)
        result = self.execute(operation, lambda: operator(*args, **kwargs))
        if not all(map(private.is_plain, tensors_in(result))):
            self.hazard(Fallback("H8", f"{operator} returns a sparse, nested or quantized tensor", *location))
        elif self.logging:
            self.tape.append(operation, result)
        return result
