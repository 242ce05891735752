"""What a step with drafts costs, which any weights show, and how many drafts stand, which needs real ones."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from graphsafe.bench.catalog import Job
from graphsafe.bench.generation import at_full_depth
from graphsafe.bench.results import Row
from graphsafe.bench.shapes import SHAPES
from graphsafe.bench.subject import Subject
from graphsafe.bench.timing import in_turns
from graphsafe.bench.workloads import WORKLOADS
from graphsafe.engine.llm import LLM
from graphsafe.engine.params import SamplingParams
from graphsafe.engine.speculative_config import SpeculativeConfig
from graphsafe.errors import InputError

_PASSAGE = (
    "The ferry leaves the north pier at seven each morning, unless fog hides the channel markers. Passengers "
    "with bicycles board first and wait on the lower deck. The crossing takes forty minutes in calm weather, "
    "and the kiosk sells tea, bread and the island newspaper. In winter the last boat returns at four, so "
    "walkers who visit the lighthouse should turn back by two. Tickets are checked on arrival, not on board."
)
_CODE = """def summarize(rows):
    total = 0
    count = 0
    for row in rows:
        if row["amount"] is None:
            continue
        total += row["amount"]
        count += 1
    return {"total": total, "count": count, "mean": total / count}"""
TASKS = {
    "quoting": f"Repeat this text exactly, word for word:\n\n{_PASSAGE}",
    "editing": f"Rename the function to describe, and show the whole code.\n\n```python\n{_CODE}\n```",
    "writing": "Write a short story about a ferry in the fog.",
}
_ANSWER_TOKENS = 96
_DRAFTS = {"method": "ngram", "num_speculative_tokens": 4}


def step_costs(subject: Subject, job: Job) -> Iterator[Row]:
    """In the latency workload, without backing off. A step of a looped model counts until a token is due."""
    workload, config, plain = WORKLOADS["latency"], _config(subject), subject.engine()
    subject.require_context(job, workload)
    drafts = config["num_speculative_tokens"]

    def milliseconds(llm: LLM) -> float:
        before, tokens = llm.stats(), workload.new_tokens - 1
        each_token = workload.measure(at_full_depth(llm, subject), subject.prompts)
        after = llm.stats()
        steps = tokens - (after.accepted_tokens - before.accepted_tokens)
        if llm is not plain:
            _require_drafts(after.drafted_tokens - before.drafted_tokens, steps, drafts)
        return each_token * tokens / steps

    with LLM(**subject.options, speculative_config={**config, "step_cost": 0}) as drafting:
        ours, theirs = in_turns(job, partial(milliseconds, drafting), partial(milliseconds, plain))
    yield Row(f"verifying {drafts} drafts", "ms/step", ours, {"no drafts": theirs})


def _require_drafts(drafted: int, steps: int, each: int) -> None:
    """Or plain steps would pass for cheap verification. The first step and the last few may have fewer."""
    if drafted < (steps - 1 - each) * each:
        raise InputError(
            f"verify needs {each} drafts in every step, and got {drafted} in {steps} steps; "
            "a draft model's context must hold the whole latency workload"
        )


def acceptance(subject: Subject, job: Job) -> Iterator[Row]:
    if subject.name in SHAPES:
        raise InputError("random weights say nothing about acceptance; name a real model")
    params = SamplingParams(temperature=0, max_tokens=_ANSWER_TOKENS)
    config, plain = _config(subject), subject.engine()
    last_run: dict[LLM, dict[str, int]] = {}

    def milliseconds(llm: LLM, text: str) -> float:
        before, started = llm.stats(), time.perf_counter()
        (result,) = llm.chat([{"role": "user", "content": text}], params, use_tqdm=False)
        seconds, after = time.perf_counter() - started, llm.stats()
        last_run[llm] = {
            "accepted": after.accepted_tokens - before.accepted_tokens,
            "drafted": after.drafted_tokens - before.drafted_tokens,
        }
        return seconds * 1e3 / len(result.outputs[0].token_ids)

    with LLM(**subject.options, speculative_config=config) as drafting:
        for task, text in TASKS.items():
            ours, theirs = in_turns(job, *(partial(milliseconds, it, text) for it in (drafting, plain)))
            yield Row(task, "ms/token", ours, {"no drafts": theirs}, last_run[drafting])


def _config(subject: Subject) -> dict[str, Any]:
    config = _DRAFTS if subject.setup.drafts is None else subject.setup.drafts
    if (model := SpeculativeConfig(config).model) in SHAPES:
        if subject.name not in SHAPES:
            raise InputError(f"{model} is a shape with random weights, so it drafts only for another shape")
        return {**config, "model": subject.new_options(str(model))["model"]}
    return config
