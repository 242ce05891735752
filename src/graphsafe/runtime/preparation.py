"""`prepare`: real calls that bring examples to their graphs, and are then taken back."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from typing import Any

import torch

from graphsafe.errors import InputError, brief
from graphsafe.runtime import observer
from graphsafe.runtime.admission import Misses
from graphsafe.runtime.call import Call
from graphsafe.runtime.guards import Snapshot
from graphsafe.runtime.guards.undo import Undo
from graphsafe.runtime.journal import Journal
from graphsafe.runtime.padding import probes
from graphsafe.runtime.padding.buckets import Lengths, Padder
from graphsafe.runtime.padding.rehearsal import Halt
from graphsafe.runtime.pipeline import Pipeline
from graphsafe.runtime.report import Fallback
from graphsafe.runtime.section import intercepted
from graphsafe.runtime.tracing.warned import silenced
from graphsafe.runtime.variant import Variant, all_roots

Example = tuple[tuple[Any, ...], dict[str, Any]]
_MAX_RUNS = 6  # Set-up, learning what sections own and a warm thread may each take one.
_MAX_CHECKS = 1024  # For one example. Each takes an observed call.
_MAX_FAILURES = 32
_MAX_LENGTHS = 1 << 20


def prepare(pipeline: Pipeline, examples: object) -> None:
    listed = _listed(examples)
    padder = pipeline.padding.padder if pipeline.padding else None
    plans = [[*_every_bucket(padder, example)] if padder else [None] for example in listed]
    if (needed := max(map(len, plans))) > pipeline.options.max_graphs:
        raise InputError(
            f"the buckets need {needed} graphs, more than max_graphs={pipeline.options.max_graphs}"
        )
    router, ready = pipeline.router, []
    try:
        router.preparing = True
        for example, plan in zip(listed, plans, strict=True):
            found = [_Preparation(pipeline).reach_graph(_resized(padder, example, sizes)) for sizes in plan]
            ready += [variant for variant in found if variant]
            graphs = {sizes: variant for sizes, variant in zip(plan, found, strict=True) if sizes and variant}
            if padder and len(graphs) == len(plan) and not pipeline.options.late_captures:
                _check_every_length(pipeline, padder, example, graphs)
    finally:
        router.preparing = False
    if any(variant.graph is None for variant in ready):
        reason = f"the {len(set(ready))} graphs of these examples do not all fit in the cache"
        raise router.hazard("H28", reason, "raise max_graphs or max_bytes").error()


def _listed(examples: object) -> list[Example]:
    if isinstance(examples, (torch.Tensor, Mapping, str)) or not isinstance(examples, Iterable):
        raise InputError(f"prepare needs a list of examples, not one {type(examples).__name__}")
    listed: list[Example] = []
    for example in examples:
        if type(example) is tuple:
            both = len(example) == 2 and type(example[0]) is tuple and isinstance(example[1], Mapping)
            listed.append((example[0], dict(example[1])) if both else (example, {}))
        else:
            listed.append(((), dict(example)) if isinstance(example, Mapping) else ((example,), {}))
    if not listed:
        raise InputError(f"prepare needs at least one example, not {brief(examples)}")
    return listed


def _every_bucket(padder: Padder, example: Example) -> Iterator[Lengths]:
    """The largest first, so that the rest reuse its memory."""
    pairs = zip(padder.buckets, padder.measure(*example)[0], strict=True)
    return itertools.product(*(bucket.sizes[::-1] if length else [0] for bucket, length in pairs))


def _resized(
    padder: Padder | None, example: Example, lengths: Lengths | None, *, tiled: bool = False
) -> Example:
    args, kwargs = list(example[0]), dict(example[1])
    if padder and lengths:
        padder.resize(args, kwargs, lengths, tiled=tiled)
    return tuple(args), kwargs


def _check_every_length(
    pipeline: Pipeline, padder: Padder, example: Example, graphs: dict[Lengths, Variant]
) -> None:
    """As the first real call of each length would otherwise have to, at many times the cost of a replay."""
    router, (given, padded) = pipeline.router, padder.measure(*example)
    plan = pipeline.plan(*example)
    if plan is None or plan.padded is None or not isinstance(plan.route, Variant):
        return
    if plan.route.trace.has_sections:
        return
    counts = router.replays, router.eager_calls
    try:
        if plan.needs_check and (leak := _leak_in(pipeline, example)):
            plan.padded.family.refused = True
            router.fall_back(leak)
            return
        if not probes.takes_made_up_lengths(plan.padded.real, padded):
            return
        failures = 0
        for lengths in itertools.islice(_unchecked_lengths(padder, given, graphs), _MAX_CHECKS):
            _leak_in(pipeline, _resized(padder, example, lengths, tiled=True))
            sizes = padder.round_up(lengths) or lengths
            failures += graphs[sizes].output_sizes.at(lengths, sizes) is None
            if failures == _MAX_FAILURES:
                return
    finally:
        router.replays, router.eager_calls = counts


def _unchecked_lengths(padder: Padder, given: Lengths, graphs: dict[Lengths, Variant]) -> Iterator[Lengths]:
    """The longest first, as the shortest may be too short for the function."""
    trace = next(iter(graphs.values())).trace
    can_grow = probes.takes_made_up_data(trace) and not trace.written  # An index would be there twice.
    longest = [it.sizes[-1] if can_grow and n else n for it, n in zip(padder.buckets, given, strict=True)]
    if math.prod(filter(None, longest)) <= _MAX_LENGTHS:
        for lengths in itertools.product(*(range(it, 0, -1) or [0] for it in longest)):
            sizes = padder.round_up(lengths)
            if sizes and sizes != lengths and graphs[sizes].output_sizes.at(lengths, sizes) is None:
                yield lengths


def _leak_in(pipeline: Pipeline, example: Example) -> Fallback | None:
    """A length at which the function raises, or has an effect, is left for a real call to check."""
    plan, undo = pipeline.plan(*example), Undo()
    if not (plan and plan.padded and plan.needs_check and isinstance(plan.route, Variant)):
        return None
    Snapshot(all_roots(pipeline.router.function, plan.padded.real), undo=undo)
    check = pipeline.padding_check(plan, made_up=True)
    with suppress(Exception, Halt), silenced():
        check.run()
    undo.apply()
    return check.leak


class _Preparation:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._router, self._journal = pipeline, pipeline.router, Journal()
        self._section_undos: list[Undo] = []

    def reach_graph(self, example: Example) -> Variant | None:
        """If there is no graph to be had, even set-up is taken back."""
        undo = self._journal.python = Undo()
        reached = None
        try:
            for _ in range(_MAX_RUNS):
                route = self._run(example)
                if isinstance(route, Variant) and route.graph:
                    reached = route
                if reached or route is None:
                    break
        finally:
            if reached is None:
                undo.apply()
        return reached

    def _run(self, example: Example) -> Variant | Misses | None:
        journal = self._journal
        plan = self._pipeline.plan(*example)
        if plan is None:
            return None
        if isinstance(plan.route, Variant):
            if plan.route.graph:
                return plan.route
            self._save_for_capture(plan.route, plan.call)
        journal.save_generators(plan.call.generators)
        try:
            with (
                journal.active(),
                intercepted(self._section),
                journal.listening() if isinstance(plan.route, Misses) else nullcontext(),
            ):
                self._pipeline.execute(plan)
        finally:
            journal.restore()
            while self._section_undos:
                self._section_undos.pop().apply()
        return plan.route

    def _save_for_capture(self, variant: Variant, call: Call) -> None:
        if any(map(self._journal.is_temporary, variant.written_storages)):
            reason = "it creates its state in its first call, so prepare() cannot put that state back"
            raise self._router.hazard(
                "H24", reason, "create the state first, or make one real call before"
            ).error()
        self._journal.save(variant.written_storages)
        variant.save_state(self._journal, call)

    def _section(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        undo = Undo()
        with observer.unobserved():
            state = Snapshot([("section", function), ("arguments", (*args, *kwargs.values()))], undo=undo)
            if code := getattr(function, "__code__", None):
                for name in code.co_names:
                    state.guard_entry(name, function.__globals__, name, deep=True)
        try:
            with intercepted(None), self._journal.listening():
                return function(*args, **kwargs)
        finally:
            undo.keep_only_changed()
            self._section_undos.append(undo)
