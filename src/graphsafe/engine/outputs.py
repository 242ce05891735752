"""What the engine returns. The names are vLLM's wherever it has one."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from graphsafe.runtime import GraphStats


@dataclass(frozen=True)
class Logprob:
    """Under the model's own distribution, before bias, penalties, temperature and filters."""

    logprob: float
    rank: int
    decoded_token: str | None


Logprobs = dict[int, Logprob]  # The actual token first, then the likeliest ones.


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[Logprobs] | None
    cumulative_logprob: float | None
    finish_reason: str | None  # "stop", "length", or "error" if its logits gave no token.
    stop_reason: str | int | None  # The stop string or stop token that ended it, or the error's cause.
    exit_depths: list[int] | None  # From a looped model: the loops that led to each token.


@dataclass(frozen=True)
class RequestOutput:
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None  # Nothing predicts the first token.
    outputs: list[CompletionOutput]
    num_cached_tokens: int = field(compare=False)  # Of the prompt, those that were not computed for it.


class Delta(str):
    """The next piece of a stream's text, which never splits a character or shows part of a stop string."""

    completion: int  # Which of the request's `n` completions it belongs to.
    token_ids: list[int]
    logprobs: list[Logprobs] | None
    finish_reason: str | None
    exit_depths: list[int] | None

    @property
    def text(self) -> str:
        return str(self)


class StepCounts(NamedTuple):
    replayed: int
    eager: int


@dataclass(frozen=True)
class EngineStats:
    graphs: GraphStats
    steps: int
    replayed_steps: int
    decode_steps: int
    steps_by_kind: dict[str, StepCounts]  # "decode", "verify", "prefill" and "mixed".
    prefill_tokens: int  # Those really computed, again after a preemption included.
    generated_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    preemptions: int
    reused_tokens: int  # Prompt tokens that came from the prefix cache.
    running: int
    waiting: int
    free_pages: int  # Those that no running sequence holds.
    cached_pages: int  # The free pages that still hold a prefix.
    total_pages: int
    free_slots: int
    cached_slots: int  # Checkpoints of recurrent state.
    total_slots: int
