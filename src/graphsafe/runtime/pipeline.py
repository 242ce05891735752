"""What lies round the router: scalars as data, padding to buckets, and verification."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

from graphsafe.errors import InputError, brief
from graphsafe.runtime import scalars
from graphsafe.runtime.buckets import Padder
from graphsafe.runtime.call import Call, UnkeyableError
from graphsafe.runtime.options import Options
from graphsafe.runtime.padding import Family, Padded, Padding
from graphsafe.runtime.report import Fallback
from graphsafe.runtime.router import Route, Router
from graphsafe.runtime.signature import Signature
from graphsafe.runtime.variant import Variant
from graphsafe.runtime.verification import Run, Verification


class Plan(NamedTuple):
    route: Route
    call: Call  # As the graph takes it.
    padded: Padded | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    started: float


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
            self.padding = Padding(
                Padder(options.buckets, signature, self._static + self._data), router.home, router.record
            )

    def clear(self) -> None:
        self.router.clear()
        if self.padding:
            self.padding.clear()

    def plan(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan | None:
        """None if the call is to run eagerly, just as it was given."""
        started, router, padded = time.perf_counter(), self.router, None
        router.begin_call()
        own_key = router.own_key(args, kwargs)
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
        return None if route is None else Plan(route, call, padded, args, kwargs, started)

    def execute(self, plan: Plan) -> Any:
        result = self.router.run(plan.route, plan.call, plan.started)
        return result if plan.padded is None else self._cut_back(plan, result)

    def execute_and_verify(self, plan: Plan, *, raising: bool) -> Any:
        route, router, padded = plan.route, self.router, plan.padded
        if not isinstance(route, Variant):
            return self.execute(plan)
        graphed = Run(router.function, plan.call)
        # Sections run once, so the eager run must give them the same shapes.
        keeps_padding = padded is not None and route.trace.has_sections
        eager = graphed if keeps_padding else Run(router.original, Call(plan.args, plan.kwargs, ()))
        verification = Verification(route, graphed, eager, router.home, self.options.verify_bytes)
        if self.padding and padded and not keeps_padding:
            verification.cuts = [
                pair for pair in zip(padded.sizes, padded.lengths, strict=True) if pair[0] != pair[1]
            ]
            verification.spare = [tensor for bucket in self.padding.padder.buckets for tensor in bucket.spare]
        replay = (
            partial(router.run, route, plan.call, plan.started)
            if keeps_padding
            else partial(self.execute, plan)
        )
        result, compared, mismatch = verification.run(replay)
        router.verified += compared
        router.unverified += not compared and route.graph is not None
        if mismatch:
            router.block(route, mismatch)
            if raising:
                raise mismatch.error()
        return self._cut_back(plan, result) if keeps_padding else result

    def family_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Family:
        assert self.padding is not None
        padded = self.padding.pad(self._with_data(args, kwargs), self.router.own_key(args, kwargs))
        assert isinstance(padded, Padded)
        return padded.family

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

    def _cut_back(self, plan: Plan, result: Any) -> Any:
        route, router = plan.route, self.router
        trace = route.trace if isinstance(route, Variant) else router.last_trace
        assert self.padding and plan.padded and trace
        written = (
            route.written_arguments if isinstance(route, Variant) else trace.written_among(plan.call.tensors)
        )
        if self.padding.finish(plan.padded, result, trace, written):
            return result
        if trace.can_run_twice:
            return router.original(*plan.args, **plan.kwargs)
        raise self.padding.uncuttable().error()
