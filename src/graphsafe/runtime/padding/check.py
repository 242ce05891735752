"""The first call of each length: runs it as it was given, and rehearses the padded call beside it.

The caller gets the results and the state of the real run. Its operators have then worked out the sizes of
its outputs, and later calls of that length are padded only if the rehearsal gave the same.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from graphsafe.errors import HazardError, first_line
from graphsafe.runtime.admission import Misses
from graphsafe.runtime.call import Call
from graphsafe.runtime.comparison import Aftermath, Comparison, Run
from graphsafe.runtime.first_run import FirstRun
from graphsafe.runtime.guards import Snapshot
from graphsafe.runtime.guards.undo import Undo
from graphsafe.runtime.journal import Journal
from graphsafe.runtime.memory import overlaps, storage_address
from graphsafe.runtime.padding import probes, shape_rules
from graphsafe.runtime.padding.output_sizes import Shapes
from graphsafe.runtime.padding.padding import Padded, Padding
from graphsafe.runtime.padding.rehearsal import Halt, MadeUpRun, Rehearsal
from graphsafe.runtime.report import Fallback
from graphsafe.runtime.router import Route, Router
from graphsafe.runtime.section import intercepted
from graphsafe.runtime.section_echo import SectionEcho
from graphsafe.runtime.trace import Trace
from graphsafe.runtime.tracing.warned import silenced
from graphsafe.runtime.variant import Variant, all_roots

_CHECKS_BEFORE_A_RULE = 8  # Deriving one takes as long as about that many checks.
_MAX_RULES = 8
_HOST_ROOM = 4 << 30
_UNPADDED = "so calls are not padded"


class _OtherAtThisLengthError(Exception):
    """Padding changes something other than values. The arguments are what it changes, and a remedy."""


_UNCUTTABLE = "its outputs are not the leading part of the padded ones", "keep the padded dimensions in them"


class PaddingCheck:
    """A call that is `made_up` is taken back, and counts against no real one if its padding leaks."""

    def __init__(
        self, router: Router, padding: Padding, route: Route, padded: Padded, budget: int, *, made_up: bool
    ) -> None:
        self._router, self._padding, self._route, self._padded = router, padding, route, padded
        real, function, self._made_up = padded.real, router.function, made_up
        self._budget = max(budget, _room(real))
        self._journal = Journal(self._budget // 2)
        if isinstance(route, Variant):
            state = route.state_for_capture(function, real)
        else:
            state = Snapshot(all_roots(function, real), ignored=route.ignored)
        self._comparison = Comparison(self._journal, real, state, False, padding.spare)
        self._echo = SectionEcho(self._journal, state.storages, rehearsing=True)
        self._journal.disregard(stand_in.untyped_storage() for _, stand_in in padded.pairs)
        self._dims = padding.padder.measure(real.args, real.kwargs)[1]
        self.leak: Fallback | None = None

    def run(self) -> Any:
        """Returns what the real call does."""
        router, journal, padded = self._router, self._journal, self._padded
        calls, kind = router.replays + router.eager_calls, MadeUpRun if self._made_up else FirstRun
        journal.save_generators(padded.real.generators)
        try:
            with journal.active(), intercepted(self._echo.record), journal.listening():
                observer = kind(padded.real, self._comparison.state, router.home)
                result, trace = observer.observe(router.function, keyed=True)
            if self._may_rehearse(trace):
                expected = self._comparison.aftermath(result, copy=True)
                try:
                    self._rehearse(trace, expected, [it.shape for it in padded.tensors_of(result)])
                finally:
                    self._comparison.return_to(expected)
            return result
        finally:
            router.eager_calls += calls == router.replays + router.eager_calls
            if self._made_up:
                journal.restore()

    def _may_rehearse(self, trace: Trace) -> bool:
        router, route, family = self._router, self._route, self._padded.family
        if trace.blockers or trace.side_effects:
            if not self._made_up and family.note_effects(self._padded.lengths, is_sure=bool(trace.blockers)):
                router.fall_back(*trace.blockers, *trace.side_effects)
            return False
        traces = [trace, route.trace] if isinstance(route, Variant) else [trace]
        if all(_is_all_logged(it) and not it.draws for it in traces):
            self._journal.generators.clear()  # Another thread may be drawing from them.
        if isinstance(route, Variant):
            self._save_for(route)
        if not self._journal.complete:
            reason = f"it writes too much for its padding to be checked, {_UNPADDED}"
            self._refuse(router.hazard("H23", reason, "raise verify_bytes to twice the size of that"))
        return self._journal.complete and not family.refused

    def _save_for(self, variant: Variant) -> None:
        """Only the elements that it names, as another thread may be writing the rest."""
        trace = variant.trace
        if trace.draws or not _is_all_logged(trace):
            variant.save_state(self._journal, self._padded.call)
            return
        places = (it for operation in trace.operations for it in operation.places() if it.written)
        for place in places:
            if (storage := variant.storages.get(trace.addresses.get(place.buffer, 0))) is not None:
                self._journal.save_elements([place.layout.view(storage, place.offset)])
        self._journal.save_elements(self._padded.call.tensors[at] for at in variant.written_arguments)

    def _rehearse(self, trace: Trace, expected: Aftermath, shapes: Shapes) -> None:
        router, route, padded = self._router, self._route, self._padded
        self._journal.restore()
        try:
            with silenced(), self._journal.active(), intercepted(self._echo.repeat):
                if isinstance(route, Misses):
                    self._observe(route)
                    return
                if _warnings(trace) != _warnings(route.trace):
                    raise _OtherAtThisLengthError("padding changes its warnings", "warn before the call")
                replay = partial(router.run, route, padded.call, 0.0)
                leak = self._compare(route, padded, replay, expected, shapes)
                if not leak and route.graph:
                    leak = self._probe(route, trace, expected)
        except HazardError:
            raise
        except _OtherAtThisLengthError as other:
            if not self._made_up:
                padded.family.unpadded.add(padded.lengths)
                reason = f"at some lengths {other.args[0]}, so those are not padded"
                router.record(router.hazard("H23", reason, other.args[1]))
            return
        except Exception as error:  # The padded call may fail in any way, as on a position past a cache.
            leak = self._leak(self._echo.mismatch or (f"it raises {first_line(error)}", router.home))
        if leak:
            self._refuse(leak)
        elif isinstance(route, Variant) and route.graph:
            route.output_sizes.add(padded.lengths, padded.sizes, shapes)
            if _is_all_logged(trace) and not route.output_sizes.has_rule_for(padded.lengths):
                self._generalise(route)

    def _refuse(self, leak: Fallback) -> None:
        self.leak = leak
        if not self._made_up:
            self._padded.family.refused = True
            self._router.record(leak)

    def _generalise(self, variant: Variant) -> None:
        """Find the rule for these lengths, so that most others need no check of their own."""
        padded, family = self._padded, self._padded.family
        family.checks += 1
        for rule, held in family.rules:
            other = held()
            is_current = other and other.modes == variant.modes and other.untouched(padded.call)
            if is_current and rule and rule.at(padded.lengths) is not None:
                variant.output_sizes.adopt(rule, padded.sizes)
                return
        if family.checks >= _CHECKS_BEFORE_A_RULE << len(family.rules) and len(family.rules) < _MAX_RULES:
            with silenced(), self._journal.active():
                rule = shape_rules.derive(self._router.function, padded, self._dims)
            family.rules.append((rule, weakref.ref(variant)))
            family.checks = 0
            if rule:
                variant.output_sizes.adopt(rule, padded.sizes)

    def _observe(self, misses: Misses) -> None:
        """Set-up that a padded call does would keep the padded length, so it is stopped or taken back."""
        router, undo, found = self._router, Undo(), None
        self._journal.python = undo
        try:
            with self._journal.listening():
                router.observe(misses, self._padded.call, Rehearsal)
        except Halt as halt:
            found = halt.cause.reason, halt.cause.file, halt.cause.line
        finally:
            if undo.apply():
                found = found or ("it changes Python state", *router.home)
        if found:
            self._padded.family.unprepared.add(self._padded.sizes)
            reason = f"at a bucket's size, {found[0]}, {_UNPADDED} to it until a real call has had that size"
            router.record(Fallback("H23", reason, *found[1:], "if that is set-up, call prepare() first"))

    def _compare(
        self, variant: Variant, padded: Padded, replay: Callable[[], Any], expected: Aftermath, shapes: Shapes
    ) -> Fallback | None:
        result = replay()
        padded.write_back(variant.written_arguments)
        found = padded.tensors_of(result)
        if len(found) != len(shapes) or not all(map(_contains, (it.shape for it in found), shapes)):
            raise _OtherAtThisLengthError(*_UNCUTTABLE)
        stand_ins = [it for _, it in padded.pairs]
        variant.output_sizes.returns_arguments |= any(overlaps([it, *stand_ins]) for it in found)
        aftermath = self._comparison.aftermath(padded.cut(result, shapes), copy=False)
        if aftermath.shape != expected.shape:
            raise _OtherAtThisLengthError(*_UNCUTTABLE)
        symptom = next(self._comparison.symptoms(aftermath, expected), None)
        if self._echo.mismatch or not symptom:
            return self._echo.mismatch and self._leak(self._echo.mismatch)
        leak = self._leak((symptom, self._router.home))
        if variant.trace.has_sections:
            return leak
        self._journal.restore()
        again = self._padding.resized(padded.real, padded.lengths, padded.sizes, padded.family)
        graphed, eager = (Run(self._router.function, it) for it in (again.call, again.real))
        return self._comparison.locate(leak, graphed, eager, padded.cuts, self._budget)[1]

    def _probe(self, variant: Variant, trace: Trace, expected: Aftermath) -> Fallback | None:
        """Once for each graph, and whenever the real inputs are too plain to show a leak."""
        real, known = self._padded.real, variant.output_sizes
        tensors = [it for it in real.tensors if id(it) in self._dims]
        data = probes.data_among(tensors) or (tensors if len(tensors) == 1 else [])
        if known.probed or not data:
            return None
        known.note_probed(self._unwritten_state(trace))
        calls = [*probes.probes(real, data, self._dims, trace)] if probes.takes_made_up_data(trace) else []
        if any(it.is_floating_point() and it.itemsize < 4 for it in (*tensors, *expected.tensors)):
            calls += self._shortened(calls[0] if calls else real, trace)
        return next(filter(None, (self._compare_on(variant, call, trace) for call in calls)), None)

    def _unwritten_state(self, trace: Trace) -> list[torch.Tensor]:
        used = trace.touched.keys() - trace.written
        return [it for _, it in self._comparison.state.named_tensors() if storage_address(it) in used]

    def _shortened(self, call: Call, trace: Trace) -> list[Call]:
        """In half precision, a little padding in a mean is no more than a rounding error. Much of it is."""
        padded = self._padded
        lengths = tuple(
            min(n, size - size // 2) for n, size in zip(padded.lengths, padded.sizes, strict=True)
        )
        if lengths == padded.lengths or not _is_all_logged(trace):
            return []
        if not probes.takes_made_up_lengths(padded.real, self._dims):
            return []
        return [self._padding.resized(call, lengths, lengths, padded.family).call]

    def _compare_on(self, variant: Variant, call: Call, trace: Trace) -> Fallback | None:
        assert variant.graph is not None
        lengths = self._padding.padder.measure(call.args, call.kwargs)[0]
        padded = self._padding.resized(call, lengths, self._padded.sizes, self._padded.family)
        self._journal.save_tensors(call.tensors if variant.written_arguments else ())
        try:
            with self._afresh(trace, self._echo.imitate):
                result = self._run_made_up(call, trace.has_sections or lengths != self._padded.lengths)
        except (Exception, Halt):
            return None  # The function itself does not take these.
        expected = self._comparison.aftermath(result, copy=True)
        shapes = [it.shape for it in padded.tensors_of(result)]
        replay = partial(variant.graph.replay, padded.call, variant.state, None)
        with self._afresh(trace, self._echo.repeat):
            try:
                return self._compare(variant, padded, replay, expected, shapes)
            except _OtherAtThisLengthError:
                return None

    def _run_made_up(self, call: Call, observed: bool) -> Any:
        """It must be `observed` to keep it from running sections, or the effects of another length."""
        function, undo = self._router.function, Undo()
        if not observed:
            return function(*call.args, **call.kwargs)
        state = Snapshot(all_roots(function, call), undo=undo)
        try:
            with self._journal.listening():
                return MadeUpRun(call, state, self._router.home).observe(function, keyed=True)[0]
        finally:
            undo.apply()

    @contextmanager
    def _afresh(self, trace: Trace, sections: Callable[..., Any]) -> Iterator[None]:
        self._journal.restore()
        self._echo.rewind()
        state = (it for _, it in self._comparison.state.named_tensors())
        probes.fill_unused(filter(self._journal.covers, state), trace)
        with intercepted(sections):
            yield

    def _leak(self, finding: tuple[str, tuple[str, int]]) -> Fallback:
        reason = f"the padded call is not the eager call, {_UNPADDED}: {finding[0]}"
        return Fallback("H23", reason, *finding[1])


def _is_all_logged(trace: Trace) -> bool:
    """True if its operators are all that it does: it has no section, native code or custom operator."""
    return probes.takes_made_up_data(trace) and not trace.has_sections


def _room(call: Call) -> int:
    """For copies of what the call writes, such as a cache of keys and values."""
    device = next((it.device for it in call.tensors if it.is_cuda), None)
    return torch.cuda.mem_get_info(device)[0] // 2 if device else _HOST_ROOM


def _warnings(trace: Trace) -> list[tuple[type, str]]:
    return [(it.category, str(it.message)) for it in trace.account.warnings]


def _contains(padded: Any, real: Any) -> bool:
    return len(padded) == len(real) and all(map(int.__ge__, padded, real))
