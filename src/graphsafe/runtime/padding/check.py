"""The first call of each length: runs it as it was given, and rehearses the padded call beside it.

The caller gets the results and the state of the real run. Its operators have then worked out the sizes of
its outputs, and later calls of that length are padded only if the rehearsal gave the same.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from graphsafe.errors import HazardError, first_line
from graphsafe.runtime.admission import Misses
from graphsafe.runtime.call import Call
from graphsafe.runtime.comparison import Aftermath, Comparison, Run
from graphsafe.runtime.first_run import FirstRun
from graphsafe.runtime.guards import Snapshot
from graphsafe.runtime.guards.undo import Undo
from graphsafe.runtime.journal import Journal
from graphsafe.runtime.padding import probes, shape_rules
from graphsafe.runtime.padding.output_sizes import Shapes
from graphsafe.runtime.padding.padding import Padded, Padding
from graphsafe.runtime.report import Fallback
from graphsafe.runtime.router import Route, Router
from graphsafe.runtime.section import intercepted
from graphsafe.runtime.section_echo import SectionEcho
from graphsafe.runtime.trace import Trace
from graphsafe.runtime.tracing.warned import silenced
from graphsafe.runtime.variant import Variant, all_roots

_CHECKS_BEFORE_A_RULE = 8  # Deriving one takes as long as about that many checks.
_MAX_RULES = 8
_UNPADDED = "so calls are not padded"


class _UncuttableError(Exception):
    """The padded call's outputs do not begin with the real one's."""


class PaddingCheck:
    def __init__(self, router: Router, padding: Padding, route: Route, padded: Padded, budget: int) -> None:
        self._router, self._padding, self._route, self._padded = router, padding, route, padded
        self._budget, self._journal = budget, Journal(budget // 2)
        real, function = padded.real, router.function
        if isinstance(route, Variant):
            state = route.state_for_capture(function, real)
        else:
            state = Snapshot(all_roots(function, real), ignored=route.ignored)
        self._comparison = Comparison(self._journal, real, state, False, padding.spare)
        self._echo = SectionEcho(self._journal, state.storages, rehearsing=True)
        self._journal.disregard(stand_in.untyped_storage() for _, stand_in in padded.pairs)
        self.leak: Fallback | None = None

    def run(self, *, keep: bool = True) -> Any:
        """Returns what the real call does. Unless asked to `keep` what that wrote, it puts it back."""
        router, journal, padded = self._router, self._journal, self._padded
        calls = router.replays + router.eager_calls
        journal.save_generators(padded.real.generators)
        try:
            with journal.active(), intercepted(self._echo.record), journal.listening():
                observer = FirstRun(padded.real, self._comparison.state, router.home)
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
            if not keep:
                journal.restore()

    def _may_rehearse(self, trace: Trace) -> bool:
        router, family, lengths = self._router, self._padded.family, self._padded.lengths
        if isinstance(self._route, Variant):
            self._route.save_state(self._journal, self._padded.call)
        if trace.blockers or trace.side_effects:
            family.effects[lengths] += 1
            if trace.blockers or family.effects[lengths] > 1:  # Once is set-up, twice is a habit.
                family.unpadded.add(lengths)
                router.fall_back(*trace.blockers, *trace.side_effects)
            return False
        if not self._journal.complete:
            family.refused = True
            reason = f"it writes too much for its padding to be checked, {_UNPADDED}"
            router.record(
                router.hazard("H23", reason, "raise verify_bytes to twice the size of what it writes")
            )
        return not family.refused

    def _rehearse(self, trace: Trace, expected: Aftermath, shapes: Shapes) -> None:
        router, route, padded = self._router, self._route, self._padded
        self._journal.restore()
        try:
            with silenced(), self._journal.active(), intercepted(self._echo.repeat):
                if isinstance(route, Misses):
                    self._observe(route)
                    return
                leak = self._compare(
                    route, padded, partial(router.run, route, padded.call, 0.0), expected, shapes
                )
                if not leak and route.graph:
                    leak = self._probe(route, trace)
        except HazardError:
            raise
        except _UncuttableError:
            padded.family.unpadded.add(padded.lengths)
            reason = "at some lengths its outputs are not the leading part of the padded ones, so those are not padded"
            router.record(router.hazard("H23", reason, "return tensors that keep the padded dimensions"))
            return
        except Exception as error:
            leak = self._leak(self._echo.mismatch or (f"it raises {first_line(error)}", router.home))
        if leak:
            padded.family.refused, self.leak = True, leak
            router.record(leak)
        elif isinstance(route, Variant) and route.graph:
            route.output_sizes.add(padded.lengths, padded.sizes, shapes)
            if probes.takes_made_up_data(trace) and not route.output_sizes.has_rule_for(padded.lengths):
                self._generalise(route)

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
            axes = self._padding.padder.measure(padded.real.args, padded.real.kwargs)[1]
            with silenced(), self._journal.active():
                rule = shape_rules.derive(self._router.function, padded, axes)
            family.rules.append((rule, weakref.ref(variant)))
            family.checks = 0
            if rule:
                variant.output_sizes.adopt(rule, padded.sizes)

    def _observe(self, misses: Misses) -> None:
        """Set-up that a padded call does would keep the padded length, so it is taken back."""
        undo = self._journal.python = Undo()
        try:
            with self._journal.listening():
                self._router.run(misses, self._padded.call, 0.0)
        finally:
            changed = undo.apply()
        if changed:
            self._padded.family.unprepared.add(self._padded.sizes)
            reason = f"it changes Python state when it first meets a bucket's size, {_UNPADDED} until it has"
            self._router.record(self._router.hazard("H23", reason, "call prepare() first"))

    def _compare(
        self, variant: Variant, padded: Padded, replay: Callable[[], Any], expected: Aftermath, shapes: Shapes
    ) -> Fallback | None:
        result = replay()
        padded.write_back(variant.written_arguments)
        found = padded.tensors_of(result)
        if len(found) != len(shapes) or not all(map(_contains, (it.shape for it in found), shapes)):
            raise _UncuttableError
        padded.cut(result, shapes)
        aftermath = self._comparison.aftermath(result, copy=False)
        if aftermath.shape != expected.shape:
            raise _UncuttableError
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

    def _probe(self, variant: Variant, trace: Trace) -> Fallback | None:
        """Once for each graph, and whenever the real inputs are too plain to show a leak."""
        real = self._padded.real
        dims = self._padding.padder.measure(real.args, real.kwargs)[1]
        tensors = [it for it in real.tensors if id(it) in dims]
        data = probes.data_among(tensors)
        if (variant.output_sizes.probed and data) or not probes.takes_made_up_data(trace):
            return None
        variant.output_sizes.probed = variant.output_sizes.probed or bool(data)
        for call in probes.probes(real, data or (tensors if len(tensors) == 1 else ()), dims, trace):
            if leak := self._compare_on(variant, call):
                return leak
        return None

    def _compare_on(self, variant: Variant, call: Call) -> Fallback | None:
        assert variant.graph is not None
        self._journal.restore()
        padded = self._padding.resized(call, self._padded.lengths, self._padded.sizes, self._padded.family)
        self._journal.save_tensors(call.tensors if variant.written_arguments else ())
        result = self._router.function(*call.args, **call.kwargs)
        expected = self._comparison.aftermath(result, copy=True)
        shapes = [it.shape for it in padded.tensors_of(result)]
        self._journal.restore()
        replay = partial(variant.graph.replay, padded.call, variant.state, None)
        return self._compare(variant, padded, replay, expected, shapes)

    def _leak(self, finding: tuple[str, tuple[str, int]]) -> Fallback:
        return Fallback(
            "H23", f"the padded call is not the eager call, {_UNPADDED}: {finding[0]}", *finding[1]
        )


def _contains(padded: Any, real: Any) -> bool:
    return len(padded) == len(real) and all(map(int.__ge__, padded, real))
