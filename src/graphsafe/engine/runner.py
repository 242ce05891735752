"""Launches planned steps as graphs, and reads their results later."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from graphsafe.engine import buckets
from graphsafe.engine.buckets import StepShape
from graphsafe.engine.completion import Completion
from graphsafe.engine.dispatch import StepKind
from graphsafe.engine.held import Ready
from graphsafe.engine.launched import Launched, Ranked
from graphsafe.engine.params import MAX_LOGPROBS
from graphsafe.engine.plans import Plan, Row, Stage, kind_of
from graphsafe.engine.staging import Stager
from graphsafe.engine.step import RANKED_AT_ONCE, DeviceStep
from graphsafe.engine.transfers import Transfers
from graphsafe.runtime import Graphed, GraphStats, graphed

_MAX_GRAPHS = 2048  # More than there are buckets.
_ALL_KINDS: tuple[StepKind, ...] = "decode", "verify", "mixed"
_DRAFTING: dict[str, dict[Stage, tuple[StepKind, ...]]] = {
    "ngram": {"look_up": ("verify",)},
    "draft_model": {"follow": ("decode", "mixed"), "propose": ("decode",)},
    "self": {"propose": ("decode",)},
}


class Runner:
    def __init__(self, step: DeviceStep, *, graphs: str, streams: int | str) -> None:
        self.step, self._limits, self._device = step, step.limits, step.device
        self._transfers = Transfers(step.device)
        self._stager = Stager(self.step, self._transfers)
        self._run: Callable[[Stage, StepShape], Any] = self.step.run
        self._rank: Callable[[int, int], Any] = self.step.rank
        self._sample_held: Callable[[int], Any] = self.step.sample_held
        self._graphed: list[Graphed] = []
        if graphs != "off":
            options = {"frozen": True, "borrow": True, "max_graphs": _MAX_GRAPHS, "streams": streams}
            self._graphed = [graphed(it, **options) for it in (self._run, self._rank, self._sample_held)]
            self._run, self._rank, self._sample_held = self._graphed
        # On a CPU, a rehearsal would cost as much as the step that it prepares.
        self._rehearses = graphs != "off" and step.device.type == "cuda"
        self._rehearsed: set[tuple[Stage, StepShape]] = set()

    def graph_stats(self) -> GraphStats:
        return sum((function.stats() for function in self._graphed), GraphStats())

    def expert_loads(self) -> list[list[int]]:
        with self._transfers.on_stream():
            return [loads.tolist() for loads in self.step.model.expert_loads]

    def close(self) -> None:
        for function in self._graphed:
            function.clear()

    def prepare(self) -> None:
        """Capture now what would otherwise be captured on first use."""
        if not self._rehearses:
            return
        with self.on_device():
            self.step.held_rows.zero_()
            for stage, shape in self._every_graph():
                for _ in range(2):  # The second call captures.
                    self._rehearse(stage, shape)
                    if stage == "finish" and shape.decode:
                        self._sample_held(shape.rows)
                    if stage == "verify" or (stage == "finish" and shape.decode):
                        self._rank(buckets.round_up(shape.tokens, len(self.step.targets)), MAX_LOGPROBS)

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """What every other method that touches the device must be called in."""
        with (
            torch.inference_mode(),
            torch.autocast(self._device.type, enabled=False),
            self._transfers.on_stream(),
        ):
            yield

    def launch(self, plan: Plan[Completion]) -> tuple[list[Launched], bool]:
        """What there is to read, and whether every pass was a replay."""
        self._stager.set_up(plan)
        launched, replayed = [], True
        for stage, rows in plan.passes:
            shape = buckets.pad(kind_of(rows), sum(row.size for row in rows), len(rows), self._limits)
            if self._rehearses and (stage, shape) not in self._rehearsed:
                self._rehearse(stage, shape)
            self._stager.write(stage, rows, shape)
            replays = self._replays()
            results = self._run(stage, shape)
            replayed &= self._replays() > replays
            if results is not None:
                launched.append(self._collect(rows, *results, by_token=stage == "verify"))
            elif stage == "loop":
                launched.append(self._watch(plan))
        return launched, replayed

    def sample_held(self, ready: list[Ready]) -> Launched:
        rows = buckets.round_up(len(ready), self._limits.slots)
        self._stager.write_held(ready, rows)
        tokens = self._sample_held(rows)
        launched = Launched([*enumerate(it.row for it in ready)], self._transfers.download(tokens))
        if width := _ranked_width(launched):
            torch.stack([it.logits for it in ready], out=self.step.logits[: len(ready)])
            launched.ranked = self._rank_logits(tokens, width)
        launched.done = self._transfers.mark()
        return launched

    def _collect(
        self, rows: list[Row[Completion]], tokens: Tensor, hidden: Tensor, *, by_token: bool
    ) -> Launched:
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
            self._score_prompts(rows, launched, hidden)
        launched.done = self._transfers.mark()
        return launched

    def _watch(self, plan: Plan[Completion]) -> Launched:
        """Even with nothing to read, its event keeps the host from running more than a loop ahead."""
        launched = Launched(watched=plan.watched)
        if plan.watched and self.step.loops:
            launched.progress = self._transfers.download(self.step.loops.progress)
        launched.done = self._transfers.mark()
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

    def _replays(self) -> int:
        return self._graphed[0].replays if self._graphed else 0

    def _rehearse(self, stage: Stage, shape: StepShape) -> None:
        """Have a new shape observed on padding rows, so that the first real step is already a replay."""
        self._stager.write_padding(stage)
        self._run(stage, shape)
        self._rehearsed.add((stage, shape))

    def _rank_logits(self, targets: Tensor, width: int = MAX_LOGPROBS) -> Ranked:
        torch.clamp(targets, min=0, out=self.step.targets[: len(targets)])
        logprobs, integers = self._rank(buckets.round_up(len(targets), len(self.step.targets)), width)
        return self._transfers.download(logprobs), self._transfers.download(integers)

    def _score_prompts(self, rows: list[Row[Completion]], launched: Launched, hidden: Tensor) -> None:
        """A few tokens at a time, in the logits that sampling has finished with."""
        first = 0
        for row in rows:
            positions, completion = _prompt_positions(row), row.sequence
            for position in positions[::RANKED_AT_ONCE]:
                targets = completion.token_ids[position : min(position + RANKED_AT_ONCE, positions.stop)]
                predictor = first + position - 1 - row.start
                count = len(targets)
                self.step.model.write_logits(self.step.logits[:count], hidden[predictor : predictor + count])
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
