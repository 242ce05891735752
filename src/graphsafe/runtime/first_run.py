"""The first call of a kind: run it eagerly, and learn all that a capture will need."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FrameType
from typing import Any

import torch

from graphsafe.runtime import journal, private, self_check
from graphsafe.runtime.call import Call
from graphsafe.runtime.declarations import early_reads_of
from graphsafe.runtime.flags import is_flag
from graphsafe.runtime.guards import MAX_VALUES, Snapshot
from graphsafe.runtime.guards.side_effects import side_effects
from graphsafe.runtime.memory import overlaps, storage_address
from graphsafe.runtime.modes import Modes
from graphsafe.runtime.observer import Observer
from graphsafe.runtime.operators import checks_values
from graphsafe.runtime.report import Fallback
from graphsafe.runtime.results import alias_source, returned_tensors, unrepeatable_part
from graphsafe.runtime.section import Binding, Request, Section
from graphsafe.runtime.source import Location, is_library, names_in, user_line
from graphsafe.runtime.tape import FROM_DATA, Literal, Operation
from graphsafe.runtime.trace import Trace, devices_of, operations_on_host, reads_around_arguments
from graphsafe.runtime.tracing.control_flow import Handlers
from graphsafe.runtime.tracing.warned import Moment, Warned, overheard, timed_by

_TORCHS_OWN = {"aten", "c10d", "_c10d_functional", "graphsafe.routine"}
_MAX_FLAGS = 7  # A longer list of changes may have been cut short, and hide one that is no flag.


@dataclass
class _SectionRun:
    section: Section
    writes: set[int | None] = field(default_factory=set)
    keeps: set[int] = field(default_factory=set)  # The buffers of the arguments that it held on to.
    # For each tensor that it returned: the buffer, and a way to find it again if it is not new.
    results: list[tuple[int | None, Any]] = field(default_factory=list)


class FirstRun(Observer):
    def __init__(self, call: Call, state: Snapshot, home: Location) -> None:
        super().__init__(state)
        self._handlers = Handlers(Observer.run.__code__)
        self._call, self._state, self._home = call, state, home
        self._codes: list[CodeType] = []
        self._user_codes: list[CodeType] = []
        self._section_codes: list[CodeType] = []
        self._sections: list[_SectionRun] = []
        self._writes_unseen = False
        self._caught: Fallback | None = None  # An operator whose error the function would deal with.
        self._has_python_kernels = False
        self._overheard: list[tuple[Warned, Location]] = []
        # By the index of a custom operator: what would go wrong if replays ran its body.
        self._scoped: dict[int, Fallback] = {}
        self._unhandled: dict[int, Fallback] = {}
        self._exposed: list[torch.UntypedStorage] | None = []
        self._shared_arrays: list[tuple[torch.Tensor, Operation]] = []

    def observe(self, function: Callable[..., Any], *, keyed: bool) -> tuple[Any, Trace]:
        with timed_by(lambda: Moment(self.operation_count, self.in_operator)), overheard(self._overhear):
            result = self.run(function, self._call)
        if self.inner_key and not keyed:
            reason = "this graphed function has a key=, which a replay of its caller would not ask"
            self.hazard(Fallback("H10", reason, *self.inner_key, "give the caller a key= that covers it"))
        trace, tensors = self._trace(result), filter(private.is_plain, self._call.tensors)
        trace.blockers.extend([it for at, it in self._unhandled.items() if trace.reruns(at)][:1])
        if not trace.side_effects:
            trace.side_effects.extend([it for at, it in self._scoped.items() if trace.reruns(at)][:1])
        trace.side_effects.extend(self._unrepeated_warnings(trace))
        if self._caught and not trace.can_run_twice:
            trace.blockers.append(self._caught)
        if trace.device.type == "cuda" and any(it.is_cpu and it.is_pinned() for it in tensors):
            # Later calls copy a host argument before they return. This one may still be uploading it.
            torch.cuda.current_stream(trace.device).synchronize()
        return result, trace

    def entered(self, code: CodeType, namespace: dict[str, Any]) -> None:
        (self._section_codes if self.in_section else self._codes).append(code)
        if not (self.in_section or is_library(namespace.get("__name__"))):
            self._user_codes.append(code)
        if self.in_operator:
            module = str(namespace.get("__name__"))
            self._has_python_kernels |= not is_library(module) or module.startswith(
                "torch._library.custom_ops"
            )

    def execute(self, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any], run: Any) -> Any:
        operator = operation.operator
        self._report(self._handlers.before_work())
        if any(place.written for place in operation.places()):
            self._caught = self._caught or self._handlers.before_write()
        if operator.namespace not in _TORCHS_OWN and early_reads_of(operator) is None:
            return self._execute_custom(operation, args, kwargs, run)
        if checks_values(operator) and all(it.type == "cpu" for it in devices_of(operation)):
            caught = self._handlers.before_failable(operator, operation.location, any_error=False)
            self._caught = self._caught or caught
        try:
            return super().execute(operation, args, kwargs, run)
        except (IndexError, RuntimeError):
            self._report(self._caught if checks_values(operator) else None)  # Other values may not fail.
            raise

    def _execute_custom(
        self, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any], run: Any
    ) -> Any:
        """A CUDA graph runs none of its Python. The tape runs its body, but none of the Python round that."""
        index, operator, where = self.operation_count, operation.operator, operation.location
        try:
            result = super().execute(operation, args, kwargs, partial(self._run_body, run))
        except Exception:
            if not self._stays_on_gpu(operation):  # Other values may not fail.
                self._report(self._handlers.before_failable(operator, where, any_error=True))
            raise
        if self._stays_on_gpu(operation):
            return result
        if caught := self._handlers.before_failable(operator, where, any_error=self._has_python_kernels):
            self._unhandled[index] = caught
        is_settled = any(devices_of(it) for at in self._scoped for it in self.tape.operations[at : at + 1])
        if self._has_python_kernels and not (is_settled or self._state.untouched()):
            changes = self._state.changes(self._state.retake(self._state.roots))
            others = [it for it in changes if not is_flag(it.path)] or changes[_MAX_FLAGS:]
            for change in others[:1]:
                reason = f"it changes `{change.path}` round {operator}, whose body a replay would run without"
                remedy = "set that outside the function, or give it to the operator as an argument"
                self._scoped[index] = Fallback("H12", reason, *where, remedy)
        return result

    def _stays_on_gpu(self, operation: Operation) -> bool:
        devices = set(devices_of(operation))
        if not devices or any(it.type != "cuda" for it in devices):
            return False
        home = self._device()
        return home.type != "cuda" or devices == {home}

    def _overhear(self, text: str, category: type[Warning], frame: FrameType) -> None:
        if not (self.in_section or self.muted):
            while self.busy and frame.f_back and is_library(frame.f_globals.get("__name__")):
                frame = frame.f_back  # Eagerly, a kernel's warning names the line that called it.
            moment = Moment(self.operation_count, self.busy)
            self._overheard.append((Warned.at(frame, text, category, moment), user_line(frame)))

    def _unrepeated_warnings(self, trace: Trace) -> Iterator[Fallback]:
        """Native code may warn only once, so no replay does it. That must be all the same to the filters."""
        known = {str(it.message) for it in trace.account.warnings}
        for warned, where in self._overheard:
            done, in_operator = warned.moment
            if warned.message not in known and not (in_operator and trace.reruns(done)):
                known.add(warned.message)
                self._state.guard_value("warnings.filters", ("native", warned.message), warned.always_counts)
                if warned.always_counts():
                    reason = "native code warns here, and the filters ask for that warning in every call"
                    yield Fallback("H12", reason, *where, "remove its cause, or let it be shown only once")

    def _run_body(self, run: Any, /, *args: Any, **kwargs: Any) -> Any:
        """It may write any tensor that it reaches by itself, and no schema says so."""
        self._writes_unseen = True
        if journal.current.journal:
            journal.before_writing(self._state.writable_tensors(()))
        try:
            self.in_operator, self._state.found_tensor = True, lambda it: journal.before_writing([it])
            return run(*args, **kwargs)
        finally:
            self.in_operator, self._state.found_tensor = False, None

    def opaque_launch(self, location: Location, *, triton: bool, exposed: torch.Tensor | None) -> None:
        super().opaque_launch(location, triton=triton, exposed=exposed)
        self._writes_unseen |= self.in_section
        with self.unobserved():
            if exposed is not None and private.is_plain(exposed):
                journal.before_writing([exposed])
                if self._exposed is not None and storage_address(exposed) in self._state.storages:
                    self._exposed.append(exposed.untyped_storage())
                return
            journal.before_writing(self._state.writable_tensors(self._call.tensors))
        if not triton:
            self._exposed = None

    def log(self, operation: Operation, result: Any) -> None:
        super().log(operation, result)
        if operation.operator is FROM_DATA and not result.untyped_storage().resizable():
            self._shared_arrays.append((result, operation))

    def wrote(self, tensors: Sequence[torch.Tensor]) -> None:
        lasting = [
            it for it in filter(private.is_plain, tensors) if not self.in_section or self._is_lasting(it)
        ]
        super().wrote(lasting)
        if self.in_section:
            self._sections[-1].writes.update(map(self.tape.buffer_of, filter(private.is_plain, tensors)))

    def section(self, request: Request) -> Any:
        section = Section(request, self._call, self._state, Binding())
        tensors, section.tensors = [*filter(private.is_plain, section.tensors)], []
        given = {storage_address(it) for it in self._call.tensors if private.is_plain(it)}
        operation = self.tape.describe(
            section, [tensors], {}, request.location, [it for it in tensors if storage_address(it) in given]
        )
        self._check_joined(request.location)
        self._report(self._handlers.before_work() or self._handlers.before_section(request.location))
        self._sections.append(run := _SectionRun(section))
        holders = private.count_holders(tensors)
        try:
            result, returned = section.observe(request, lambda: self.as_section(request.run))
        except BaseException:
            self.hazard(section.raised())
            raise
        handed_back = {storage_address(it) for it in returned if private.is_plain(it)}
        counts = zip(
            operation.args[0],
            holders,
            private.count_holders(tensors),
            map(storage_address, tensors),
            strict=True,
        )
        run.keeps = {it.buffer for it, before, now, at in counts if now > before and at not in handed_back}
        self.effects += [it for it in self._side_effects(check_arguments=False) if it not in self.effects]
        if section.problem:
            return result
        for tensor in returned:
            if self.tape.buffer_of(tensor) is None and self._is_lasting(tensor):
                self.tape.add_external(tensor.untyped_storage())
        lasting = {storage.data_ptr() for storage in self.tape.externals.values()}
        sources = [alias_source(tensor, tensors, lasting) for tensor in returned]
        self.log(operation, returned)
        run.results = [*zip(map(self.tape.buffer_of, returned), sources, strict=True)]
        section.returns.groups = overlaps(returned)
        return result

    def _is_lasting(self, tensor: torch.Tensor) -> bool:
        return storage_address(tensor) in self._state.storages or (self.tape.buffer_of(tensor) or 0) < 0

    def _side_effects(self, *, check_arguments: bool) -> list[Fallback]:
        codes = [*self._user_codes, *self._section_codes]
        return side_effects(self._call if check_arguments else None, self._state, codes, self._home)

    def _trace(self, result: object) -> Trace:
        call, state, tape = self._call, self._state, self.tape
        results = returned_tensors(result, call, state)
        if not (self.opaque or self.hazards):
            tape.add_results(results)
        returned = set(map(tape.buffer_of, results))
        arguments = set(map(storage_address, filter(private.is_plain, call.tensors)))
        device = self._device()
        blockers = [*self.hazards]
        blockers += [run.section.problem for run in self._sections if run.section.problem]
        blockers += self._array_hazards(returned)
        kept = tape.alive.keys() - returned
        blockers += [
            *self._settle_aliases(kept),
            *reads_around_arguments(tape, arguments),
            *self._limits(result, device),
        ]
        effects = self.effects + self._side_effects(check_arguments=True)
        values = (value for op in tape.operations for value in (*op.args, *op.kwargs.values()))
        generators = {private.generator_identity(v): v for v in values if isinstance(v, torch.Generator)}
        for generator in call.generators:
            generators.pop(private.generator_identity(generator), None)
        other_names = (
            names_in(self._codes).union(self.account.names)
            if self._sections or state.ignored
            else frozenset()
        )
        return Trace(
            operations=tape.operations,
            device=device,
            modes=Modes.current(),
            on_host=operations_on_host(tape.operations, device) if device.type == "cuda" else frozenset(),
            generators=[*generators.values()],
            groups=self.groups,
            addresses={number: storage.data_ptr() for number, storage in tape.externals.items()},
            touched={s.data_ptr(): s for s in tape.externals.values() if s.data_ptr() not in arguments},
            written=tape.written,
            opaque=self.opaque is not None,
            writes_unseen=self._writes_unseen,
            exposed=self._exposed,
            launches=self.launches,
            has_sections=bool(self._sections),
            section_names=names_in(self._section_codes) - other_names,
            other_names=other_names,
            catches=self._caught is not None,
            left_tensors=bool(kept),
            account=self.account,
            blockers=blockers,
            side_effects=[*dict.fromkeys(effects)],
        )

    def _device(self) -> torch.device:
        logged = (device for operation in self.tape.operations for device in devices_of(operation))
        held: tuple[Any, ...] = (*self._call.tensors, *self._state.storages.values()) if self.opaque else ()
        devices = (*logged, *(holder.device for holder in held))
        return next((device for device in devices if device.type == "cuda"), torch.device("cpu"))

    def _limits(self, result: object, device: torch.device) -> Iterator[Fallback]:
        if self.opaque and device.type != "cuda":
            yield Fallback(
                "H8",
                "native code runs outside torch's dispatcher, where the tape cannot log it",
                *self.opaque,
            )
        if device.type == "cuda" and (problem := self_check.cuda_problem(self._home)):
            yield problem
        if any(group.destroyed for group in self.groups):
            reason = "the process group of one of its collectives does not outlive the call"
            yield Fallback("H29", reason, *self._home, "make the group beforehand, and keep it")
        if self._state.too_large:
            reason = f"it can reach more than {MAX_VALUES:,} Python values, too many to guard"
            yield Fallback("H10", reason, *self._home, "give it less, or keep the rest in an @eager function")
        elif part := unrepeatable_part(result, self._call, self._state):
            remedy = "return tensors, plain values, and containers or plain objects of them"
            yield Fallback("H12", f"it returns {part}, which a replay cannot rebuild", *self._home, remedy)

    def _array_hazards(self, returned: set[int | None]) -> Iterator[Fallback]:
        """A graph keeps a copy of the data that a tensor is built from."""
        shared, self._shared_arrays = self._shared_arrays, []
        written = (
            {
                it.buffer
                for op in self.tape.operations
                for it in op.places()
                if it.written or isinstance(op.operator, Section)
            }
            if shared
            else set()
        )
        for tensor, operation in shared:
            if self.tape.buffer_of(tensor) in returned | written or Literal(tensor) != operation.args[0]:
                yield Fallback(
                    "H2",
                    "this tensor shares an array's memory, and is changed or returned",
                    *operation.location,
                )

    def _settle_aliases(self, kept: set[int]) -> Iterator[Fallback]:
        """Sections get and give copies, which only a later write could tell from the real thing."""
        written_later: set[int | None] = set()
        runs = {id(run.section): run for run in self._sections}
        for operation in reversed(self.tape.operations):
            run = runs.get(id(operation.operator))
            if run is None:
                written_later.update(place.buffer for place in operation.places() if place.written)
                continue
            returns = run.section.returns
            returns.aliases = {
                at: alias
                for at, (buffer, alias) in enumerate(run.results)
                if alias and buffer in written_later
            }
            buffers = {place.buffer for place in operation.places()} | {buffer for buffer, _ in run.results}
            if (buffers & kept | run.keeps) & written_later:
                reason = "the eager section that is called here keeps a tensor that is written later"
                yield Fallback("H19", reason, *operation.location, "have it keep a clone")
            written_later |= run.writes
