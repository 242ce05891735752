"""Times `LLM(...)` to the first token. It runs as a process of its own, so that nothing is warm but files."""

import json
import subprocess
import sys
import time
from typing import Any

from graphsafe.errors import InputError


def in_fresh_process(options: dict[str, Any]) -> dict[str, float]:
    command = [sys.executable, "-m", __name__, json.dumps(options)]
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        cause = finished.stderr.strip().rpartition("\n")[2]
        raise InputError(f"the process that times the start failed: {cause}")
    return json.loads(finished.stdout.splitlines()[-1])


def _measure(options: dict[str, Any]) -> dict[str, float]:
    started = time.perf_counter()
    from graphsafe.engine.llm import LLM
    from graphsafe.engine.params import SamplingParams

    imported = time.perf_counter()
    llm = LLM(**options)
    next(llm.stream([0] * min(128, llm.max_model_len - 1), SamplingParams(temperature=0, ignore_eos=True)))
    answered, stats = time.perf_counter(), llm.stats()
    return {
        "import": imported - started,
        "startup": answered - imported,
        "replayed_share": stats.replayed_steps / stats.steps,
        "graph_bytes": stats.graphs.bytes,
    }


if __name__ == "__main__":
    print(json.dumps(_measure(json.loads(sys.argv[1]))))
