"""What `graphed` and `accelerate` cost, beside eager calls, a bare graph and torch.compile."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import transformers

from graphsafe.bench.peer import generate_with, random_model
from graphsafe.bench.shapes import SHAPES
from graphsafe.bench.workloads import WORKLOADS, random_prompts
from graphsafe.hf import accelerate
from graphsafe.runtime import GraphStats, graphed

Function = Callable[[torch.Tensor], Any]
_SECONDS_A_RUN, _TRIAL_CALLS = 0.2, 10
_FIRST_CALLS = 3  # torch.compile's third call is its first replay. Ours is the second.


@dataclass
class Row:
    workload: str
    unit: str
    values: dict[str, float] = field(default_factory=dict)  # By contender.


class RuntimeSuite:
    def __init__(self, device: torch.device, dtype: torch.dtype, repeats: int, *, with_compile: bool) -> None:
        self._device, self._dtype, self._repeats, self._with_compile = device, dtype, repeats, with_compile

    def run(self, case: str) -> Iterator[Row]:
        with torch.no_grad():
            yield from {"call": self._call, "bert": self._bert, "generate": self._generate}[case]()

    def _call(self) -> list[Row]:
        x = torch.randn(1024, device=self._device)
        return self._compare("x * 2 + 1", lambda x: x * 2 + 1, x)[:1]

    def _bert(self) -> list[Row]:
        with self._device:
            model = transformers.BertModel(transformers.BertConfig()).to(self._dtype).eval()
        return self._compare("BERT-base", model, torch.randint(30_000, (1, 64), device=self._device))

    def _compare(self, name: str, function: Function, x: torch.Tensor) -> list[Row]:
        rows = [
            Row(f"{name}, back to back", "us"),
            Row(f"{name}, synchronised", "us"),
            Row(f"{name}, first 3 calls", "s"),
        ]
        expected = _first_tensor(function(x))  # This also loads the device's libraries, for everyone.
        makers: dict[str, Callable[[], Function]] = {
            "graphsafe": lambda: graphed(function, strict=True),
            "eager": lambda: function,
        }
        if self._device.type == "cuda":
            makers["bare graph"] = lambda: _bare_graph(function, x)
        if self._with_compile:
            makers["torch.compile"] = lambda: torch.compile(function, mode="reduce-overhead")
        for contender, make in makers.items():
            started = time.perf_counter()
            run = make()
            for _ in range(_FIRST_CALLS):
                found = _first_tensor(run(x))
            wait_for(self._device)
            rows[2].values[contender] = time.perf_counter() - started
            if not (found.float() - expected).norm() <= 0.05 * expected.float().norm():
                raise RuntimeError(f"{contender} gives a wrong result for {name}")
            for row, waits in zip(rows, (False, True), strict=False):
                times = (
                    seconds_a_call(partial(run, x), self._device, waits=waits) for _ in range(self._repeats)
                )
                row.values[contender] = statistics.median(times) * 1e6
        return rows

    def _generate(self) -> list[Row]:
        name, workload = (
            "llama-3.2-1b" if self._device.type == "cuda" else "smollm2-135m",
            WORKLOADS["latency"],
        )
        config = transformers.AutoConfig.for_model(**SHAPES[name])
        model = random_model(config, self._dtype, self._device)
        rows, prompts = (
            [Row(f"{name} generate", "ms/token"), Row(f"{name} first generate", "s")],
            random_prompts(config.vocab_size),
        )

        def measure(contender: str, repeats: int, **options: Any) -> None:
            generate, started = generate_with(model, **options), time.perf_counter()
            generate(prompts(1, workload.prompt_tokens), workload.new_tokens)
            rows[1].values[contender] = time.perf_counter() - started
            rows[0].values[contender] = statistics.median(
                workload.measure(generate, prompts) for _ in range(repeats)
            )

        accelerate(model, strict=True)
        measure("graphsafe", self._repeats)
        _require_replays(model.graphsafe.stats())
        model.graphsafe.remove()
        measure("eager", 1)
        if self._device.type == "cuda":
            rows[0].values["bare graph"] = (
                self._bare_decode_step(model, workload.prompt_tokens + workload.new_tokens) * 1e3
            )
            if self._with_compile:
                measure(
                    "torch.compile",
                    self._repeats,
                    cache_implementation="static",
                    max_cache_len=workload.prompt_tokens + workload.new_tokens,
                )
        return rows

    def _bare_decode_step(self, model: Any, length: int) -> float:
        """The step alone, on a static cache, with none of `generate` round it."""
        cache, token = (
            transformers.StaticCache(model.config, length),
            torch.ones(1, 1, dtype=torch.long, device=self._device),
        )
        model(token, past_key_values=cache)
        replay, times = _bare_graph(lambda token: model(token, past_key_values=cache).logits, token), []
        for _ in range(self._repeats):
            cache.reset()
            wait_for(self._device)
            started = time.perf_counter()
            for _ in range(length // 2):
                replay(token)
            wait_for(self._device)
            times.append((time.perf_counter() - started) / (length // 2))
        return statistics.median(times)


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def seconds_a_call(
    run: Callable[[], object], device: torch.device, *, waits: bool = False, most_calls: int = 1 << 30
) -> float:
    def timed(calls: int) -> float:
        wait_for(device)
        started = time.perf_counter()
        for _ in range(calls):
            run()
            if waits:
                wait_for(device)
        wait_for(device)
        return (time.perf_counter() - started) / calls

    return timed(max(1, min(int(_SECONDS_A_RUN / timed(_TRIAL_CALLS)), most_calls - _TRIAL_CALLS)))


def _bare_graph(function: Function, x: torch.Tensor) -> Function:
    """The launch alone: no copy in or out, and no guard."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(x)

    def replay(_: torch.Tensor) -> Any:
        graph.replay()
        return result

    return replay


def _first_tensor(result: Any) -> torch.Tensor:
    return result if isinstance(result, torch.Tensor) else result[0]


def _require_replays(stats: GraphStats) -> None:
    if stats.replays < 0.9 * stats.calls or not stats.calls:
        raise RuntimeError(f"only {stats.replays} of {stats.calls} decode steps were replays")
