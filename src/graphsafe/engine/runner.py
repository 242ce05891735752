"""Launches planned steps as graphs, and reads their results later."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from graphsafe.engine import buckets
from graphsafe.engine.buckets import StepShape
from graphsafe.engine.completion import Completion, Ranking
from graphsafe.engine.held import Ready
from graphsafe.engine.params import MAX_LOGPROBS
from graphsafe.engine.plans import Plan, Row
from graphsafe.engine.staging import Stager
from graphsafe.engine.step import RANKED_AT_ONCE, DeviceStep, Limits
from graphsafe.engine.transfers import Transfers
from graphsafe.models.model import Model
from graphsafe.runtime import Graphed, GraphStats, graphed

_MAX_GRAPHS = 512  # More than there are buckets.
_Ranked = tuple[Tensor, Tensor]


@dataclass
class Launched:
    """Device work whose results are on their way to the host."""

    sampled: list[Completion | None]  # By row: whose token it samples.
    tokens: Tensor
    replayed: bool = False
    ranked: _Ranked | None = None
    prompts: list[tuple[Completion, int, int, _Ranked]] = field(default_factory=list)
    held: dict[Completion, Tensor] = field(default_factory=dict)  # The logits of guided rows.
    done: torch.cuda.Event | None = None

    def is_done(self) -> bool:
        return self.done is None or self.done.query()

    def deliver(self) -> list[Completion]:
        """Wait for it, hand its tokens to the completions that still want them, and return those."""
        if self.done is not None:
            self.done.synchronize()
        for completion, position, count, ranked in self.prompts:
            completion.add_prompt_rankings(position, _rankings(ranked)[:count])
        tokens, rankings, delivered = self.tokens.tolist(), self.ranked and _rankings(self.ranked), []
        for index, owner in enumerate(self.sampled):
            if owner is not None and owner.finish_reason is None:
                owner.add_token(tokens[index], rankings[index] if rankings else None)
                delivered.append(owner)
        return delivered


def _rankings(ranked: _Ranked) -> list[Ranking]:
    rows = zip(ranked[0].tolist(), ranked[1].tolist(), strict=True)
    return [Ranking(logprobs[0], integers[0], logprobs[1:], integers[1:]) for logprobs, integers in rows]


class Runner:
    def __init__(
        self, model: Model, limits: Limits, device: torch.device, *, graphs: str, streams: int | str
    ) -> None:
        self.step = DeviceStep(model, limits, device, piecewise=graphs == "piecewise")
        self._limits, self._device = limits, device
        self._transfers = Transfers(device)
        self._stager = Stager(self.step, self._transfers)
        self._run: Callable[[StepShape], Any] = self.step.run
        self._rank: Callable[[int, int], Any] = self.step.rank
        self._sample_held: Callable[[int], Any] = self.step.sample_held
        self._graphed: list[Graphed] = []
        if graphs != "off":
            options = {"frozen": True, "borrow": True, "max_graphs": _MAX_GRAPHS, "streams": streams}
            self._graphed = [graphed(it, **options) for it in (self._run, self._rank, self._sample_held)]
            self._run, self._rank, self._sample_held = self._graphed
        # On a CPU, a rehearsal would cost as much as the step that it prepares.
        self._rehearses = graphs != "off" and device.type == "cuda"
        self._rehearsed: set[StepShape] = set()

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
            for shape in buckets.every_shape(self._limits.step_tokens, self._limits.slots):
                for _ in range(2):  # The second call captures.
                    self._rehearse(shape)
                    if shape.decode:
                        self._sample_held(shape.rows)
                        self._rank(buckets.round_up(shape.rows, len(self.step.targets)), MAX_LOGPROBS)

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """What every other method that touches the device must be called in."""
        with (
            torch.inference_mode(),
            torch.autocast(self._device.type, enabled=False),
            self._transfers.on_stream(),
        ):
            yield

    def launch(self, plan: Plan[Completion]) -> Launched | None:
        self._stager.copy_state(plan)
        if not plan.rows:
            return None
        exact = StepShape(plan.kind == "decode", plan.tokens, len(plan.rows))
        shape = buckets.pad(exact, self._limits.step_tokens, self._limits.slots)
        if self._rehearses and shape not in self._rehearsed:
            self._rehearse(shape)
        self._stager.write(plan, shape)
        replays = self._replays()
        tokens, hidden = self._run(shape)
        sampled = [it if samples and not it.guided else None for it, _, _, samples in plan.rows]
        launched = Launched(sampled, self._transfers.download(tokens), self._replays() > replays)
        if held := {row.sequence: index for index, row in enumerate(plan.rows) if row.sequence.held}:
            logits = self.step.logits[: len(plan.rows)].clone()
            launched.held = {completion: logits[index] for completion, index in held.items()}
        if width := _ranked_width(sampled):
            launched.ranked = self._rank_logits(tokens, width)
        if any(row.sequence.prompt_logprobs for row in plan.rows):
            self._score_prompts(plan, launched, hidden)
        launched.done = self._transfers.mark()
        return launched

    def sample_held(self, ready: list[Ready]) -> Launched:
        rows = buckets.round_up(len(ready), self._limits.slots)
        self._stager.write_held(ready, rows)
        tokens = self._sample_held(rows)
        launched = Launched([it.completion for it in ready], self._transfers.download(tokens))
        if width := _ranked_width(launched.sampled):
            torch.stack([it.logits for it in ready], out=self.step.logits[: len(ready)])
            launched.ranked = self._rank_logits(tokens, width)
        launched.done = self._transfers.mark()
        return launched

    def _replays(self) -> int:
        return self._graphed[0].replays if self._graphed else 0

    def _rehearse(self, shape: StepShape) -> None:
        """Have a new shape observed on padding rows, so that the first real step is already a replay."""
        self._stager.write_padding()
        self._run(shape)
        self._rehearsed.add(shape)

    def _rank_logits(self, targets: Tensor, width: int = MAX_LOGPROBS) -> _Ranked:
        self.step.targets[: len(targets)] = targets
        logprobs, integers = self._rank(buckets.round_up(len(targets), len(self.step.targets)), width)
        return self._transfers.download(logprobs), self._transfers.download(integers)

    def _score_prompts(self, plan: Plan[Completion], launched: Launched, hidden: Tensor) -> None:
        """A few tokens at a time, in the logits that sampling has finished with."""
        first = 0
        for row in plan.rows:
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


def _ranked_width(completions: list[Completion | None]) -> int:
    """How many of the likeliest tokens to find, in a few sizes; 0 if nobody wants logprobs."""
    wanted = [it.params.logprobs for it in completions if it is not None and it.params.logprobs is not None]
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
