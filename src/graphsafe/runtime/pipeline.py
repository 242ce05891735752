"""What lies round the router: scalars as data, padding to buckets, and verification."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

from graphsafe.errors import InputError, brief
from graphsafe.runtime import scalars, self_check
from graphsafe.runtime.call import Call, UnkeyableError, argument_at
from graphsafe.runtime.comparison import Run
from graphsafe.runtime.options import Options
from graphsafe.runtime.padding import probes
from graphsafe.runtime.padding.buckets import Padder
from graphsafe.runtime.padding.check import PaddingCheck
from graphsafe.runtime.padding.output_sizes import Shapes
from graphsafe.runtime.padding.padding import Padded, Padding
from graphsafe.runtime.report import Fallback
from graphsafe.runtime.router import Route, Router
from graphsafe.runtime.signature import Signature
from graphsafe.runtime.variant import Variant
from graphsafe.runtime.verification import Verification


class Plan(NamedTuple):
    route: Route
    call: Call  # As the graph takes it.
    padded: Padded | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    started: float
    shapes: Shapes | None = None  # Of a padded call's real outputs, once its padding has been checked.

    @property
    def needs_check(self) -> bool:
        """It is padded, and its graph has not yet been compared with a real call of its lengths."""
        return self.shapes is None and self.padded is not None and bool(self.padded.pairs)


class Pipeline:
    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        signature = Signature(function)
        self.options = options
        self._static, self._data = (
            signature.places("static", options.static),
            signature.places("data", options.data),
        )
        if both := [place for place in self._data if place in self._static]:
            raise InputError(f"data and static both name {brief(both[0])}")
        runs = scalars.WithNumbers(function) if self._data else function
        self.router = router = Router(runs, function, options, signature.positional)
        self.padding: Padding | None = None
        if options.key is not None:
            signature.require_accepted_by("key", options.key)
        if options.buckets is not None:
            self.padding = Padding(Padder(options.buckets, signature, self._static + self._data), router.home)

    def clear(self) -> None:
        self.router.clear()
        if self.padding:
            self.padding.clear()

    def plan(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan | None:
        """None if the call is to run eagerly, just as it was given."""
        started, router, padded = time.perf_counter(), self.router, None
        router.begin_call()
        if problem := self_check.problem(router.home):
            router.fall_back(problem)
            return None
        own_key = router.own_key(args, kwargs)
        if self._data and self.padding:  # A negative index counts from the end, which padding moves.
            numbers = (argument_at(place, args, kwargs) for place in self._data)
            own_key = own_key, *(type(it) is int and it < 0 for it in numbers)
        try:
            call = self._with_data(args, kwargs) if self._data else Call(args, kwargs, self._static)
        except UnkeyableError as error:
            router.fall_back(router.hazard("H10", str(error), "pass plain tensors, values and objects"))
            return None
        if self.padding:
            padded = self._pad(self.padding, call, own_key)
            if padded is None:
                return None
            call = padded.call
        route = router.choose(call, own_key)
        shapes = None
        if padded and padded.pairs and isinstance(route, Variant):
            reaches_arguments = route.written_arguments or route.output_sizes.returns_arguments
            if reaches_arguments and not padded.is_laid_out_plainly:
                padded = padded.unpadded()
                call, route = padded.call, router.choose(padded.call, own_key)
            elif route.graph:
                shapes = self._checked_shapes(route, padded)
                if shapes is None and not self._deserves_a_check(route, padded):
                    return None
        return None if route is None else Plan(route, call, padded, args, kwargs, started, shapes)

    def execute(self, plan: Plan) -> Any:
        if plan.needs_check:
            return self._check_padding(plan, raising=self.router.is_strict)
        result = self.router.run(plan.route, plan.call, plan.started)
        return self._finish(plan.padded, plan.route, plan.shapes, result) if plan.padded else result

    def execute_and_verify(self, plan: Plan, *, raising: bool) -> Any:
        route, router, padded = plan.route, self.router, plan.padded
        if plan.needs_check:
            replays, result = router.replays, self._check_padding(plan, raising=raising)
            router.verified += router.replays - replays
            return result
        if not isinstance(route, Variant):
            return self.execute(plan)
        graphed, eager = (
            Run(router.function, plan.call),
            Run(router.original, Call(plan.args, plan.kwargs, ())),
        )
        replays, budget = router.replays, self.options.verify_bytes
        verification = Verification(
            route, graphed, eager, router.home, budget, lambda: router.replays > replays
        )
        if self.padding and padded:
            verification.cuts, verification.spare = padded.cuts, self.padding.spare
        result, compared, mismatch = verification.run(partial(self.execute, plan))
        router.verified += compared
        router.unverified += not compared and route.graph is not None
        if mismatch:
            router.block(route, mismatch)
            if raising:
                raise mismatch.error()
        return result

    def padding_check(self, plan: Plan, *, made_up: bool = False) -> PaddingCheck:
        assert self.padding and plan.padded
        budget = self.options.verify_bytes
        return PaddingCheck(self.router, self.padding, plan.route, plan.padded, budget, made_up=made_up)

    def _check_padding(self, plan: Plan, *, raising: bool) -> Any:
        check = self.padding_check(plan)
        result = check.run()
        if check.leak and raising:
            raise check.leak.error()
        return result

    def _checked_shapes(self, variant: Variant, padded: Padded) -> Shapes | None:
        """Checks on inputs that all looked like masks hold only while the inputs still do."""
        shapes = variant.output_sizes.at(padded.lengths, padded.sizes)
        if variant.output_sizes.probed or not probes.data_among([real for real, _ in padded.pairs]):
            return shapes
        return None

    def _deserves_a_check(self, variant: Variant, padded: Padded) -> bool:
        router, lengths = self.router, padded.lengths
        if variant.output_sizes.has_rule_for(lengths) or padded.family.is_worth_a_check(lengths):
            return True
        if not router.preparing:
            reason = "its lengths seldom repeat, and torch cannot work out its sizes for all of them at once"
            router.fall_back(
                router.hazard("H27", reason, "use x.shape[0] for len(x), or pad before the call")
            )
        return router.preparing

    def _with_data(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        listed, named = list(args), dict(kwargs)
        scalars.upload(self.router.original, self._data, listed, named)
        return Call(tuple(listed), named, self._static)

    def _pad(self, padding: Padding, call: Call, own_key: Hashable) -> Padded | None:
        padded = padding.pad(call, own_key)
        if isinstance(padded, Fallback):
            self.router.fall_back(padded)
            return None
        return padded

    def _finish(self, padded: Padded, route: Route, shapes: Shapes | None, result: Any) -> Any:
        trace = route.trace if isinstance(route, Variant) else self.router.last_trace
        assert trace is not None
        padded.write_back(
            route.written_arguments
            if isinstance(route, Variant)
            else trace.written_among(padded.call.tensors)
        )
        if shapes is not None:
            return padded.cut(result, shapes)
        family = padded.family
        family.note_unpadded_run(padded.sizes, clean=not (trace.blockers or trace.side_effects))
        if trace.groups and not family.refused:
            family.refused = True
            reason = (
                "checking its padding would repeat its collectives on one rank alone, so calls are not padded"
            )
            self.router.record(self.router.hazard("H23", reason, "pad its arguments before the call"))
        return result
