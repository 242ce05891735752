"""Runs workloads on a model and, if asked, on transformers beside it."""

from __future__ import annotations

import json
import math
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from graphsafe.bench import floor, startup
from graphsafe.bench.shapes import SHAPES
from graphsafe.bench.workloads import WORKLOADS, random_prompts
from graphsafe.engine import placement
from graphsafe.engine.llm import LLM
from graphsafe.engine.params import SamplingParams
from graphsafe.engine.progress import progress_bar
from graphsafe.errors import InputError
from graphsafe.models.checkpoint import Checkpoint
from graphsafe.models.looped_config import LOOPED_FAMILIES

Run = TypeVar("Run")
_COUNTED_TOKENS = 64


@dataclass(frozen=True)
class Result:
    model: str
    dtype: str
    workload: str
    unit: str
    value: float
    replayed_share: float
    graph_bytes: int
    floor: float | None = None
    transformers: float | None = None
    experts_used: float | None = None  # Distinct ones in a layer, on average.
    experts: int | None = None
    streams: int = 1
    serial: float | None = None  # The value with streams=1.
    serial_graph_bytes: int | None = None


class Suite:
    def __init__(
        self,
        device: str,
        dtype: str,
        graphs: str,
        repeats: int,
        *,
        with_transformers: bool,
        with_serial: bool,
    ) -> None:
        self.device = placement.choose_device(device)
        self.dtype = placement.named_dtype(dtype) or (
            torch.bfloat16 if self.device.type == "cuda" else torch.float32
        )
        self._dtype_name = str(self.dtype).removeprefix("torch.")
        self._graphs, self._repeats, self._with_transformers = graphs, repeats, with_transformers
        self._with_serial = with_serial

    @cached_property
    def _bandwidth(self) -> float:
        return floor.bandwidth(self.device)

    def describe(self, *, floors: bool = True) -> str:
        on_gpu = self.device.type == "cuda"
        device = (
            torch.cuda.get_device_name(self.device) if on_gpu else f"CPU, {torch.get_num_threads()} threads"
        )
        method = f"median of {self._repeats}"
        if floors:
            method += f"; floors at {self._bandwidth / 1e9:,.0f} GB/s"
        return f"{device}; {self._dtype_name}; torch {torch.__version__}; {method}"

    @contextmanager
    def engine_options(self, name: str) -> Iterator[dict[str, Any]]:
        """For `LLM`. A shape's folder lasts as long as the block."""
        with tempfile.TemporaryDirectory() as scratch:
            options: dict[str, Any] = {"model": name, "graphs": self._graphs}
            options |= {"device": str(self.device), "dtype": self._dtype_name}
            if name in SHAPES:
                Path(scratch, "config.json").write_text(json.dumps(SHAPES[name]))
                options |= {"model": scratch, "load_format": "dummy"}
            yield options

    def run(self, name: str, workloads: Sequence[str]) -> Iterator[Result]:
        with self.engine_options(name) as options:
            if labels := [label for label in workloads if label in WORKLOADS]:
                serial = self._serial(name, options, labels) if self._with_serial else {}
                with LLM(**options) as llm:
                    for result in self._generation(name, llm, options["model"], labels):
                        yield replace(result, **serial.get(result.workload, {}))
            if "startup" in workloads:
                yield from self._startup(name, options)

    def _serial(self, name: str, options: dict[str, Any], labels: list[str]) -> dict[str, dict[str, Any]]:
        """Before the other engine is loaded, since a large model fits only once."""
        with LLM(**options, streams=1) as llm:
            results = [*self._generation(name, llm, options["model"], labels, with_peer=False)]
        return {it.workload: {"serial": it.value, "serial_graph_bytes": it.graph_bytes} for it in results}

    def _generation(
        self, name: str, llm: LLM, folder: str, labels: list[str], *, with_peer: bool = True
    ) -> Iterator[Result]:
        checkpoint = Checkpoint(folder)
        prompts, ours = random_prompts(checkpoint.config.vocab_size), partial(generate_greedily, llm)
        theirs = None
        # transformers runs a looped model only with its remote code.
        if with_peer and self._with_transformers and checkpoint.family not in LOOPED_FAMILIES:
            from graphsafe.bench.peer import transformers_generate  # Its imports take seconds.

            theirs = transformers_generate(checkpoint, self.dtype, self.device, dummy=name in SHAPES)
        for label in labels:
            workload = WORKLOADS[label]
            workload.require_context(f"{name} {label}", llm.max_model_len)
            before = llm.stats()
            value = self._median(f"{name} {label}", partial(workload.measure, ours, prompts))
            after = llm.stats()
            used = _experts_used(llm, prompts(workload.requests, workload.prompt_tokens), workload.new_tokens)
            replayed = (after.replayed_steps - before.replayed_steps) / (after.steps - before.steps)
            require_finite_logits(llm, prompts(workload.requests, workload.prompt_tokens))
            least = peer = None
            if workload.unit == "ms/token":
                least = floor.step_bytes(checkpoint, self.dtype, workload) / self._bandwidth * 1e3
            if theirs:
                peer = self._median(f"transformers {label}", partial(workload.measure, theirs, prompts))
            yield Result(
                name,
                self._dtype_name,
                label,
                workload.unit,
                value,
                replayed,
                after.graphs.bytes,
                least,
                peer,
                *used,
                after.graphs.streams,
            )

    def _startup(self, name: str, options: dict[str, Any]) -> Iterator[Result]:
        runs = self._repeat(f"{name} startup", partial(startup.in_fresh_process, options))
        middle = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        for label in ("import", "startup"):
            yield Result(
                name,
                self._dtype_name,
                label,
                "s",
                middle[label],
                middle["replayed_share"],
                int(middle["graph_bytes"]),
            )

    def _median(self, label: str, run: Callable[[], float]) -> float:
        return statistics.median(self._repeat(label, run))

    def _repeat(self, label: str, run: Callable[[], Run]) -> list[Run]:
        """The first run compiles and captures, and is left out."""
        runs = []
        with progress_bar(label, self._repeats + 1) as show:
            for done in range(1, self._repeats + 2):
                runs.append(run())
                show(done)
        return runs[1:]


