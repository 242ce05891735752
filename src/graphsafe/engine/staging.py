"""Writes a plan to the device: the rows, the new pages, and what a new request needs for sampling."""

import struct
from collections import Counter

import numpy as np
import torch

from graphsafe.engine.buckets import StepShape
from graphsafe.engine.completion import Completion
from graphsafe.engine.held import Ready
from graphsafe.engine.params import GREEDY_BELOW
from graphsafe.engine.plans import Plan, Row, Stage
from graphsafe.engine.step import DeviceStep
from graphsafe.engine.transfers import Transfers
from graphsafe.kernels.plan import FROM_DEVICE, Column
from graphsafe.kernels.sampling import GENERATED, IN_PROMPT

_OPTION_WORDS = len(Column) - Column.PROMPT_LENGTH


class Stager:
    def __init__(self, step: DeviceStep, transfers: Transfers) -> None:
        self._step, self._transfers = step, transfers
        self._options: dict[int, tuple[int, ...]] = {}  # By slot: the words from PROMPT_LENGTH on.
        self._on_device: dict[Stage, list[int]] = {}

    def write_padding(self, stage: Stage) -> None:
        self._on_device.pop(stage, None)
        self._step.plans[stage].zero_()

    def set_up(self, plan: Plan[Completion]) -> None:
        """All that comes before the plan's rows."""
        for source, target in plan.slot_copies:
            self._step.store.copy_slot(source, target)
        if plan.page_copies:
            pairs = self._transfers.upload([page for pair in plan.page_copies for page in pair], np.int64)
            self._step.store.copy_pages(pairs[::2], pairs[1::2])
        for completion in plan.admitted:
            self._admit(completion)
        if plan.new_pages:
            width = self._step.page_table.shape[1]
            entries = [slot * width + index for slot, index, _ in plan.new_pages]
            places, pages = self._transfers.upload(entries + [page for *_, page in plan.new_pages]).chunk(2)
            self._step.page_table.view(-1)[places] = pages

    def write_held(self, ready: list[Ready], rows: int) -> None:
        step, stage, width = self._step, self._transfers.stage, self._step.masks.shape[1]
        slots = [it.row.sequence.slot for it in ready]
        words = [(slot, 0, 0, 0, 1, 0, 0, *self._options[slot]) for slot in slots]
        padding = [(0,) * len(Column)] * (rows - len(ready))
        step.held_rows[:rows].copy_(stage(words + padding), non_blocking=True)
        masks = b"".join(it.mask[:width] if it.mask else b"\xff" * width for it in ready)
        bits = np.frombuffer(masks, np.uint8).reshape(-1, width)
        step.masks[: len(ready)].copy_(stage(bits, np.uint8), non_blocking=True)
        torch.stack([it.processed for it in ready], out=step.logits[: len(ready)])

    def write(self, stage: Stage, rows: list[Row[Completion]], shape: StepShape) -> None:
        words = self._words(rows, shape)
        # Steady decoding takes positions and tokens from the device, so its plan does not change.
        if words != self._on_device.get(stage):
            self._on_device.pop(stage, None)
            self._step.plans[stage][: len(words)].copy_(self._transfers.stage(words), non_blocking=True)
            self._on_device[stage] = words

    def _words(self, rows: list[Row[Completion]], shape: StepShape) -> list[int]:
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
        if self._step.loops and completion.looping:
            self._step.loops.admit(slot, completion.looping, self._transfers)
        if self._step.speculation:
            known = self._transfers.stage(completion.token_ids)
            self._step.history[slot, : len(known)].copy_(known, non_blocking=True)
        if not adjusted:
            return
        counts = Counter(dict.fromkeys(completion.token_ids[: completion.prompt_length], IN_PROMPT))
        for token in completion.token_ids[completion.prompt_length :]:  # It has some if it was preempted.
            counts[token] += GENERATED
        upload = self._transfers.upload
        self._step.occurrences[slot].zero_()[upload(list(counts))] = upload(list(counts.values()))
        bias = self._step.bias[slot].zero_()
        if params.logit_bias:
            bias[upload(list(params.logit_bias))] = upload(list(params.logit_bias.values()), np.float32)
