"""Runs the user's function once while logging its operators and noticing its hazards."""

from __future__ import annotations

import dataclasses
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import CodeType
from typing import Any

import torch

from graphsafe.runtime import compiled, journal, private
from graphsafe.runtime.call import Call
from graphsafe.runtime.collectives import WeakGroup
from graphsafe.runtime.guards import Snapshot
from graphsafe.runtime.operator_mode import OperatorMode
from graphsafe.runtime.operators import (
    Kind,
    groups_of,
    hazard_of,
    hazard_of_operands,
    is_view,
    kind_of,
    tensors_in,
    written_tensors,
)
from graphsafe.runtime.patches import Patches
from graphsafe.runtime.report import Fallback
from graphsafe.runtime.section import Request
from graphsafe.runtime.source import Location, definition, is_inside, user_line
from graphsafe.runtime.stream_order import Access, StreamOrder
from graphsafe.runtime.tape import Operation, Place, Tape
from graphsafe.runtime.tracing.control_flow import raises_if_true
from graphsafe.runtime.tracing.tracer import Account, Tracer

_CAST = torch.ops.aten._to_copy.default


class _Current(threading.local):
    observer: Observer | None = None
    as_if_capturing = False


current = _Current()


def watching() -> Observer | None:
    """The observer for which the code that runs now is part of a graph."""
    observer = current.observer
    return None if observer is None or observer.busy or observer.in_section else observer


def unobserved() -> AbstractContextManager[None]:
    return current.observer.unobserved() if current.observer else nullcontext()


@contextmanager
def as_if_capturing() -> Iterator[None]:
    """For a run that is not observed, but must take the path of one that is."""
    try:
        current.as_if_capturing = True
        yield
    finally:
        current.as_if_capturing = False


def _capture_answer() -> bool | None:
    """Yes, so that libraries take the same capture-safe path in each call. None leaves it to the stream."""
    observer = current.observer
    if observer is None and not current.as_if_capturing:
        return None
    if observer and (observer.in_section or observer.muted or observer.hazards):
        return None
    return not raises_if_true(
        sys._getframe(2)
    )  # An eager call would not raise, and hazards are found anyway.


def _reporting_read(name: str, convert: Any) -> Any:
    @private.never_compiled
    def converted(tensor: torch.Tensor) -> Any:
        if (observer := watching()) and tensor.numel() == 1:
            observer.hazard(
                Fallback("H1", "a tensor's value becomes a Python number on the host", *user_line())
            )
        return convert(tensor)

    return converted


# `torch.tensor([t0, t1])` reads its elements through these, with the dispatcher's modes switched off.
_CONVERSIONS = Patches(torch.Tensor, ("__float__", "__int__", "__index__", "__complex__"), _reporting_read)


