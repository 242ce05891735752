"""The table of workloads, and which of them a command runs on which models. It imports nothing heavy."""

from collections.abc import Sequence
from difflib import get_close_matches
from os.path import exists
from typing import NamedTuple

from graphsafe.bench.shapes import SHAPES
from graphsafe.bench.workloads import WORKLOADS
from graphsafe.errors import InputError, require_choice

_SMALLEST, _LLAMA = ("smollm2-135m",), ("llama-3.2-1b",)
_LOOPED = "ouro-1.4b", "huginn-3.5b"
_UNLOOPED = tuple(name for name in SHAPES if name not in _LOOPED)
PROGRAMS = "inception", "qwen3-0.6b", "llama-3.2-1b", "whisper", "bert", "resnet", "small", "deep"


class Entry(NamedTuple):
    runner: str  # "module:function" in this package. It takes a Subject and a Job, and yields Rows.
    models: tuple[str, ...] = ()  # The default ones; none if it takes no model.
    repeats: int = 3
    shrinks: bool = True  # Whether a CPU takes the smallest shape instead.


# In the order that they run, with those that share the default engine first.
CATALOG = {
    "latency": Entry("generation:alone", _UNLOOPED),
    "throughput": Entry("generation:alone", _UNLOOPED),
    "prefill": Entry("generation:alone", _UNLOOPED, repeats=21),  # It is short, and so noisy.
    "eight": Entry("generation:alone", _LOOPED),
    "long": Entry("generation:alone", ("llama-3.2-1b", "qwen3-0.6b")),
    "sampling": Entry("decoding:sampling", _LLAMA),
    "rows": Entry("decoding:rows", _LLAMA),
    "depth": Entry("depth:exits", ("ouro-1.4b",), shrinks=False),
    "verify": Entry("speculation:step_costs", _LLAMA),
    "acceptance": Entry("speculation:acceptance", ("HuggingFaceTB/SmolLM2-135M-Instruct",), shrinks=False),
    "branches": Entry("serving:branches", _LLAMA),
    "soak": Entry("serving:soak_server", _LLAMA, repeats=1),  # Before http: it reads the server's counters.
    "http": Entry("serving:over_http", _LLAMA),
    "cpu-moe": Entry("host_experts:halves", ("qwen3-30b-a3b",), repeats=1, shrinks=False),
    "graph-memory": Entry("generation:graph_memory", ("llama-3.2-1b", "qwen3-8b", "granite-4.0-h-tiny"), 1),
    "startup": Entry("startup:starts", _LLAMA),
    "scheduling": Entry("scheduling:tenfold"),
    "call": Entry("runtime:call"),
    "bert": Entry("runtime:bert"),
    "guards": Entry("runtime:guards", repeats=21),
    "accelerate": Entry("runtime:generate", _LLAMA),
    "churn": Entry("runtime:churn", repeats=1),
    "streams": Entry("streams:calls", PROGRAMS, shrinks=False),
    "planning": Entry("streams:planning"),
}
# Other ways to run the plain workloads. Each comes after the default engine, as a large model fits only once.
RIVALS = {
    "deterministic": Entry("generation:rival", ("llama-3.2-1b", "qwen3-30b-a3b", "ouro-1.4b")),
    "one-stream": Entry(
        "generation:rival", ("falcon-h1-0.5b", "granite-4.0-h-tiny", *_SMALLEST, "qwen3-0.6b")
    ),
    "transformers": Entry("generation:rival", _LLAMA),
}


class Job(NamedTuple):
    workload: str
    repeats: int
    rival: str = ""

    @property
    def runner(self) -> str:
        return (RIVALS[self.rival] if self.rival else CATALOG[self.workload]).runner


def check_choices(models: Sequence[str], workloads: Sequence[str], rivals: Sequence[str]) -> None:
    entries = [CATALOG[require_choice("--workload", name, CATALOG)] for name in workloads]
    for rival in rivals:
        require_choice("--against", rival, RIVALS)
    for model in models:
        if "/" not in model and not exists(model) and get_close_matches(model.lower(), SHAPES, cutoff=0.8):
            require_choice("a shape", model, SHAPES)  # The Hub's answer to a slip would be no help.
    if rivals and workloads and not WORKLOADS.keys() & workloads:
        raise InputError(f"--against needs one of the workloads {', '.join(WORKLOADS)}")
    if models and entries and not any(entry.models for entry in entries):
        raise InputError(f"{workloads[0]} takes no model")


def jobs_by_model(
    models: Sequence[str],
    workloads: Sequence[str],
    rivals: Sequence[str],
    repeats: int | None,
    *,
    on_gpu: bool,
) -> dict[str, list[Job]]:
    """Workloads that take no model are under the empty name."""

    def models_of(entry: Entry) -> Sequence[str]:
        return models or (entry.models if on_gpu or not entry.shrinks else _SMALLEST)

    workloads = workloads or ("latency", "throughput", "prefill")[: 3 if on_gpu else 1]
    own = [Job(name, repeats or entry.repeats) for name, entry in CATALOG.items() if name in workloads]
    pairs = []
    for job in own:
        entries = [RIVALS[it] for it in rivals if job.workload in WORKLOADS] or [CATALOG[job.workload]]
        pairs += [(model, job) for entry in entries for model in (models_of(entry) if entry.models else [""])]
    for rival in rivals:
        plain = [job._replace(rival=rival) for job in own if job.workload in WORKLOADS]
        pairs += [(model, job) for job in plain for model in models_of(RIVALS[rival])]
    jobs: dict[str, list[Job]] = {}
    for model, job in dict.fromkeys(pairs):
        jobs.setdefault(model, []).append(job)
    return jobs
