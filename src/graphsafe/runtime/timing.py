"""Times the eager side of `explain()`'s gain."""

from __future__ import annotations

from functools import partial

from graphsafe.runtime.journal import Journal
from graphsafe.runtime.router import Router
from graphsafe.runtime.tracing.warned import silenced
from graphsafe.runtime.variant import Variant


def measured_gain(router: Router, budget: int, *, rerun: bool | None) -> str | None:
    variant = router.cache.latest
    if variant is None or variant.graph is None:
        return None
    stopwatch, hint = variant.graph.stopwatch, ""
    if stopwatch.has_replays and stopwatch.eager is None:
        hint = _time_eager(router, variant, budget, rerun)
    return stopwatch.describe(hint)


def _time_eager(router: Router, variant: Variant, budget: int, rerun: bool | None) -> str:
    """Returns why it did not."""
    trace, graph = variant.trace, variant.graph
    assert graph is not None
    if trace.has_sections or trace.groups:
        return "an eager call cannot be timed, as that would repeat its sections or collectives"
    written, unseen = variant.written_storages, trace.opaque or trace.writes_unseen
    if rerun is False or (rerun is None and (written or unseen or trace.draws)):
        return "explain(rerun=True) times an eager call beside it, and restores what that writes"
    captured = graph.inputs.captured
    call = captured.with_leaves(
        captured.tensors, captured.generators, variant.objects, graph.inputs.containers
    )
    if variant.blocker or not variant.state.untouched():
        return "an eager call cannot be timed, as the function's state has changed since"
    graph.backend.take_turn()
    journal = Journal(budget)
    journal.save(written)
    journal.save_tensors(
        variant.state.writable_tensors(call.tensors)
        if unseen
        else (call.tensors[at] for at in variant.written_arguments)
    )
    if trace.draws or trace.opaque:
        journal.save_generators([*trace.generators, *call.generators])
    if not journal.complete:
        return "an eager call cannot be timed, as it writes more than verify_bytes"
    with trace.modes.entered(), silenced():
        graph.stopwatch.time_eager(
            partial(router.function, *call.args, **call.kwargs), journal.restore, trace.device
        )
    return ""
