"""Times `LLM(...)` to the first token, in processes of its own, so that nothing is warm but files."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from graphsafe.bench.catalog import Job
from graphsafe.bench.made_up_tokenizer import options_with_tokenizer
from graphsafe.bench.results import Row
from graphsafe.bench.shapes import SHAPES
from graphsafe.bench.subject import Subject
from graphsafe.errors import InputError
from graphsafe.models.looped import Looped

_MOST_SAVED_BYTES = 4 << 30
_CHILD = """
import json, sys, time
started = time.perf_counter()
from graphsafe import LLM, SamplingParams
imported = time.perf_counter()
llm = LLM(**json.loads(sys.argv[1]))
next(llm.stream([0] * min(128, llm.max_model_len - 1), SamplingParams(temperature=0, ignore_eos=True)))
print(json.dumps([imported - started, time.perf_counter() - imported]))
"""


def starts(subject: Subject, job: Job) -> Iterator[Row]:
    """The first start fills the cache that the later ones use, and is their warm-up."""
    subject.release()
    options = _as_on_disk(subject)
    notes = {"weights": "drawn" if "load_format" in options else "read"}
    with tempfile.TemporaryDirectory() as cache:
        _, first = _in_fresh_process(options, cache)
        yield Row("first start, empty Triton cache", "s", first, notes={**notes, "runs": 1})
        runs = [_in_fresh_process(options, cache) for _ in range(job.repeats)]
    imports, later = map(statistics.median, zip(*runs, strict=True))
    yield Row("later start", "s", later, notes=notes)
    yield Row("imports before it", "s", imports)


def _as_on_disk(subject: Subject) -> dict[str, Any]:
    """A real start reads a tokenizer and weights, so a shape gets both, unless they are large."""
    options = options_with_tokenizer(subject)
    model, weights = subject.outline
    if subject.name in SHAPES and weights.nbytes <= _MOST_SAVED_BYTES and not isinstance(model, Looped):
        from graphsafe.bench.peer import model_of  # Its imports take seconds.

        model_of(subject).save_pretrained(Path(options["model"]))
        subject.release()
        del options["load_format"]
    return options


def _in_fresh_process(options: dict[str, Any], triton_cache: str) -> list[float]:
    """The seconds that the imports take, and those from there to the first token."""
    command = [sys.executable, "-c", _CHILD, json.dumps(options)]
    environment = {**os.environ, "TRITON_CACHE_DIR": triton_cache}
    finished = subprocess.run(command, capture_output=True, text=True, env=environment)
    if finished.returncode:
        cause = finished.stderr.strip().rpartition("\n")[2]
        raise InputError(f"the process that times the start failed: {cause}")
    return json.loads(finished.stdout.splitlines()[-1])
