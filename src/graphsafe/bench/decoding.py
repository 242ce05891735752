"""Whether speed holds away from the plain workloads: with sampling, and at any number of rows."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from graphsafe.bench.catalog import Job
from graphsafe.bench.generation import at_full_depth
from graphsafe.bench.results import Row
from graphsafe.bench.subject import Subject
from graphsafe.bench.timing import in_turns
from graphsafe.bench.workloads import WORKLOADS, Workload
from graphsafe.cache.allocator import pages_for
from graphsafe.engine.buckets import round_up

_TOP_P: dict[str, Any] = {"temperature": 0.8, "top_p": 0.9, "top_k": 0, "min_p": 0}
_SAMPLERS = {"top-p": _TOP_P, "top-p and top-k": _TOP_P | {"top_k": 50}}
_PROMPT_TOKENS, _TIMED_STEPS, _MOST_ROWS = 64, 40, 256


def sampling(subject: Subject, job: Job) -> Iterator[Row]:
    llm = subject.engine()
    ways = [at_full_depth(llm, subject, **options) for options in ({}, *_SAMPLERS.values())]
    for name in ("latency", "throughput"):
        workload = WORKLOADS[name]
        subject.require_context(job, workload)
        runs = (partial(workload.measure, way, subject.prompts) for way in ways)
        greedy, *sampled = in_turns(job, *runs, warm_ups=1)
        for sampler, value in zip(_SAMPLERS, sampled, strict=True):
            yield Row(f"{name}, {sampler}", workload.unit, value, {"greedy": greedy})


def rows(subject: Subject, job: Job) -> Iterator[Row]:
    """From the difference between two runs that have the same prefill, and more or fewer decode steps."""
    llm, found = subject.engine(), list[Row]()
    limits, generate = llm._scope().driver.loop.runner.step.limits, at_full_depth(llm, subject)
    for count in row_counts(min(limits.slots, _MOST_ROWS)):
        # Even in the short run, the first request must last until the last one is decoding.
        lead = 4 + count * _PROMPT_TOKENS // limits.step_tokens
        short, long = (Workload("ms", count, _PROMPT_TOKENS, lead + it) for it in (0, _TIMED_STEPS))
        subject.require_context(job, long)
        if count * pages_for(long.prompt_tokens + long.new_tokens) > limits.pages:
            break  # It would be preempted, and so prefilled again.
        runs = [partial(it.measure, generate, subject.prompts) for it in (short, long)]
        runs[1]()  # It has every shape of step that the short run has.
        fewer, more = in_turns(job, *runs, warm_ups=0)
        previous = {it.figure: it.value for it in found[-1:]}
        found.append(Row(f"{count} at once", "ms/step", (more - fewer) / _TIMED_STEPS, previous))
        yield found[-1]
    if steepest := max(found[1:], key=lambda it: it.ratio(*it.against) or 0, default=None):
        yield Row(f"largest ratio: {steepest.figure}", steepest.unit, steepest.value, steepest.against)


def row_counts(most: int) -> list[int]:
    """Each bucket's size, and the count that just misses it."""
    sizes = {round_up(count, most) for count in range(1, most + 1)}
    return sorted(sizes | {size + 1 for size in sizes if size < most})
