"""`prepare`: real calls that bring examples to their graphs, and are then taken back."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch

from graphsafe.errors import HazardError, InputError, brief
from graphsafe.runtime import observer
from graphsafe.runtime.admission import Misses
from graphsafe.runtime.buckets import Lengths, Padder
from graphsafe.runtime.guards import Snapshot
from graphsafe.runtime.journal import Journal
from graphsafe.runtime.pipeline import Pipeline
from graphsafe.runtime.section import intercepted
from graphsafe.runtime.undo import Undo
from graphsafe.runtime.variant import Variant

Example = tuple[tuple[Any, ...], dict[str, Any]]
_MAX_RUNS = 6  # Set-up, learning what sections own and a warm thread may each take one.
_MAX_PROBES = 16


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
            if padder and plan[0] and all(found):
                _Preparation(pipeline).learn_output_sizes(padder, example, plan[0])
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


def _resized(padder: Padder | None, example: Example, lengths: Lengths | None) -> Example:
    args, kwargs = list(example[0]), dict(example[1])
    if padder and lengths:
        padder.resize(args, kwargs, lengths)
    return tuple(args), kwargs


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

    def learn_output_sizes(self, padder: Padder, example: Example, largest: Lengths) -> None:
        """Run a few lengths between the buckets, as the first real calls would otherwise have to."""
        family = self._pipeline.family_of(*_resized(padder, example, largest))
        for axis, size in enumerate(largest):
            first = (padder.measure(*example)[0][axis], size - 1, size // 2)
            lengths = [it for it in (*first, *range(1, size)) if 0 < it < size]
            for _ in range(_MAX_PROBES):
                probes = ((*largest[:axis], length, *largest[axis + 1 :]) for length in lengths)
                unknown = next((it for it in probes if family.sizes.at(it) is None), None)
                try:
                    if unknown is None or not isinstance(
                        self._run(_resized(padder, example, unknown)), Misses
                    ):
                        break
                except HazardError:
                    raise
                except (RuntimeError, ValueError, IndexError, AssertionError):  # Too short for the function.
                    assert unknown is not None
                    lengths = [it for it in lengths if it >= 2 * unknown[axis]]

    def _run(self, example: Example) -> Variant | Misses | None:
        journal = self._journal
        plan = self._pipeline.plan(*example)
        if plan is None:
            return None
        if isinstance(plan.route, Variant):
            if plan.route.graph:
                return plan.route
            self._save_for_capture(plan.route, plan.call.tensors)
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

    def _save_for_capture(self, variant: Variant, arguments: list[torch.Tensor]) -> None:
        """No mode may make copies inside a capture, but the trace says what it will write."""
        trace, journal = variant.trace, self._journal
        written = variant.written_storages
        if any(map(journal.is_temporary, written)):
            reason = "it creates its state in its first call, so prepare() cannot put that state back"
            raise self._router.hazard(
                "H24", reason, "create the state first, or make one real call before"
            ).error()
        journal.save(written)
        journal.save_tensors(arguments[index] for index in variant.written_arguments)
        if trace.opaque or trace.opaque_sections:
            journal.save_tensors(variant.state.writable_tensors(arguments))
        journal.save_generators(trace.generators)

    def _section(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        undo = Undo()
        with observer.unobserved():
            state = Snapshot([("section", function), ("arguments", (*args, *kwargs.values()))], undo=undo)
            if code := getattr(function, "__code__", None):
                state.watch_globals(function.__globals__, code.co_names)
        try:
            with intercepted(None), self._journal.listening():
                return function(*args, **kwargs)
        finally:
            undo.keep_only_changed()
            self._section_undos.append(undo)
