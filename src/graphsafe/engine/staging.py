"""Spells a plan out for the device: the rows, the new pages, and what a new request needs for sampling."""

import struct
from collections import Counter
from dataclasses import astuple

import numpy as np
import torch

from graphsafe.engine.buckets import StepShape
from graphsafe.engine.completion import Completion
from graphsafe.engine.executor import Executor
from graphsafe.engine.held import Ready
from graphsafe.engine.params import GREEDY_BELOW
from graphsafe.engine.plans import Plan, Row
from graphsafe.kernels.plan import FROM_DEVICE, Column
from graphsafe.kernels.sampling import GENERATED, IN_PROMPT

_OPTION_WORDS = len(Column) - Column.PROMPT_LENGTH


class Stager:
    def __init__(self, executor: Executor) -> None:
        self._executor, self._step = executor, executor.step
        self._options: dict[int, tuple[int, ...]] = {}  # By slot: the words from PROMPT_LENGTH on.

    def set_up(self, plan: Plan[Completion]) -> None:
        """All that comes before the plan's rows."""
        if plan.slot_copies or plan.page_copies or plan.new_pages:
            self._executor.arrange(plan.slot_copies, plan.page_copies, plan.new_pages)
        for completion in plan.admitted:
            self._admit(completion)

    def write_held(self, ready: list[Ready], rows: int) -> list[tuple[int, ...]]:
        """Fill the masks and logits, and return the rows that sample from them."""
        step, width = self._step, self._step.masks.shape[1]
        masks = b"".join(it.mask[:width] if it.mask else b"\xff" * width for it in ready)
        bits = np.frombuffer(masks, np.uint8).reshape(-1, width)
        step.masks[: len(ready)].copy_(self._executor.transfers.stage(bits, np.uint8), non_blocking=True)
        torch.stack([it.processed for it in ready], out=step.logits[: len(ready)])
        slots = [it.row.sequence.slot for it in ready]
        words = [(slot, 0, 0, 0, 1, 0, 0, *self._options[slot]) for slot in slots]
        return words + [(0,) * len(Column)] * (rows - len(ready))

    def words(self, rows: list[Row[Completion]], shape: StepShape) -> list[int]:
        words: list[int] = []
        tokens: list[int] = []
        for completion, start, size, samples, tentative, ahead, depth, _ in rows:
            given, samples = start < completion.given, samples and not completion.guided
            words += (
                completion.slot,
                start if given else FROM_DEVICE,
                len(tokens),
                size,
                samples,
                ahead,
                depth,
            )
            words += self._options[completion.slot]
            from_host = given and not (ahead or tentative)
            tokens += completion.token_ids[start : start + size] if from_host else (FROM_DEVICE,) * size
        padding_row = [0] * len(Column)
        padding_row[Column.FIRST] = len(tokens)
        return words + padding_row * (shape.rows - len(rows)) + tokens + [0] * (shape.tokens - len(tokens))

    def _admit(self, completion: Completion) -> None:
        params, slot = completion.params, completion.slot
        penalties = (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
        adjusted = bool(params.logit_bias) or penalties != (1, 0, 0)
        top_k = params.top_k if params.top_k and 0 < params.top_k < self._step.model.vocab_size else 0
        temperature = params.temperature if (params.temperature or 0) >= GREEDY_BELOW else 0
        integers = (completion.prompt_length, top_k, adjusted, completion.seed)
        packed = struct.pack("<3iQ6f", *integers, temperature, params.top_p, params.min_p, *penalties)
        self._options[slot] = struct.unpack(f"<{_OPTION_WORDS}i", packed)
        if completion.looping:
            self._executor.set_looping(slot, astuple(completion.looping))
        if self._step.speculation:
            self._executor.set_history(slot, completion.token_ids)
        if not adjusted:
            return
        counts = Counter(dict.fromkeys(completion.token_ids[: completion.prompt_length], IN_PROMPT))
        for token in completion.token_ids[completion.prompt_length :]:  # It has some if it was preempted.
            counts[token] += GENERATED
        self._executor.set_adjustments(slot, dict(counts), dict(params.logit_bias or {}))
