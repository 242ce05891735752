"""What a looped model gains from early exits, at a threshold that is chosen to give a set mean depth."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

from graphsafe.bench.catalog import Job
from graphsafe.bench.generation import at_full_depth, generate_exactly
from graphsafe.bench.results import Row
from graphsafe.bench.subject import Subject
from graphsafe.bench.timing import in_turns
from graphsafe.bench.workloads import WORKLOADS, Prompts, Workload
from graphsafe.engine.depths import Depths
from graphsafe.engine.llm import LLM
from graphsafe.errors import InputError
from graphsafe.models.looped import Looped

_MEAN_SHARE = 2.5 / 4  # Of the full depth.
_BISECTIONS = 8
_BATCH = Workload("tokens/s", requests=32, prompt_tokens=128, new_tokens=128)
_PROBE = Workload("tokens/s", requests=32, prompt_tokens=16, new_tokens=24)


def exits(subject: Subject, job: Job) -> Iterator[Row]:
    if not isinstance(model := subject.outline.model, Looped):
        raise InputError(f"the depth workload needs a looped model, and {subject.name} is not")
    llm, prompts, depths = subject.engine(), subject.prompts, Counter[int]()
    subject.require_context(job, WORKLOADS["latency"])
    threshold = _threshold(llm, prompts, _MEAN_SHARE * model.loops, deepens=Depths.of(model).gated)

    def adaptive(batch: list[list[int]], new_tokens: int) -> None:
        depths.update(_depths(llm, batch, new_tokens, threshold))

    full = at_full_depth(llm, subject)
    for workload in (WORKLOADS["latency"], _BATCH):
        depths.clear()
        ours, theirs = in_turns(job, *(partial(workload.measure, it, prompts) for it in (adaptive, full)))
        tokens = depths.total()
        notes = {"mean_depth": sum(depths.elements()) / tokens, "at_commonest": max(depths.values()) / tokens}
        yield Row(f"exits, {workload.requests} at once", workload.unit, ours, {"full depth": theirs}, notes)


def _depths(llm: LLM, prompts: list[list[int]], new_tokens: int, threshold: float) -> list[int]:
    """Without the first token's, which comes from the prompt."""
    results = generate_exactly(llm, prompts, new_tokens, exit_threshold=threshold)
    return [depth for result in results for depth in result.outputs[0].exit_depths[1:]]


def _threshold(llm: LLM, prompts: Prompts, mean_depth: float, *, deepens: bool) -> float:
    """`deepens` says whether a higher threshold means more loops."""
    low, high = 0.0, 1.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        depths = _depths(llm, prompts(_PROBE.requests, _PROBE.prompt_tokens), _PROBE.new_tokens, middle)
        low, high = (middle, high) if (sum(depths) / len(depths) < mean_depth) == deepens else (low, middle)
    return (low + high) / 2
