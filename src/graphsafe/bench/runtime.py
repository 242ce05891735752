"""What `graphed` and `accelerate` cost, beside eager calls, a bare graph and torch.compile."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers

from graphsafe.bench.catalog import Job
from graphsafe.bench.peer import generate_with, model_of
from graphsafe.bench.results import Row
from graphsafe.bench.subject import Subject
from graphsafe.bench.timing import in_turns
from graphsafe.bench.workloads import WORKLOADS
from graphsafe.hf import accelerate
from graphsafe.runtime import GraphStats, graphed

Function = Callable[[torch.Tensor], Any]
_SECONDS_A_RUN, _TRIAL_CALLS = 0.2, 10
_FIRST_CALLS = 3  # torch.compile's third call is its first replay. Ours is the second.
_CHURN_CALLS, _CHURN_SHAPES, _CHURN_GRAPHS = 10_000, 500, 16


@torch.no_grad()
def call(subject: Subject, job: Job) -> list[Row]:
    x = subject.setup.random(1024)
    return _compare("x * 2 + 1", lambda x: x * 2 + 1, x, job, compiles=subject.setup.compiles)[:1]


@torch.no_grad()
def bert(subject: Subject, job: Job) -> list[Row]:
    with subject.setup.device:
        model = transformers.BertModel(transformers.BertConfig()).to(subject.setup.dtype).eval()
        ids = torch.randint(30_000, (1, 64))
    return _compare("BERT-base", model, ids, job, compiles=subject.setup.compiles)


@torch.no_grad()
def guards(subject: Subject, job: Job) -> list[Row]:
    """The check of a model's modules, weights and classes, with next to no work beside it."""
    with subject.setup.device:
        model = transformers.BertModel(transformers.BertConfig(hidden_size=12, intermediate_size=12)).eval()
    x = subject.setup.random(1)
    steps = [graphed(lambda x: x + model.training, frozen=it, strict=True) for it in (False, True)]
    timers = [partial(seconds_a_call, partial(step, x), x.device, most_calls=500) for step in steps]
    guarded, frozen = in_turns(job, *timers)
    return [Row("the guards of BERT-base", "us", (guarded - frozen) * 1e6, {})]


@torch.no_grad()
def generate(subject: Subject, job: Job) -> list[Row]:
    subject.require_context(job, WORKLOADS["latency"])
    subject.release()
    model, workload, each_token, first = model_of(subject), WORKLOADS["latency"], {}, {}
    length = workload.prompt_tokens + workload.new_tokens

    def measure(contender: str, job: Job, **options: Any) -> None:
        run, started = generate_with(model, **options), time.perf_counter()
        run(subject.prompts(1, workload.prompt_tokens), workload.new_tokens)
        first[contender] = time.perf_counter() - started
        (each_token[contender],) = in_turns(job, partial(workload.measure, run, subject.prompts), warm_ups=0)

    accelerate(model, strict=True)
    measure("graphsafe", job)
    _require_replays(model.graphsafe.stats())
    model.graphsafe.remove()
    measure("eager", job._replace(repeats=1))
    if subject.setup.on_gpu:
        each_token["bare graph"] = _bare_decode_step(model, length, job.repeats) * 1e3
        if subject.setup.compiles:
            measure("torch.compile", job, cache_implementation="static", max_cache_len=length)
    return [_row("generate", "ms/token", each_token), _row("the first generate", "s", first)]


@torch.no_grad()
def churn(subject: Subject, job: Job) -> Iterator[Row]:
    """Whether memory stays flat while far more shapes come than there is room for graphs."""
    device, draw, marks = subject.setup.device, random.Random(0), []
    subject.setup.require_gpu_memory(job)
    subject.release()
    weight, inputs = (subject.setup.random(rows, 64) for rows in (64, _CHURN_SHAPES))
    step = graphed(lambda x: (x @ weight).relu(), max_graphs=_CHURN_GRAPHS)
    for _ in range(5):
        for _ in range(_CHURN_CALLS // 5):
            step(inputs[: draw.randint(1, _CHURN_SHAPES)])
        marks.append(torch.cuda.memory_reserved(device) / 2**20)
    yield Row("most reserved", "MiB", max(marks), {"least": min(marks)}, {"captures": step.stats().captures})


def _row(figure: str, unit: str, by_contender: dict[str, float]) -> Row:
    return Row(figure, unit, by_contender.pop("graphsafe"), by_contender)


def _compare(name: str, function: Function, x: torch.Tensor, job: Job, *, compiles: bool) -> list[Row]:
    queued, waited, first = dict[str, float](), dict[str, float](), dict[str, float]()
    expected = _first_tensor(function(x))  # This also loads the device's libraries, for everyone.
    makers: dict[str, Callable[[], Function]] = {
        "graphsafe": lambda: graphed(function, strict=True),
        "eager": lambda: function,
    }
    if x.is_cuda:
        makers["bare graph"] = lambda: _bare_graph(function, x)
    if compiles:
        makers["torch.compile"] = lambda: torch.compile(function, mode="reduce-overhead")
    for contender, make in makers.items():
        started = time.perf_counter()
        run = make()
        for _ in range(_FIRST_CALLS):
            found = _first_tensor(run(x))
        wait_for(x.device)
        first[contender] = time.perf_counter() - started
        if not (found.float() - expected).norm() <= 0.05 * expected.float().norm():
            raise RuntimeError(f"{contender} gives a wrong result for {name}")
        for values, waits in ((queued, False), (waited, True)):
            times = (seconds_a_call(partial(run, x), x.device, waits=waits) for _ in range(job.repeats))
            values[contender] = statistics.median(times) * 1e6
    return [
        _row(f"{name}, back to back", "us", queued),
        _row(f"{name}, synchronised", "us", waited),
        _row(f"{name}, first 3 calls", "s", first),
    ]


def _bare_decode_step(model: Any, length: int, repeats: int) -> float:
    """The step alone, on a static cache, with none of `generate` round it."""
    cache = transformers.StaticCache(model.config, length)
    token = torch.ones(1, 1, dtype=torch.long, device=model.device)
    model(token, past_key_values=cache)
    replay, times = _bare_graph(lambda token: model(token, past_key_values=cache).logits, token), []
    for _ in range(repeats):
        cache.reset()
        wait_for(model.device)
        started = time.perf_counter()
        for _ in range(length // 2):
            replay(token)
        wait_for(model.device)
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
