"""The second call of a kind: capture it, checking each step against the trace.

The user's Python runs once whatever happens. At the first sign of trouble the capture is abandoned,
the work that it held back is done, and the function carries on eagerly from where it was.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from graphsafe.errors import first_line
from graphsafe.runtime import collector
from graphsafe.runtime.backend import Backend, Executable, Recording
from graphsafe.runtime.call import Call
from graphsafe.runtime.guards import Snapshot
from graphsafe.runtime.inputs import InputBuffers, copy_back
from graphsafe.runtime.memory import storage_address
from graphsafe.runtime.observer import Observer
from graphsafe.runtime.operators import BUILT_FROM_DATA
from graphsafe.runtime.report import Fallback
from graphsafe.runtime.results import Results, unrepeatable_part
from graphsafe.runtime.source import Location, definition
from graphsafe.runtime.tape import Operation
from graphsafe.runtime.trace import Trace, side_effect


@dataclass(frozen=True)
class Graph:
    backend: Backend
    executable: Executable
    inputs: InputBuffers
    written_inputs: list[tuple[int, torch.Tensor]]
    results: Results
    held: list[torch.UntypedStorage]  # Everything else that it touches.
    nbytes: int  # Outside the back end's pool.

    def replay(self, call: Call, state: Snapshot, *, borrow: bool) -> Any:
        self.backend.take_turn()
        self.inputs.load(call.tensors)
        try:
            self.executable.replay()
        finally:  # An operator on the tape may raise after earlier ones have written.
            copy_back(self.written_inputs, call.tensors)
        return self.results.hand_out(call, state, borrow=borrow)


class Outcome(NamedTuple):
    result: Any
    graph: Graph | None = None
    failure: Fallback | None = None


class _Recorder(Observer):
    def __init__(self, trace: Trace, recording: Recording) -> None:
        super().__init__()
        self._trace, self._recording = trace, recording
        self.lost = False  # Work was recorded that can be neither replayed nor redone.

    def hazard(self, fallback: Fallback) -> None:
        if self.logging:
            self.hazards.append(fallback)
            self.abandon()

    def builds_tensor(self, location: Location) -> None:
        upcoming = self._trace.operations[len(self.tape.operations) :][:1]
        if not upcoming or upcoming[0].operator is not torch.ops.aten.lift_fresh.default:  # Of an empty one.
            self.hazard(Fallback(*BUILT_FROM_DATA, *location))

    def opaque_launch(self, location: Location) -> None:
        if not self._trace.opaque:
            self.hazard(Fallback("H13", "native code runs that did not run in the first call", *location))
        super().opaque_launch(location)

    def abandon(self) -> None:
        self.logging = False
        with self.unobserved():
            self.lost = not self._recording.abandon(self.tape, opaque=self.opaque is not None)
        if self.lost and self.opaque:
            reason = (
                "the capture failed after this native launch, which cannot be redone; the call was not run"
            )
            raise Fallback("H6", reason, *self.opaque).error()

    def execute(self, operation: Operation, run: Callable[[], Any]) -> Any:
        done = len(self.tape.operations)
        if done == 0:
            collector.collect_if_testing()
        expected = self._trace.operations[done : done + 1]
        if not expected or expected[0].signature() != operation.signature():
            reason = f"{operation.operator} is not what the first call did here; name the cause in key="
            self.hazard(Fallback("H13", reason, *operation.location))
        elif not self._recording.receives_work():
            reason = f"{operation.operator} runs on a stream that is not part of the capture"
            self.hazard(Fallback("H8", reason, *operation.location))
        elif not self._recording.executes:
            try:
                return run()
            except RuntimeError as error:  # If the capture was not to blame, it will be raised again.
                self.hazard(_failed(error, operation.location))
        return run()

    def check_complete(self, home: Location) -> None:
        if len(self.tape.operations) < len(self._trace.operations):
            self.hazard(Fallback("H13", "it did less than in its first call; name the cause in key=", *home))


def _failed(error: BaseException, location: Location) -> Fallback:
    hazard = "H28" if isinstance(error, torch.OutOfMemoryError) else "H6"
    return Fallback(hazard, f"the capture failed: {first_line(error)}", *location)


class Capture:
    def __init__(self, function: Callable[..., Any], call: Call, trace: Trace, state: Snapshot) -> None:
        self._function, self._call, self._trace, self._state = function, call, trace, state
        self._home = definition(function)

    def run(self, backend: Backend, in_place: Collection[int], *, borrow: bool) -> Outcome:
        call = self._call
        with collector.held_off():
            try:
                backend.take_turn()
                inputs = InputBuffers(call.tensors, in_place)
                inputs.load(call.tensors)
                captured = call.with_tensors(inputs.stand_ins(call.tensors))
                recording = backend.begin(self._trace.generators)
            except RuntimeError as error:
                failure = _failed(error, self._home)
            else:
                return self._record(backend, recording, inputs, captured, borrow)
        return Outcome(self._function(*call.args, **call.kwargs), failure=failure)

    def _record(
        self, backend: Backend, recording: Recording, inputs: InputBuffers, captured: Call, borrow: bool
    ) -> Outcome:
        recorder = _Recorder(self._trace, recording)
        executable = None
        try:
            result = self._run_function(recorder, recording, captured)
            results = self._check(recorder, result, captured)
            if recorder.logging:
                try:
                    executable = recording.finish(recorder.tape)
                except RuntimeError as error:
                    recorder.hazard(_failed(error, self._home))
        finally:
            recording.close()
            written = inputs.written(None if recorder.opaque else recorder.tape.written)
            copy_back(written, self._call.tensors)
        if results is not None:
            result = results.hand_out(self._call, self._state, borrow=borrow or executable is None)
        if executable is None or results is None:
            return Outcome(result, failure=recorder.hazards[0])
        outputs = sum(storage.nbytes() for storage in recorder.tape.alive.values())
        nbytes = inputs.nbytes + (outputs if recording.executes else 0)
        held = [*recorder.tape.externals.values(), *self._state.storages.values()]
        return Outcome(result, Graph(backend, executable, inputs, written, results, held, nbytes))

    def _run_function(self, recorder: _Recorder, recording: Recording, captured: Call) -> Any:
        try:
            return recorder.run(self._function, captured)
        except BaseException as error:
            if recorder.logging:
                recorder.abandon()  # What ran before the exception takes effect, as it would eagerly.
                if not recording.executes and isinstance(error, RuntimeError) and "captur" in str(error):
                    raise _failed(error, self._home).error() from error
            raise

    def _check(self, recorder: _Recorder, result: object, captured: Call) -> Results | None:
        """Abandon the capture unless a replay would do all that this call did."""
        recorder.check_complete(self._home)
        known = {0, *self._trace.touched, *self._state.storages, *map(storage_address, captured.tensors)}
        if not recorder.opaque and any(it.data_ptr() not in known for it in recorder.tape.externals.values()):
            reason = (
                "it uses a tensor that comes from beyond the guards, and is not the one of its first call"
            )
            recorder.hazard(Fallback("H13", reason, *self._home))
        if effect := side_effect(captured, self._state):
            recorder.hazard(Fallback("H12", effect, *self._home))
        if captured.was_modified():
            reason = (
                "it changed an argument's container or layout in the capture only, and the change was lost"
            )
            raise Fallback("H12", reason, *self._home).error()
        if part := unrepeatable_part(result, captured, self._state):
            recorder.hazard(Fallback("H12", f"it returns {part}, which a replay cannot rebuild", *self._home))
            return None
        results = Results(result, captured, self._state)
        returned = {recorder.tape.buffer_of(tensor) for tensor in results.owned}
        if recorder.logging and not returned.issuperset(recorder.tape.alive):
            gc.collect()  # Quick, and safe: all that is older than the capture is frozen.
            if not returned.issuperset(recorder.tape.alive):
                reason = "it stores a tensor that it made somewhere other than its result"
                recorder.hazard(Fallback("H19", reason, *self._home))
        return results
