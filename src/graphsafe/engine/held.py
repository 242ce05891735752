"""Rows whose logits wait for the host: for a grammar's mask, or for the user's logits processors.

Their forward pass is part of an ordinary step. Masks are made while it runs, and a second, small graph then
samples. A row whose mask is late sits out steps, so that it holds up no other.
"""

from __future__ import annotations

import inspect
from concurrent.futures import FIRST_COMPLETED, wait
from typing import NamedTuple

from torch import Tensor

from graphsafe.engine.completion import Completion
from graphsafe.errors import InputError, brief

_IDLE_SECONDS = 0.002  # The longest that a new request waits while there are only masks to wait for.


class Ready(NamedTuple):
    completion: Completion
    logits: Tensor  # As the model gave them.
    processed: Tensor
    mask: bytes | None


class HeldRows:
    def __init__(self) -> None:
        self.logits: dict[Completion, Tensor] = {}

    def take_ready(self) -> tuple[list[Ready], list[Completion]]:
        """Those that can be sampled now, and those that failed. All earlier tokens must have been read."""
        ready, failed, late = [], [], {}
        for completion, logits in self.logits.items():
            if not completion.held:  # It has ended, or was preempted.
                continue
            try:
                mask = completion.guide.mask(completion.token_ids) if completion.guide else None
                if completion.guide and mask is None:
                    late[completion] = logits
                    continue
                ready.append(Ready(completion, logits, _processed(completion, logits), mask))
                completion.held = False
            except Exception as error:  # A user's code may raise anything, and only its request fails.
                completion.fail(error)
                failed.append(completion)
        self.logits = late
        return ready, failed

    def wait(self) -> None:
        pending = [it.guide.pending for it in self.logits if it.guide and it.guide.pending]
        wait(pending, _IDLE_SECONDS, FIRST_COMPLETED)


def _processed(completion: Completion, logits: Tensor) -> Tensor:
    if not completion.params.logits_processors:
        return logits
    scores, length = logits.clone(), completion.prompt_length
    for processor in completion.params.logits_processors:
        prompt = [completion.token_ids[:length]] if _takes_prompt(processor) else []
        result = processor(*prompt, completion.token_ids[length:], scores)
        if not isinstance(result, Tensor) or result.shape != logits.shape:
            found = f"shape {list(result.shape)}" if isinstance(result, Tensor) else brief(result)
            raise InputError(f"a logits processor must return a tensor of {len(logits)} logits, not {found}")
        scores = result.to(logits)
    return scores


def _takes_prompt(processor: object) -> bool:
    parameters = inspect.signature(getattr(processor, "forward", processor)).parameters.values()  # type: ignore[arg-type]
    return sum(it.default is it.empty and it.kind <= it.POSITIONAL_OR_KEYWORD for it in parameters) == 3
