"""Runs jobs on a model, and keeps what one job has loaded for the next."""

from __future__ import annotations

import gc
import json
import pkgutil
import tempfile
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch

from graphsafe.bench import floor
from graphsafe.bench.catalog import Job
from graphsafe.bench.results import Result, Row
from graphsafe.bench.shapes import SHAPES
from graphsafe.bench.workloads import Prompts, Workload, random_prompts
from graphsafe.engine import placement
from graphsafe.engine.llm import LLM
from graphsafe.engine.settings import GRAPH_MODES
from graphsafe.errors import InputError, require_choice
from graphsafe.models.checkpoint import Built, Checkpoint
from graphsafe.models.looped import Looped

Held = TypeVar("Held")


class Setup:
    """What all jobs of a command have in common."""

    def __init__(self, device: str, dtype: str, graphs: str, drafts: Any, *, compiles: bool) -> None:
        self.device = placement.choose_device(device)
        require_choice("--graphs", graphs, GRAPH_MODES)
        self.on_gpu, self.drafts, self.compiles = self.device.type == "cuda", drafts, compiles
        self.dtype = placement.named_dtype(dtype) or (torch.bfloat16 if self.on_gpu else torch.float32)
        self.conditions: dict[str, Any] = {
            "device": (
                torch.cuda.get_device_name(self.device)
                if self.on_gpu
                else f"CPU, {torch.get_num_threads()} threads"
            ),
            "dtype": str(self.dtype).removeprefix("torch."),
            "graphs": graphs,
            "torch": str(torch.__version__),
        }

    @cached_property
    def bandwidth(self) -> float:
        return floor.bandwidth(self.device)

    def random(self, *shape: int) -> torch.Tensor:
        return torch.rand(shape, device=self.device, dtype=self.dtype)

    def require_gpu_memory(self, job: Job) -> None:
        if not self.on_gpu:
            raise InputError(f"{job.workload} counts a GPU's memory, so it needs one")

    def run(self, jobs: Mapping[str, list[Job]]) -> Iterator[Result]:
        """A job that its model does not suit is reported at the end, and costs the others nothing."""
        refusals: list[str] = []
        for model, its_jobs in jobs.items():
            with closing(Subject(self, model)) as subject:
                for job in its_jobs:
                    if job.rival and job.workload not in subject.measured:
                        continue
                    about: dict[str, Any] = {"model": model, "workload": job.workload, "repeats": job.repeats}
                    try:
                        for row in pkgutil.resolve_name(f"{__package__}.{job.runner}")(subject, job):
                            yield Result(**vars(row), **about, **self.conditions)
                    except InputError as error:
                        refusals.append(str(error))
        if refusals:
            raise InputError("; ".join(dict.fromkeys(refusals)))


class Subject:
    """A shape, a hub name or a folder. Nothing is read or loaded until a job asks."""

    def __init__(self, setup: Setup, name: str) -> None:
        self.setup, self.name = setup, name
        self.measured: dict[str, Row] = {}  # On the default engine, by workload.
        self._folders, self._loaded = ExitStack(), ExitStack()
        self._held: dict[Hashable, Any] = {}

    @cached_property
    def options(self) -> dict[str, Any]:
        """For `LLM`."""
        return self.new_options(self.name)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.options["model"])

    @cached_property
    def outline(self) -> Built:
        return self.checkpoint.outline(self.setup.dtype)

    @cached_property
    def prompts(self) -> Prompts:
        """One source for all jobs, or a later one would find its prompts in the prefix cache."""
        return random_prompts(self.checkpoint.config.vocab_size)

    @cached_property
    def full_depth(self) -> dict[str, Any]:
        """For `SamplingParams`, since a looped model's config may make early exits the default."""
        model = self.outline.model
        return {"min_loops": model.loops} if isinstance(model, Looped) else {}

    def require_context(self, job: Job, workload: Workload) -> None:
        needed, context = workload.prompt_tokens + workload.new_tokens, self.outline.model.context_length
        if needed > context:
            label = f"{self.name} {job.workload}"
            raise InputError(f"{label} needs a context of {needed}, and the model has {context}")

    def new_options(self, name: str) -> dict[str, Any]:
        """A shape gets a folder of its own each time, to which the caller may add."""
        options = {"model": name, "device": str(self.setup.device)}
        options |= {key: self.setup.conditions[key] for key in ("dtype", "graphs")}
        if name in SHAPES:
            folder = self._folders.enter_context(tempfile.TemporaryDirectory())
            Path(folder, "config.json").write_text(json.dumps(SHAPES[name]))
            options |= {"model": folder, "load_format": "dummy"}
        return options

    def engine(self, **options: Any) -> LLM:
        return self.hold(("engine", *options.items()), lambda: LLM(**self.options, **options))

    def hold(self, key: Hashable, load: Callable[[], AbstractContextManager[Held]]) -> Held:
        """One thing at a time, since a large model fits only once."""
        if key not in self._held:
            self.release()
            self._held[key] = self._loaded.enter_context(load())
        return self._held[key]

    def release(self) -> None:
        self._loaded.close()
        self._held.clear()
        if self.setup.on_gpu and torch.cuda.memory_reserved(self.setup.device):
            gc.collect()  # Weights in a reference cycle would crowd out the next load.
            torch.cuda.empty_cache()

    def close(self) -> None:
        with self._folders:
            self.release()
