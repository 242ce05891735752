"""Streams one answer to the terminal, and says how fast it came."""

from __future__ import annotations

import time
from contextlib import closing
from typing import TYPE_CHECKING, Any

from graphsafe.cli.terminal import note, show
from graphsafe.engine.params import SamplingParams
from graphsafe.errors import EngineError

if TYPE_CHECKING:
    from graphsafe.engine.llm import LLM
    from graphsafe.engine.outputs import Delta, EngineStats


def stream_answer(llm: LLM, prompt: Any, params: SamplingParams) -> str:
    before, started = llm.stats(), time.perf_counter()
    pieces: list[Delta] = []
    times: list[float] = []
    with closing(llm.stream(prompt, params)) as deltas:
        try:
            for delta in deltas:
                times.append(time.perf_counter())
                pieces.append(delta)
                show(delta)
        finally:
            show("\n" if pieces else "")
    if pieces[-1].finish_reason == "error":
        raise EngineError("the answer ends here, as the model's logits hold NaN or every token is banned")
    speed = f"the first after {times[0] - started:.2f} s"
    tokens = sum(len(it.token_ids) for it in pieces)
    if len(times) > 1:
        each = (times[-1] - times[0]) / (tokens - len(pieces[0].token_ids))
        speed += f", then {1 / each:,.1f} tokens/s ({each * 1e3:.2f} ms each)"
    if depths := [depth for it in pieces for depth in it.exit_depths or ()]:
        speed += f"; {sum(depths) / len(depths):.2f} loops a token"
    note(f"{tokens} tokens, {speed}; {replay_summary(llm, before)}")
    return "".join(pieces)


def replay_summary(llm: LLM, before: EngineStats) -> str:
    after = llm.stats()
    steps, replays = after.steps - before.steps, after.replayed_steps - before.replayed_steps
    back_end = "CUDA graphs" if llm.device.type == "cuda" else "the tape"
    summary = f"{replays} of {steps} steps were replays ({back_end if after.graphs.calls else 'graphs off'})"
    if drafted := after.drafted_tokens - before.drafted_tokens:
        summary += f"; {after.accepted_tokens - before.accepted_tokens} of {drafted} drafts were accepted"
    return "; ".join([summary, *(f"fell back at {fallback}" for fallback in after.graphs.fallbacks)])
