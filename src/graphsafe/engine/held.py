"""Rows whose logits wait for the host: for a grammar's mask, or for the user's logits processors.

Their forward pass is part of an ordinary step. Masks are made while it runs, and a second, small graph then
samples. A row whose mask is late sits out steps, so that it holds up no other.
"""

from __future__ import annotations

from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import NamedTuple

from torch import Tensor

from graphsafe.engine.completion import Completion
from graphsafe.engine.plans import Row
from graphsafe.errors import InputError, brief

_PATIENCE_SECONDS = 0.0007  # The longest that the steps wait for masks that workers are making.
_FORCED = 1e20  # A processor may force a token by infinity, which from the model would be an error.


class Ready(NamedTuple):
    row: Row[Completion]
    logits: Tensor  # As the model gave them.
    processed: Tensor
    mask: bytes | None


class HeldRows:
    def __init__(self) -> None:
        self.logits: dict[Completion, tuple[Row[Completion], Tensor]] = {}
        self._late: dict[Completion, Future[bytes]] = {}

    def take_ready(self, *, idle: bool) -> tuple[list[Ready], list[Completion]]:
        """Those that can be sampled now, and those that failed. All earlier tokens must have been read."""
        ready: list[Ready] = []
        failed: list[Completion] = []
        known = set(self._late.values())
        self._sort(ready, failed)
        if new := set(self._late.values()) - known:  # Most are quick, and the forward pass is still running.
            wait(new, _PATIENCE_SECONDS)
            self._sort(ready, failed)
        elif self._late and idle and not ready:
            wait(self._late.values(), _PATIENCE_SECONDS, FIRST_COMPLETED)
        for completion, future in self._late.items():
            if future not in known:  # As a view, it would keep its whole step's logits.
                row, logits = self.logits[completion]
                self.logits[completion] = row, logits.clone()
        return ready, failed

    def _sort(self, ready: list[Ready], failed: list[Completion]) -> None:
        self._late = {}
        for completion, (row, logits) in self.logits.items():
            if not completion.held:  # It has ended, or was preempted.
                continue
            try:
                mask = completion.guide.mask(completion.token_ids) if completion.guide else None
                if isinstance(mask, Future):
                    self._late[completion] = mask
                else:
                    ready.append(Ready(row, logits, _processed(completion, logits), mask))
                    completion.held = False
            except Exception as error:  # A user's code may raise anything, and only its request fails.
                completion.fail(error)
                failed.append(completion)
        self.logits = {completion: self.logits[completion] for completion in self._late}


def _processed(completion: Completion, logits: Tensor) -> Tensor:
    if not completion.params.logits_processors:
        return logits
    scores, length = logits.clone(), completion.prompt_length
    for processor, takes_prompt in completion.processors:
        prompt = [completion.token_ids[:length]] if takes_prompt else []
        result = processor(*prompt, completion.token_ids[length:], scores)
        if not isinstance(result, Tensor) or result.shape != logits.shape:
            found = f"shape {list(result.shape)}" if isinstance(result, Tensor) else brief(result)
            raise InputError(f"a logits processor must return a tensor of {len(logits)} logits, not {found}")
        scores = result.to(logits)
    return scores.clamp(max=_FORCED)