def _experts_used(llm: LLM, prompts: list[list[int]], new_tokens: int) -> tuple[float | None, int | None]:
    """Random weights can send every token to the same few experts, which would flatter a batch.

    Counts them for the last tokens that are decoded, or for the prompt if none is, by a run that stops short.
    """

    def loads_of(tokens: int) -> torch.Tensor:
        llm.reset_prefix_cache()
        before = torch.tensor(llm.expert_loads())
        if tokens:
            generate_greedily(llm, prompts, tokens)
        return torch.tensor(llm.expert_loads()) - before

    if not llm.expert_loads():
        return None, None
    short = max(new_tokens - math.ceil(_COUNTED_TOKENS / len(prompts)), 1) if new_tokens > 1 else 0
    used = loads_of(new_tokens) > loads_of(short)
    return used.sum().item() / len(used), used.shape[1]


def require_finite_logits(llm: LLM, prompts: list[list[int]]) -> None:
    results = generate_greedily(llm, prompts, 4, logprobs=0)
    if not all(math.isfinite(result.outputs[0].cumulative_logprob) for result in results):
        raise InputError(
            f"the model gives logits that are not finite in {str(llm.dtype).removeprefix('torch.')}"
        )


def generate_greedily(llm: LLM, prompts: list[list[int]], new_tokens: int, **options: Any) -> Any:
    params = SamplingParams(
        temperature=0, repetition_penalty=1, ignore_eos=True, max_tokens=new_tokens, **options
    )
    return llm.generate(prompts, params, use_tqdm=False)
