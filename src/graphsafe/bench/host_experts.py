"""What a step with `cpu_moe` costs, against its two halves when each runs alone."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from graphsafe.bench.comparison import Comparison
from graphsafe.bench.suite import generate_greedily, require_finite_logits
from graphsafe.bench.workloads import WORKLOADS, random_prompts
from graphsafe.engine.llm import LLM
from graphsafe.layers.experts import HostExperts

_RECORDED_STEPS = 64
_Call = tuple[HostExperts, list[Tensor]]


def measure(options: dict[str, Any], repeats: int) -> Iterator[Comparison]:
    latency, prefill = WORKLOADS["latency"], WORKLOADS["prefill"]
    with LLM(**options, cpu_moe=True) as llm:
        prefill.require_context("cpu-moe", llm.max_model_len)
        executor = llm._scope().driver.loop.runner.executor
        prompts, generate = random_prompts(executor.step.model.vocab_size), partial(generate_greedily, llm)
        calls = _record_decoding(llm, prompts(1, latency.prompt_tokens))
        before = llm.stats()
        runs = [(latency.measure(generate, prompts), _host_alone(calls)) for _ in range(repeats)]
        (step, host), after = map(statistics.median, zip(*runs, strict=True)), llm.stats()
        memory = _gpu_memory_in_use(llm.device)

        executor.free_graphs()  # Without its sections, a step is one graph that never waits for the host.
        with mock.patch.object(HostExperts, "visit_host", lambda *_: None):
            rest = statistics.median([latency.measure(generate, prompts) for _ in range(repeats + 1)][1:])
        executor.free_graphs()
        yield Comparison("step", "ms", step, "both, apart", host + rest)
        yield Comparison("experts alone", "ms", host, "the rest", rest)
        replays = after.replayed_steps - before.replayed_steps
        yield Comparison("replays", "steps", replays, "all", after.steps - before.steps)
        used = {(id(layer), expert) for layer, (_, experts, _) in calls for expert in experts[0].tolist()}
        a_layer = len(used) * _RECORDED_STEPS / len(calls)
        yield Comparison("experts used", "a layer", a_layer, "all", len(calls[0][0].loads))

        require_finite_logits(llm, prompts(1, latency.prompt_tokens))
        first_token = statistics.median([prefill.measure(generate, prompts) for _ in range(repeats + 1)][1:])
        yield Comparison("prefill", "ms", first_token, "a step", step)
        if llm.device.type == "cuda":
            total = torch.cuda.mem_get_info(llm.device)[1]
            most = max(memory, _gpu_memory_in_use(llm.device))
            yield Comparison("GPU memory in use", "GB", most / 1e9, "all", total / 1e9)


def _gpu_memory_in_use(device: torch.device) -> int:
    """By the driver's count, so with the context and all that torch has reserved."""
    free, total = torch.cuda.mem_get_info(device) if device.type == "cuda" else (0, 0)
    return total - free


def _record_decoding(llm: LLM, prompt: list[list[int]]) -> list[_Call]:
    """What each layer's experts are given in real steps. This is also the warm-up."""
    calls: list[_Call] = []
    compute = HostExperts.compute

    def record(layer: HostExperts, *given: Tensor) -> Tensor:
        calls.append((layer, [it.clone() for it in given]))
        return compute(layer, *given)

    generate_greedily(llm, prompt, 4)  # Once the graphs exist, every call is a real one.
    with mock.patch.object(HostExperts, "compute", record):
        generate_greedily(llm, prompt, _RECORDED_STEPS + 1)
    return calls[-_RECORDED_STEPS * len(llm.expert_loads()) :]


def _host_alone(calls: list[_Call]) -> float:
    started = time.perf_counter()
    with torch.inference_mode():
        for layer, given in calls:
            layer.compute(*given)
    return (time.perf_counter() - started) / _RECORDED_STEPS * 1e3
