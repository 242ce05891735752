"""The plain workloads: on the default engine, and then on its rivals."""

import math
import time
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from graphsafe.bench import floor
from graphsafe.bench.catalog import Job
from graphsafe.bench.results import Row
from graphsafe.bench.subject import Subject
from graphsafe.bench.timing import in_turns
from graphsafe.bench.workloads import WORKLOADS, Generate
from graphsafe.engine.llm import LLM
from graphsafe.engine.params import SamplingParams
from graphsafe.errors import InputError
from graphsafe.models.looped import Looped

_COUNTED_TOKENS = 64
_RIVAL_OPTIONS: dict[str, dict[str, Any]] = {
    "deterministic": {"deterministic": True},
    "one-stream": {"streams": 1},
}


def alone(subject: Subject, job: Job) -> Iterator[Row]:
    llm, workload, against = subject.engine(), WORKLOADS[job.workload], {}
    value, notes = _measure(llm, subject, job)
    if llm.expert_loads():
        prompts = subject.prompts(workload.requests, workload.prompt_tokens)
        notes |= _experts_used(llm, prompts, workload.new_tokens)
    if workload.unit == "ms/token":
        least = floor.step_bytes(subject.checkpoint, subject.setup.dtype, workload)
        against["floor"] = least / subject.setup.bandwidth * 1e3
        notes["floor_gb_s"] = round(subject.setup.bandwidth / 1e9)
    subject.measured[job.workload] = Row(job.workload, workload.unit, value, against, notes)
    yield subject.measured[job.workload]


def rival(subject: Subject, job: Job) -> Iterator[Row]:
    workload, default = WORKLOADS[job.workload], subject.measured[job.workload].value
    if job.rival in _RIVAL_OPTIONS:
        value, notes = _measure(subject.engine(**_RIVAL_OPTIONS[job.rival]), subject, job)
    elif isinstance(subject.outline.model, Looped):  # transformers runs one only with its remote code.
        return
    else:
        from graphsafe.bench import peer  # Its imports take seconds.

        model = subject.hold(job.rival, lambda: nullcontext(peer.model_of(subject)))
        generate = torch.inference_mode()(peer.generate_with(model))
        (value,), notes = in_turns(job, partial(workload.measure, generate, subject.prompts), warm_ups=1), {}
    yield Row(f"{job.workload}, {job.rival}", workload.unit, value, {"default": default}, notes)


def graph_memory(subject: Subject, job: Job) -> Iterator[Row]:
    """On a new engine, as a server does it: the largest graph comes first, and the rest fit in its memory."""
    subject.setup.require_gpu_memory(job)
    subject.release()
    llm, started = subject.engine(), time.perf_counter()
    llm.prepare()
    seconds, graphs = time.perf_counter() - started, llm.stats().graphs
    yield Row("all graphs", "MiB", graphs.bytes / 2**20, notes={"graphs": graphs.graphs, "seconds": seconds})


def _measure(llm: LLM, subject: Subject, job: Job) -> tuple[float, dict[str, Any]]:
    workload, before = WORKLOADS[job.workload], llm.stats()
    subject.require_context(job, workload)
    run = partial(workload.measure, at_full_depth(llm, subject), subject.prompts)
    (value,), after = in_turns(job, run, warm_ups=1), llm.stats()
    require_finite_logits(llm, subject.prompts(workload.requests, workload.prompt_tokens))
    return value, {
        "replayed": (after.replayed_steps - before.replayed_steps) / (after.steps - before.steps),
        "graph_mib": round(after.graphs.bytes / 2**20),
        "streams": after.graphs.streams,
    }


def _experts_used(llm: LLM, prompts: list[list[int]], new_tokens: int) -> dict[str, float]:
    """Random weights can send every token to the same few experts, which would flatter a batch.

    Counts them for the last tokens that are decoded, or for the prompt if none is, by a run that stops short.
    """

    def loads_of(tokens: int) -> torch.Tensor:
        llm.reset_prefix_cache()
        before = torch.tensor(llm.expert_loads())
        if tokens:
            generate_exactly(llm, prompts, tokens)
        return torch.tensor(llm.expert_loads()) - before

    short = max(new_tokens - math.ceil(_COUNTED_TOKENS / len(prompts)), 1) if new_tokens > 1 else 0
    used = loads_of(new_tokens) > loads_of(short)
    return {"experts_used": used.sum().item() / len(used), "experts": used.shape[1]}


def require_finite_logits(llm: LLM, prompts: list[list[int]]) -> None:
    results = generate_exactly(llm, prompts, 4, logprobs=0)
    if not all(math.isfinite(result.outputs[0].cumulative_logprob) for result in results):
        raise InputError(
            f"the model gives logits that are not finite in {str(llm.dtype).removeprefix('torch.')}"
        )


def at_full_depth(llm: LLM, subject: Subject, **options: Any) -> Generate:
    return partial(generate_exactly, llm, **subject.full_depth, **options)


def generate_exactly(llm: LLM, prompts: list[list[int]], new_tokens: int, **options: Any) -> Any:
    """Greedily unless `options` say otherwise, whatever the checkpoint's defaults are."""
    options = {"temperature": 0, "repetition_penalty": 1} | options
    params = SamplingParams(ignore_eos=True, max_tokens=new_tokens, **options)
    return llm.generate(prompts, params, use_tqdm=False)
