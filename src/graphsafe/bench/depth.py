"""What a looped model gains from early exits, at a threshold that is chosen to give a set mean depth."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

from graphsafe.bench.comparison import Comparison, in_turns
from graphsafe.bench.suite import generate_greedily
from graphsafe.bench.workloads import WORKLOADS, Prompts, Workload, random_prompts
from graphsafe.engine.llm import LLM
from graphsafe.errors import InputError
from graphsafe.models.checkpoint import Checkpoint

_MEAN_SHARE = 2.5 / 4  # Of the full depth.
_BISECTIONS = 8
_BATCH = Workload("tokens/s", requests=32, prompt_tokens=128, new_tokens=128)
_PROBE = Workload("tokens/s", requests=32, prompt_tokens=16, new_tokens=24)


def measure(options: dict[str, Any], repeats: int) -> Iterator[Comparison]:
    checkpoint = Checkpoint(options["model"])
    if not (loops := getattr(checkpoint.config, "loops", 0)):
        raise InputError(f"the depth workload needs a looped model, and {checkpoint.family} is not")
    prompts, depths = random_prompts(checkpoint.config.vocab_size), Counter[int]()
    with LLM(**options) as llm:
        WORKLOADS["latency"].require_context("depth", llm.max_model_len)
        threshold = _threshold(llm, prompts, _MEAN_SHARE * loops, deepens=checkpoint.family == "ouro")

        def adaptive(batch: list[list[int]], new_tokens: int) -> None:
            depths.update(_depths(llm, batch, new_tokens, threshold))

        full = partial(generate_greedily, llm, min_loops=loops)
        for workload in (WORKLOADS["latency"], _BATCH):
            depths.clear()
            ours, theirs = in_turns(
                repeats, *(partial(workload.measure, it, prompts) for it in (adaptive, full))
            )
            label, tokens = f"exits, {workload.requests} at once", depths.total()
            yield Comparison(label, workload.unit, ours, "full depth", theirs)
            yield Comparison(label, "loops", sum(depths.elements()) / tokens, "full depth", loops)
            yield Comparison(label, "commonest", max(depths.values()), "all tokens", tokens)


def _depths(llm: LLM, prompts: list[list[int]], new_tokens: int, threshold: float) -> list[int]:
    """Without the first token's, which comes from the prompt."""
    results = generate_greedily(llm, prompts, new_tokens, exit_threshold=threshold)
    return [depth for result in results for depth in result.outputs[0].exit_depths[1:]]


def _threshold(llm: LLM, prompts: Prompts, mean_depth: float, *, deepens: bool) -> float:
    """`deepens` says whether a higher threshold means more loops."""
    low, high = 0.0, 1.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        depths = _depths(llm, prompts(_PROBE.requests, _PROBE.prompt_tokens), _PROBE.new_tokens, middle)
        low, high = (middle, high) if (sum(depths) / len(depths) < mean_depth) == deepens else (low, middle)
    return (low + high) / 2
