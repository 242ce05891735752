"""Turns planned steps into orders for the device, and asks for their results."""

from __future__ import annotations

import weakref
from itertools import accumulate

import torch
from torch import Tensor

from graphsafe.engine import buckets
from graphsafe.engine.buckets import StepShape
from graphsafe.engine.completion import Completion
from graphsafe.engine.dispatch import StepKind
from graphsafe.engine.executor import Executor
from graphsafe.engine.held import Ready
from graphsafe.engine.launched import Launched, Mark, Ranked
from graphsafe.engine.params import MAX_LOGPROBS
from graphsafe.engine.plans import Plan, Row, Stage, kind_of
from graphsafe.engine.staging import Stager
from graphsafe.engine.step import RANKED_AT_ONCE

_ALL_KINDS: tuple[StepKind, ...] = "decode", "verify", "mixed"
_DRAFTING: dict[str, dict[Stage, tuple[StepKind, ...]]] = {
    "ngram": {"look_up": ("verify",)},
    "draft_model": {"follow": ("decode", "mixed"), "propose": ("decode",)},
    "self": {"propose": ("decode",)},
}


class Runner:
    """Every method that touches the device must be called in `executor.on_device()`."""

    def __init__(self, executor: Executor) -> None:
        self.executor, self.step, self._limits = executor, executor.step, executor.step.limits
        self._transfers, self._stager = executor.transfers, Stager(executor)
        # Other ranks must hear of the end even if nobody calls `close`.
        self.close = weakref.finalize(self, (executor.leader or executor).close)
        self.close.atexit = executor.leader is not None

    def expert_loads(self) -> list[list[int]]:
        with self._transfers.on_stream():
            return [loads.tolist() for loads in self.step.model.expert_loads]

    def prepare(self) -> None:
        """Compile and capture now what would otherwise be captured on first use."""
        if self.executor.rehearses:
            for stage, shape in self._every_graph():
                self.executor.prepare(stage, shape)
            self.executor.prepare_scoring()

    def launch(self, plan: Plan[Completion]) -> tuple[list[Launched], bool]:
        """What there is to read, and whether every pass was a replay."""
        self._stager.set_up(plan)
        launched, all_replayed = [], True
        for stage, rows in plan.passes:
            size, context = sum(row.size for row in rows), max(row.start for row in rows)
            shape = buckets.pad(kind_of(rows), size, len(rows), self._limits, context)
            tokens, replayed = self.executor.run(stage, shape, self._stager.words(rows, shape))
            all_replayed &= replayed
            if tokens is not None:
                launched.append(self._collect(rows, tokens, by_token=stage == "verify"))
            elif stage == "loop":
                launched.append(self._watch(plan))
        return launched, all_replayed

    def sample_held(self, ready: list[Ready]) -> Launched:
        rows = self._stager.write_held(ready, buckets.round_up(len(ready), self._limits.slots))
        tokens = self.executor.sample_held(rows)
        launched = Launched([*enumerate(it.row for it in ready)], self._transfers.download(tokens))
        if width := _ranked_width(launched):
            torch.stack([it.logits for it in ready], out=self.step.logits[: len(ready)])
            launched.ranked = self._rank_logits(tokens, width)
        launched.done = self._mark()
        return launched

    def _collect(self, rows: list[Row[Completion]], tokens: Tensor, *, by_token: bool) -> Launched:
        firsts = accumulate((row.size for row in rows), initial=0) if by_token else range(len(rows))
        sampling = [(first, row) for first, row in zip(firsts, rows, strict=False) if row.samples]
        launched = Launched(
            [it for it in sampling if not it[1].sequence.guided], self._transfers.download(tokens)
        )
        if held := [it for it in sampling if it[1].sequence.guided]:
            logits = self.step.logits[: held[-1][0] + 1].clone()
            launched.held = {row.sequence: (row, logits[first]) for first, row in held}
        if width := _ranked_width(launched):
            launched.ranked = self._rank_logits(tokens, width)
        if any(row.sequence.prompt_logprobs for row in rows):
            self._score_prompts(rows, launched)
        launched.done = self._mark()
        return launched

    def _watch(self, plan: Plan[Completion]) -> Launched:
        """Even with nothing to read, its event keeps the host from running more than a loop ahead."""
        launched = Launched(watched=plan.watched)
        if plan.watched and self.step.loops:
            launched.progress = self._transfers.download(self.step.loops.progress)
        launched.done = self._mark()
        return launched

    def _every_graph(self) -> list[tuple[Stage, StepShape]]:
        """The largest first: the rest then fit in its memory."""
        kinds: dict[Stage, tuple[StepKind, ...]] = {"finish": ("decode", "mixed"), "verify": ("verify",)}
        if self.step.loops:
            kinds |= {"enter": _ALL_KINDS, "loop": _ALL_KINDS}
        if self.step.speculation:
            kinds |= _DRAFTING[self.step.speculation.method]
        every = [(stage, it) for stage in kinds for it in buckets.every_shape(self._limits, *kinds[stage])]
        return sorted(every, key=lambda it: (-it[1].tokens, it))

    def _mark(self) -> Mark | None:
        event, leader = self._transfers.mark(), self.executor.leader
        return leader.watching(event) if leader and event else event

    def _rank_logits(self, targets: Tensor, width: int = MAX_LOGPROBS) -> Ranked:
        torch.clamp(targets, min=0, out=self.step.targets[: len(targets)])
        logprobs, integers = self.executor.rank(buckets.round_up(len(targets), len(self.step.targets)), width)
        return self._transfers.download(logprobs), self._transfers.download(integers)

    def _score_prompts(self, rows: list[Row[Completion]], launched: Launched) -> None:
        """A few tokens at a time, in the logits that sampling has finished with."""
        first = 0
        for row in rows:
            positions, completion = _prompt_positions(row), row.sequence
            for position in positions[::RANKED_AT_ONCE]:
                targets = completion.token_ids[position : min(position + RANKED_AT_ONCE, positions.stop)]
                count = len(targets)
                self.executor.write_logits(first + position - 1 - row.start, count)
                launched.prompts.append(
                    (completion, position, count, self._rank_logits(self._transfers.upload(targets)))
                )
            first += row.size


def _ranked_width(launched: Launched) -> int:
    """How many of the likeliest tokens to find, in a few sizes; 0 if nobody wants logprobs."""
    wanted = [count for _, row in launched.sampled if (count := row.sequence.params.logprobs) is not None]
    if not wanted:
        return 0
    return MAX_LOGPROBS if max(wanted) <= MAX_LOGPROBS else 1 << (max(wanted) - 1).bit_length()


def _prompt_positions(row: Row[Completion]) -> range:
    """The prompt tokens that this row predicts and whose logprobs are still wanted."""
    completion = row.sequence
    if completion.prompt_logprobs is None:
        return range(0)
    first = max(row.start + 1, len(completion.prompt_logprobs))
    return range(first, min(row.start + row.size + 1, completion.prompt_length))