class Observer(OperatorMode):
    """`state` grows by what the call turns out to read. Without one, its Python is not accounted for."""

    def __init__(self, state: Snapshot | None = None) -> None:
        super().__init__()
        self.tape = Tape()
        self.hazards: list[Fallback] = []
        self.effects: list[Fallback] = []
        self._guarded, self.account = state, Account()
        self.groups: list[WeakGroup] = []  # Of its collectives.
        # Those that bypassed the dispatcher, by the index of the next operation.
        self.launches: dict[int, Location] = {}
        self.inner_key: Location | None = None  # A call of a graphed function that has a key of its own.
        self.logging = True
        self.in_section = self.in_operator = self.muted = False
        self.streams = StreamOrder(None)
        self._homes: list[int] = []
        self._in_use_on_forks: list[torch.Tensor] = []
        self._records_gradients = torch.is_grad_enabled()

    @property
    def opaque(self) -> Location | None:
        return next(iter(self.launches.values()), None)

    @property
    def operation_count(self) -> int:
        return len(self.tape.operations)

    def run(self, function: Callable[..., Any], call: Call) -> Any:
        """Observation and capture must do the same work, so both run under these conditions."""
        private.install_capture_answer(_capture_answer)
        compiled.intercept(_wants_compiled, _run_compiled)
        if torch.cuda.is_initialized():
            self._homes = [*map(private.raw_current_stream, range(torch.cuda.device_count()))]
        depth, modes = private.mode_depth(), private.ambient_modes()
        tracer = Tracer(self, self._guarded, call)
        try:
            # A cached cast of a weight would never be redone. Switching the cache off makes Dynamo recompile.
            torch.clear_autocast_cache()
            current.observer = self
            with private.uploads_visible(), _CONVERSIONS.applied(), self:
                result = tracer.run(function, call.args, call.kwargs)
        finally:
            current.observer = None
            torch.clear_autocast_cache()
            private.pop_modes_to(depth)
            self._in_use_on_forks.clear()
        self.account = tracer.account
        for fallback in self.streams.unjoined():
            self.hazard(fallback)
        if private.ambient_modes() != modes:
            reason = "it leaves one of torch's modes or flags changed, which a replay would not do"
            self.effect(Fallback("H12", reason, *definition(function), "set that before the call"))
        return result

    def entered(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """A Python function is about to run for the first time in this call."""

    def hazard(self, fallback: Fallback) -> None:
        """Something that no graph can hold is about to happen."""
        if fallback.hazard == "H1" and is_inside("torch.distributions"):
            fallback = dataclasses.replace(fallback, remedy="make the distribution with validate_args=False")
        if not self.in_section and fallback not in self.hazards:
            self.hazards.append(fallback)

    def effect(self, fallback: Fallback) -> None:
        """Something that a replay would leave out is about to happen. It may be set-up that happens once."""
        if not self.in_section and all(
            (it.file, it.line) != (fallback.file, fallback.line) for it in self.effects
        ):
            self.effects.append(fallback)

    def opaque_launch(self, location: Location, *, triton: bool, exposed: torch.Tensor | None) -> None:
        """Native code is about to run, or to be given the address of `exposed`."""
        if self.in_section:
            return
        self.launches.setdefault(len(self.tape.operations), location)
        if triton and torch.cuda.is_initialized():
            self._report(self.streams.run(self._stream_on(torch.cuda.current_device()), (), location))

    def stream_event(self, verb: str, event: object, stream: Any, location: Location) -> None:
        if not self.in_section:
            stream = stream or torch.cuda.current_stream()
            name = self._stream_on(stream.device_index, stream.cuda_stream)
            if verb == "record":
                self.streams.record(event, name)
            else:
                self._report(self.streams.wait(event, name, location))
                if not any(self.streams.unjoined()):
                    self._in_use_on_forks.clear()

    def mute(self, muted: bool) -> None:
        self.busy = self.muted = muted
        if not muted:
            compiled.intercept(_wants_compiled, _run_compiled)

    def execute(self, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any], run: Any) -> Any:
        """Run an operation and log it."""
        result = run(*args, **kwargs)
        self.log(operation, result)
        return result

    def section(self, request: Request) -> Any:
        raise NotImplementedError

    def wrote(self, tensors: Sequence[torch.Tensor]) -> None:
        """These are about to be written by something that is not logged."""
        self.tape.written.update(it.untyped_storage().data_ptr() for it in tensors if private.is_plain(it))

    def log(self, operation: Operation, result: object) -> None:
        if not all(map(private.is_plain, tensors_in(result))):
            reason = f"{operation.operator} returns a sparse, nested or quantized tensor"
            self.hazard(Fallback("H8", reason, *operation.location))
        elif self.logging:
            self.tape.append(operation, result)

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        before, self.busy = self.busy, True
        try:
            yield
        finally:
            self.busy = before

    def as_section(self, function: Callable[[], Any]) -> Any:
        """Run Python that will run in every call, and so may do anything."""
        busy, self.busy, self.in_section = self.busy, False, True
        try:
            torch.clear_autocast_cache()
            return function()
        finally:
            torch.clear_autocast_cache()
            self.busy, self.in_section = busy, False

    def dispatch(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(operator, private.Operator):
            self.groups += [it for it in map(WeakGroup, groups_of(operator, args)) if it not in self.groups]
        # Autocast turns gradients on to make the casts that it caches.
        cached_cast = operator is _CAST and not self._records_gradients and torch.is_grad_enabled()
        found = None if self.in_section or cached_cast else hazard_of(operator, args, kwargs)
        if found:
            self.hazard(Fallback(*found, *user_line()))
        if found or self.in_section or not self.logging or kind_of(operator) is Kind.VIEW:
            if isinstance(operator, private.Operator):
                self.wrote(written_tensors(operator, args, kwargs))
            return operator(*args, **kwargs)
        return self._in_order(self.tape.describe(operator, args, kwargs, user_line()), args, kwargs, operator)

    def compiled_region(self, region: compiled.Region, inputs: list[Any]) -> Any:
        with self.unobserved():
            written, location = region.written(inputs), user_line()
            found = (
                None if self.in_section else region.hazard() or hazard_of_operands(region, tensors_in(inputs))
            )
            if found:
                self.hazard(Fallback(found[0], found[1], *location, *found[2:]))
            if found or self.in_section or not self.logging:
                self.wrote(written)
                return region(inputs)
            operation = self.tape.describe(region, [inputs], {}, location, written)
            return self._in_order(operation, [inputs], {}, region)

    def _check_joined(self, location: Location) -> None:
        """A graph can be cut only where all its work is on the caller's stream."""
        on_side = torch.cuda.is_initialized() and self._stream_on(torch.cuda.current_device()) is not None
        if on_side or next(self.streams.unjoined(), None):
            self.hazard(
                Fallback("H7", "this runs on the host while a forked stream is not yet joined", *location)
            )

    def _report(self, fallback: Fallback | None) -> None:
        if fallback:
            self.hazard(fallback)

    def _stream_on(self, device: int, stream: int | None = None) -> object:
        """None for the stream that the function was called on."""
        stream = private.raw_current_stream(device) if stream is None else stream
        return None if stream == (self._homes[device] if self._homes else 0) else stream

    def _in_order(self, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any], run: Any) -> Any:
        """Execute it, and follow what it does on a stream that the function itself has forked."""
        device = _cuda_device(operation) if torch.cuda.is_initialized() else None
        stream = None if device is None else self._stream_on(device)
        if device is None or (stream is None and not self.streams.forked):
            return self.execute(operation, args, kwargs, run)
        self._report(self.streams.run(stream, map(_access, operation.places()), operation.location))
        result = self.execute(operation, args, kwargs, run)
        made = [_access(place)._replace(writes=True) for _, place in operation.made]
        self.streams.run(stream, made, operation.location)
        if stream is not None:
            # The allocator would hand a freed block to the next operator on its own stream.
            self._in_use_on_forks += tensors_in([*args, *kwargs.values(), result])
        return result


def _cuda_device(operation: Operation) -> int | None:
    devices = (*(place.layout.device for place in operation.places()), operation.kwargs.get("device"))
    device = next((it for it in devices if it is not None and it.type == "cuda"), None)
    if device is None or is_view(operation.operator):
        return None
    return torch.cuda.current_device() if device.index is None else device.index


def _access(place: Place) -> Access:
    start = place.offset * place.layout.dtype.itemsize
    return Access(place.buffer, start, start + place.layout.span_bytes, place.written)


def _wants_compiled() -> bool:
    return current.observer is not None and not current.observer.busy


def _run_compiled(region: compiled.Region, inputs: list[Any]) -> Any:
    assert current.observer is not None
    journal.before_writing(region.written(inputs))
    return current.observer.compiled_region(region, inputs)
