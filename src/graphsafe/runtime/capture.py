"""The second call of a kind: capture it, and keep the graph if a replay would do all that it did."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from graphsafe.runtime import collector
from graphsafe.runtime.backend import Backend, Recording
from graphsafe.runtime.call import Call
from graphsafe.runtime.graph import Graph
from graphsafe.runtime.guards import Snapshot
from graphsafe.runtime.guards.side_effects import side_effects
from graphsafe.runtime.inputs import Inputs
from graphsafe.runtime.journal import Journal
from graphsafe.runtime.loans import Loans
from graphsafe.runtime.memory import storage_address
from graphsafe.runtime.recorder import Escape, Recorder, capture_failed, escape_error, upload_literals
from graphsafe.runtime.report import Fallback
from graphsafe.runtime.results import Results, returned_tensors, unrepeatable_part
from graphsafe.runtime.section import Binding, Section
from graphsafe.runtime.source import Location
from graphsafe.runtime.tape import Tape
from graphsafe.runtime.tracing.warned import Warned
from graphsafe.runtime.variant import Variant
from graphsafe.runtime.versions import Versions

_EXPOSED_BYTES = 256 << 20
_CUDA_COMPLAINTS = ("stream is capturing", "during capture", "graph capture", "capturing stream")


class Outcome(NamedTuple):
    result: Any
    graph: Graph | None = None
    failure: Fallback | None = None


class Capture:
    def __init__(
        self, function: Callable[..., Any], home: Location, call: Call, variant: Variant, state: Snapshot
    ) -> None:
        self._function, self._home, self._call, self._state = function, home, call, state
        self._variant, self._trace = variant, variant.trace
        self.held_memory = False

    def run(self, backend: Backend, loans: Loans | None, streams: int | str) -> Outcome:
        call, trace = self._call, self._trace
        with collector.held_off():
            try:
                backend.take_turn()
                variant = self._variant
                inputs = Inputs(call, variant.in_place, variant.own_generators, variant.own_containers)
                inputs.load(call)
                exposed, uploads = self._save_exposed(), upload_literals(trace)
                recording = self._begin(backend, [*trace.generators, *inputs.captured.generators], streams)
            except RuntimeError as error:
                outcome: Outcome | Escape = Outcome(None, failure=capture_failed(error, self._home))
            else:
                outcome = self._record(backend, recording, inputs, uploads, loans)
                if isinstance(outcome, Outcome):
                    return outcome
        failure = outcome.failure if isinstance(outcome, Outcome) else self._undo(outcome, exposed)
        return Outcome(self._function(*call.args, **call.kwargs), failure=failure)

    def _begin(self, backend: Backend, generators: list[torch.Generator], streams: int | str) -> Recording:
        if streams == 1 or self._variant.stays_serial:
            return backend.begin(generators)
        from graphsafe.runtime import parallel

        recording = parallel.begin(backend, generators, self._trace, streams)
        self.held_memory = recording.holds_memory
        return recording

    def _save_exposed(self) -> Journal:
        """Native code that launches on a stream of its own really runs during a capture."""
        journal, trace = Journal(_EXPOSED_BYTES), self._trace
        if trace.exposed is None:
            journal.save_tensors(self._state.writable_tensors(self._variant.in_place.values()))
        elif trace.opaque:
            journal.save([*trace.exposed, *(it.untyped_storage() for it in self._variant.in_place.values())])
        return journal

    def _undo(self, escape: Escape, exposed: Journal) -> Fallback:
        torch.cuda.synchronize(self._trace.device)
        if escape.writes_state or not exposed.complete:
            raise escape_error(escape)
        exposed.restore()
        reason = (
            "native code here adds no work to the capture: it runs on the host, or on a stream of its own"
        )
        return Fallback("H8", reason, *escape.location)

    def _record(
        self,
        backend: Backend,
        recording: Recording,
        inputs: Inputs,
        uploads: dict[int, torch.Tensor],
        loans: Loans | None,
    ) -> Outcome | Escape:
        binding = Binding()
        binding.call, binding.state = inputs.captured, self._state
        recorder = Recorder(self._trace, recording, binding, uploads, inputs.addresses)
        versions = Versions(self._call, self._variant.in_place, self._state)
        executable = escape = None
        try:
            result = self._run_function(recorder, recording, inputs.captured)
            if recorder.logging:
                recorder.settle_escape()
                if recorder.escape and recorder.has_run_work:
                    recorder.abandon()
                if escape := recorder.escape:
                    return escape  # None of the call's work has been done.
            results = self._check(recorder, result, inputs.captured)
            if recorder.logging:
                try:
                    executable = recording.finish(recorder.tape)
                except RuntimeError as error:
                    recorder.hazard(capture_failed(error, self._home))
        finally:
            recording.close()
            inputs.note_writes(None if recorder.opaque else recorder.tape.written)
            if not escape:
                inputs.copy_back(self._call)
            if loans is not None:
                loans.expire()
        if executable is None or results is None:
            result = results.as_they_are(self._call, self._state) if results else result
            return Outcome(result, failure=recorder.hazards[0])
        outputs = sum(storage.nbytes() for storage in recorder.tape.alive.values())
        nbytes = (
            inputs.nbytes + sum(it.nbytes for it in uploads.values()) + (outputs if recording.executes else 0)
        )
        held = [*recorder.tape.externals.values(), *self._state.storages.values(), uploads]
        warnings = self._place_warnings(recorder.tape)
        graph = Graph(backend, executable, inputs, results, binding, held, nbytes, warnings, versions.bumps())
        return Outcome(results.hand_out(self._call, self._state, loans), graph)

    def _place_warnings(self, tape: Tape) -> list[Warned]:
        """Leave each with the section that it follows. Returns those that follow none."""
        trace, first = self._trace, list[Warned]()
        for warned in trace.account.warnings:
            done, in_operator = warned.moment
            if not (in_operator and trace.reruns(done)):  # Such a body warns by itself.
                earlier = (it.operator for it in reversed(tape.operations[:done]))
                next((it.warnings for it in earlier if isinstance(it, Section)), first).append(warned)
        return first

    def _run_function(self, recorder: Recorder, recording: Recording, captured: Call) -> Any:
        try:
            return recorder.run(self._function, captured)
        except BaseException as error:
            if recorder.logging:
                recorder.abandon()  # What ran before the exception takes effect, as it would eagerly.
                from_cuda = isinstance(error, RuntimeError) and any(
                    it in str(error) for it in _CUDA_COMPLAINTS
                )
                if from_cuda and not recording.executes:
                    raise capture_failed(error, self._home).error() from error
            raise

    def _check(self, recorder: Recorder, result: object, captured: Call) -> Results | None:
        """Abandon the capture unless a replay would do all that this call did."""
        trace, tape = self._trace, recorder.tape
        if len(tape.operations) < len(trace.operations):
            recorder.hazard(Fallback("H13", "it did less than in its first call", *self._home))
        if recorder.logging and not recorder.opaque:
            tape.add_results(returned_tensors(result, captured, self._state))
        known = {0, *trace.touched, *self._state.storages, *map(storage_address, captured.tensors)}
        if not recorder.opaque and any(it.data_ptr() not in known for it in tape.externals.values()):
            reason = (
                "it uses a tensor that comes from beyond the guards, and is not the one of its first call"
            )
            recorder.hazard(Fallback("H13", reason, *self._home))
        for effect in side_effects(captured, self._state, (), self._home):
            recorder.hazard(effect)
        if captured.was_modified():
            reason = (
                "it changed an argument's container or layout in the capture only, and the change was lost"
            )
            raise Fallback("H12", reason, *self._home).error()
        if part := unrepeatable_part(result, captured, self._state):
            recorder.hazard(Fallback("H12", f"it returns {part}, which a replay cannot rebuild", *self._home))
            return None
        results = Results(result, captured, self._state)
        if recorder.logging and self._escaped_buffers(recorder, results):
            gc.collect()  # Quick, and safe: all that is older than the capture is frozen.
            if made := self._escaped_buffers(recorder, results):
                where = next(
                    it.location for it in tape.operations if any(p.buffer in made for _, p in it.made)
                )
                recorder.hazard(
                    Fallback("H19", "the tensor that is made here is stored outside the result", *where)
                )
        return results

    def _escaped_buffers(self, recorder: Recorder, results: Results) -> set[int]:
        tape = recorder.tape
        collectives = (it for it in tape.operations if "c10d" in it.operator.namespace)  # They let go late.
        excused = {place.buffer for it in collectives for place in it.places()} | {
            *map(tape.buffer_of, results.owned)
        }
        return {at for at, it in tape.alive.items() if at not in excused and it.device == self._trace.device}
