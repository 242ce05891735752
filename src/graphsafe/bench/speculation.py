"""What a step with drafts costs, which any weights show, and how many drafts stand, which needs real ones."""

import time
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from graphsafe.bench.comparison import Comparison, in_turns
from graphsafe.bench.suite import generate_greedily
from graphsafe.bench.workloads import WORKLOADS, random_prompts
from graphsafe.engine.llm import LLM
from graphsafe.engine.params import SamplingParams
from graphsafe.errors import InputError
from graphsafe.models.checkpoint import Checkpoint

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


def step_costs(options: dict[str, Any], config: Mapping[str, Any], repeats: int) -> Iterator[Comparison]:
    """In the latency workload, without backing off. A step of a looped model counts until a token is due."""
    workload, prompts = WORKLOADS["latency"], random_prompts(Checkpoint(options["model"]).config.vocab_size)

    def milliseconds(llm: LLM) -> float:
        accepted = llm.stats().accepted_tokens
        each_token = workload.measure(partial(generate_greedily, llm), prompts)
        tokens = workload.new_tokens - 1
        return each_token * tokens / (tokens - (llm.stats().accepted_tokens - accepted))

    with LLM(**options, speculative_config={**config, "step_cost": 0}) as drafting, LLM(**options) as plain:
        workload.require_context("verify", plain.max_model_len)
        ours, theirs = in_turns(repeats, partial(milliseconds, drafting), partial(milliseconds, plain))
    yield Comparison(
        f"verifying {config['num_speculative_tokens']} drafts", "ms/step", ours, "no drafts", theirs
    )


def acceptance(options: dict[str, Any], config: Mapping[str, Any], repeats: int) -> Iterator[Comparison]:
    if options.get("load_format") == "dummy":
        raise InputError("random weights say nothing about acceptance; name a real model")
    params = SamplingParams(temperature=0, max_tokens=_ANSWER_TOKENS)

    def milliseconds(llm: LLM, text: str) -> float:
        started = time.perf_counter()
        (result,) = llm.chat([{"role": "user", "content": text}], params, use_tqdm=False)
        return (time.perf_counter() - started) * 1e3 / len(result.outputs[0].token_ids)

    with LLM(**options, speculative_config=config) as drafting, LLM(**options) as plain:
        for task, text in TASKS.items():
            ours, theirs = in_turns(repeats, *(partial(milliseconds, it, text) for it in (drafting, plain)))
            before = drafting.stats()
            milliseconds(drafting, text)
            after = drafting.stats()
            yield Comparison(task, "ms/token", ours, "no drafts", theirs)
            if drafted := after.drafted_tokens - before.drafted_tokens:
                yield Comparison(
                    task, "accepted", after.accepted_tokens - before.accepted_tokens, "drafted", drafted
                )
