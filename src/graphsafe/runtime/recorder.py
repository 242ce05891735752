"""Runs the function under a recording, checking each step against the trace.

The user's Python runs once whatever happens. At the first sign of trouble the capture is abandoned,
the work that it held back is done, and the function carries on eagerly from where it was.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from graphsafe.errors import first_line
from graphsafe.runtime import collector, private
from graphsafe.runtime.backend import Recording
from graphsafe.runtime.collectives import WeakGroup, run_logged
from graphsafe.runtime.compiled import Region
from graphsafe.runtime.flags import Flags, run_with
from graphsafe.runtime.memory import allocate_like, overlaps, storage_address
from graphsafe.runtime.observer import Observer
from graphsafe.runtime.operators import fills_through_mask, may_upload, tensors_in
from graphsafe.runtime.report import Fallback
from graphsafe.runtime.section import Binding, Request, Section, deliver
from graphsafe.runtime.source import Location
from graphsafe.runtime.tape import Literal, Operation
from graphsafe.runtime.trace import Trace

Tensors = Sequence[torch.Tensor]
_MAY_LAUNCH_NOTHING = {"aten", "c10d", "_c10d_functional", "graphsafe.routine"}


class Escape(NamedTuple):
    """Native code added nothing to the capture. If it launched anything, that has already run."""

    location: Location
    writes_state: bool = False  # In a way that was not saved beforehand.


def capture_failed(error: BaseException, location: Location) -> Fallback:
    hazard = "H28" if isinstance(error, torch.OutOfMemoryError) else "H6"
    return Fallback(hazard, f"the capture failed: {first_line(error)}", *location)


def upload_literals(trace: Trace) -> dict[int, torch.Tensor]:
    """Device copies of the constants that the function uploads, by the id of the literal."""
    return {
        id(literal): literal.tensor.to(trace.device)
        for index, operation in enumerate(trace.operations)
        if index not in trace.on_host and may_upload(operation.operator)
        for literal in _literals_in(operation.args)
    }


class Recorder(Observer):
    def __init__(
        self,
        trace: Trace,
        recording: Recording,
        binding: Binding,
        uploads: dict[int, torch.Tensor],
        inputs: Collection[int],
    ) -> None:
        super().__init__(binding.state)
        self._trace, self._recording, self._binding = trace, recording, binding
        self._uploads, self._inputs = uploads, inputs
        # Steps between segments return copies, which lie in other buffers than the first run's results.
        self._same_buffers = not (trace.has_sections or trace.on_host)
        self._opaque_in_segment: Location | None = None
        self._unproven: tuple[Location, int] | None = None  # Native code, and the segment's size before it.
        self.escape: Escape | None = None
        self.has_run_work = False
        self._flags = Flags()

    def hazard(self, fallback: Fallback) -> None:
        if self.logging and not self.in_section:
            self.hazards.append(fallback)
            self.abandon()
        self._keep_in_step()  # It may be a hand-off to a thread, or a wait on the host.

    effect = hazard

    def stream_event(self, verb: str, event: object, stream: Any, location: Location) -> None:
        self._keep_in_step()
        super().stream_event(verb, event, stream, location)

    def mute(self, muted: bool) -> None:
        super().mute(muted)
        self._keep_in_step()  # A Triton launch has begun or ended.

    def opaque_launch(self, location: Location, *, triton: bool, exposed: torch.Tensor | None) -> None:
        self._keep_in_step()
        if self.in_section:
            return
        if not self._trace.opaque:
            self.hazard(Fallback("H13", "native code runs that did not run in the first call", *location))
        super().opaque_launch(location, triton=triton, exposed=exposed)
        if self.logging:
            self._opaque_in_segment = self._opaque_in_segment or location
            if not (triton or self._unproven):
                with self.unobserved():
                    self._unproven = location, self._recording.size()

    def abandon(self) -> None:
        self.logging = False
        with self.unobserved():
            self.settle_escape()
            opaque = self._opaque_in_segment
            caught_up = self._recording.abandon(self.tape, opaque=opaque is not None)
        if self.escape:
            raise escape_error(self.escape)
        if opaque and not caught_up:
            reason = (
                "the capture failed after this native launch, which cannot be redone; the call was not run"
            )
            raise Fallback("H6", reason, *opaque).error()

    def settle_escape(self) -> None:
        if self._unproven and self._recording.size() <= self._unproven[1]:
            self.escape = self.escape or Escape(self._unproven[0])
        self._unproven = None

    def dispatch(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._in_step(super().dispatch, operator, args, kwargs)

    def compiled_region(self, region: Region, inputs: list[Any]) -> Any:
        return self._in_step(super().compiled_region, region, inputs)

    def execute(self, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any], run: Any) -> Any:
        index, expected = len(self.tape.operations), self._expect(operation)
        operation.switches = self._flags.switches(with_device=False)
        if expected and index in self._trace.on_host and self._pause(operation.location):
            return self._run_on_host(operation, args, kwargs, run)
        if self.logging and not self._recording.receives_work():
            reason = f"{operation.operator} runs on a stream that is not part of the capture"
            self.hazard(Fallback("H7", reason, *operation.location))
        if expected and self.logging:
            recorded = partial(self._recording.run, self.tape, operation, run)
            if self._recording.executes:
                return super().execute(operation, args, kwargs, recorded)
            try:
                return self._record(operation, self._staged(args, expected), kwargs, recorded)
            except RuntimeError as error:  # If the capture was not to blame, it will be raised again.
                self.hazard(capture_failed(error, operation.location))
        return super().execute(operation, args, kwargs, run)

    def section(self, request: Request) -> Any:
        call, state = self._binding.call, self._binding.state
        assert call is not None and state is not None
        section = Section(request, call, state, self._binding)
        tensors, section.tensors = section.tensors, []
        if section.problem:
            self.hazard(section.problem)
        self._check_joined(request.location)
        if self.logging:
            given = [it for it in tensors if storage_address(it) in self._inputs]
            operation = self.tape.describe(section, [tensors], {}, request.location, given)
            operation.switches = self._flags.switches(with_device=True)
            if (expected := self._expect(operation)) and self._pause(request.location):
                section.returns = expected.operator.returns
                return self._run_section(operation, section, tensors)
        with self._recording.as_caller():
            return self.as_section(request.run)

    def as_section(self, function: Callable[[], Any]) -> Any:
        return super().as_section(partial(collector.letting_others_capture, function))

    def _in_step(self, run: Callable[..., Any], *args: Any) -> Any:
        self._keep_in_step()
        try:
            return run(*args)
        finally:
            self._keep_in_step()

    def _keep_in_step(self) -> None:
        """After an abandoned capture, other threads and native code still use the caller's stream."""
        if not self.logging:
            with self.unobserved():
                self._recording.keep_in_step()

    def _expect(self, operation: Operation) -> Operation | None:
        done, same_buffers = len(self.tape.operations), self._same_buffers
        if done == 0:
            collector.collect_if_testing()
        for expected in self._trace.operations[done : done + 1]:
            if self.logging and expected.signature(with_buffers=same_buffers) == operation.signature(
                with_buffers=same_buffers
            ):
                return expected
        self.hazard(
            Fallback("H13", f"{operation.operator} is not what the first call did here", *operation.location)
        )
        return None

    def _staged(self, args: Sequence[Any], expected: Operation) -> Sequence[Any]:
        if not (self._uploads and may_upload(expected.operator)) or fills_through_mask(
            expected.operator, args
        ):
            return args
        return _paired(args, expected.args, lambda tensor, logged: self._uploads.get(id(logged), tensor))

    def _record(self, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any], run: Any) -> Any:
        must_launch = operation.operator.namespace not in _MAY_LAUNCH_NOTHING
        before = self._recording.size() if must_launch or self._unproven else None
        result = run(*args, **kwargs)
        self.log(operation, result)
        if before is not None and self.logging:
            launched = self._recording.size() > before
            if self._unproven and (launched or before > self._unproven[1]):
                if before <= self._unproven[1]:
                    self.escape = self.escape or Escape(self._unproven[0])
                self._unproven = None
            written = [place for place in operation.places() if place.written]
            results = [*written, *(place for _, place in operation.made)]
            if must_launch and not launched and any(place.layout.span_bytes for place in results):
                self.escape = self.escape or Escape(operation.location, any(it.buffer < 0 for it in written))
        return result

    def _pause(self, location: Location) -> bool:
        self._check_joined(location)
        if self.logging:
            self.settle_escape()
            if self.escape:
                self.abandon()
            try:
                self._recording.pause(self.tape)
                self._opaque_in_segment, self.has_run_work = None, True
            except RuntimeError as error:
                self.hazard(capture_failed(error, location))
        return self.logging

    def _resume(
        self,
        operation: Operation,
        again: Callable[[], Tensors],
        new: Tensors,
        allocate: Callable[[], Tensors],
    ) -> Tensors | None:
        """Give the results of a step a fixed place in the next segment. `again` makes them in replays."""
        try:
            self._recording.resume()
            fixed = allocate()
        except RuntimeError as error:
            self.hazard(capture_failed(error, operation.location))
            return None
        self.log(operation, fixed)
        targets = [self._recording.in_replays(tensor, self.tape) for tensor in fixed]
        again = partial(run_with, operation.switches, again)
        self._recording.insert(lambda: deliver(targets, again()), partial(deliver, targets, new), self.tape)
        return fixed

    def _run_section(self, operation: Operation, section: Section, tensors: Tensors) -> Any:
        places = operation.args[0]
        section.lend_copies_of([at for at, it in enumerate(places) if it.buffer >= 0 or it.written], tensors)
        views = [self._recording.in_replays(tensor, self.tape) for tensor in tensors]
        try:
            result, new, problem = self.as_section(partial(section.run, tensors))
        except BaseException:
            self.hazard(section.raised())
            raise
        if problem:
            self.hazard(problem)
            return result
        fixed = self._resume(operation, partial(section.replay, views), new, section.returns.allocate)
        return result if fixed is None else section.rebuild(fixed, tensors)

    def _run_on_host(
        self, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any], run: Any
    ) -> Any:
        def lasting(tensor: torch.Tensor, logged: object) -> torch.Tensor:
            return (
                logged.tensor
                if isinstance(logged, Literal)
                else self._recording.in_replays(tensor, self.tape)
            )

        fixed_args = _paired(args, operation.args, lasting)
        fixed_kwargs = {
            name: _paired(value, operation.kwargs[name], lasting) for name, value in kwargs.items()
        }
        try:
            result = run(*args, **kwargs)
        except BaseException:
            self.hazard(
                Fallback("H13", f"{operation.operator} raised, unlike in the first call", *operation.location)
            )
            raise
        made = {at: it for at, it in enumerate(tensors_in(result)) if self.tape.buffer_of(it) is None}
        new = [*made.values()]
        again = partial(_rerun, operation.operator, fixed_args, fixed_kwargs, [*made])
        fixed = self._resume(operation, again, new, lambda: allocate_like(new, overlaps(new)))
        stand_ins = {id(old): it for old, it in zip(new, fixed or new, strict=True)}
        return _paired(result, result, lambda tensor, _: stand_ins.get(id(tensor), tensor))


def escape_error(escape: Escape) -> Exception:
    reason = (
        "native code here launched outside the capture, ahead of its inputs; the call cannot be completed"
    )
    return Fallback("H8", reason, *escape.location).error()


def _rerun(operator: Any, args: Sequence[Any], kwargs: dict[str, Any], made: list[int]) -> Tensors:
    with torch.inference_mode(), private.without_autocast():
        results = tensors_in(run_logged(operator, args, kwargs))
    return [results[index] for index in made]


def _paired(value: Any, logged: Any, replace: Callable[[torch.Tensor, Any], torch.Tensor]) -> Any:
    """The value with its tensors replaced, each beside its form in the log. A weak group stays one."""
    if isinstance(logged, WeakGroup):
        return logged
    if isinstance(value, (list, tuple)):
        items = [_paired(item, form, replace) for item, form in zip(value, logged, strict=True)]
        return items if isinstance(value, list) else tuple(items)
    return replace(value, logged) if isinstance(value, torch.Tensor) else value


def _literals_in(value: Any) -> Iterator[Literal]:
    if type(value) is Literal:
        yield value
    elif type(value) is list:
        for item in value:
            yield from _literals_in(item)
