"""Changes a rank's device as it is ordered to. An order is plain data, so that every rank can be given it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from graphsafe.engine import buckets
from graphsafe.engine.buckets import StepShape
from graphsafe.engine.params import MAX_LOGPROBS
from graphsafe.engine.plans import Looping, Stage
from graphsafe.engine.step import RANKED_AT_ONCE, DeviceStep
from graphsafe.engine.transfers import Transfers
from graphsafe.runtime import Graphed, GraphStats, graphed

if TYPE_CHECKING:
    from graphsafe.engine.ranks.leader import Leader

Method = TypeVar("Method", bound=Callable[..., Any])
Pairs = Sequence[Sequence[Any]]
ORDERS: dict[str, Callable[..., Any]] = {}
_MAX_GRAPHS = 2048  # More than there are buckets.


def _order(method: Method) -> Method:
    """The other ranks do it too. They get lists for tuples."""
    ORDERS[method.__name__] = method

    @wraps(method)
    def on_every_rank(executor: Executor, *arguments: Any) -> Any:
        if executor.leader is None:
            return method(executor, *arguments)
        with executor.leader.ordering(method.__name__, arguments):
            return method(executor, *arguments)

    return cast(Method, on_every_rank)


class Executor:
    def __init__(self, step: DeviceStep, *, graphs: str, streams: int | str, uses_host: bool) -> None:
        self.step, self.uses_host = step, uses_host
        self._uses_gpu = "cuda" in (step.device.type, *(it.device.type for it in step.away))
        self.leader: Leader | None = None
        self.transfers = Transfers(step.device, [it.device for it in step.away])
        self.rank: Callable[[int, int], Any] = step.rank
        self._run: Callable[[Stage, StepShape], Any] = step.run
        self._sample_held: Callable[[int], Any] = step.sample_held
        self._graphed: list[Graphed] = []
        if graphs != "off":
            options = {"frozen": True, "borrow": True, "max_graphs": _MAX_GRAPHS, "streams": streams}
            functions: tuple[Any, ...] = (
                self._run,
                self.rank,
                self._sample_held,
                *(it.run for it in step.away),
            )
            self._graphed = [graphed(it, **options) for it in functions]
            self._run, self.rank, self._sample_held, *parts = self._graphed
            for part, function in zip(step.away, parts, strict=True):
                part.run = function
        # On a CPU, a rehearsal would cost as much as the step that it prepares.
        self.rehearses = graphs != "off" and step.device.type == "cuda"
        # A graph is observed and then captured. One in a section begins once the graph around it replays.
        self._calls_to_observe = 3 if any(it.device.type == "cuda" for it in step.away) else 1
        self._rehearsed: set[tuple[Stage, StepShape]] = set()
        self._plans: dict[Stage, list[int]] = {}  # As the device has them.
        self._hidden: Tensor | None = None

    def graph_stats(self) -> GraphStats:
        return sum((function.stats() for function in self._graphed), GraphStats())

    def free_graphs(self) -> None:
        self._hidden = None
        self._rehearsed.clear()
        for function in self._graphed:
            function.clear()

    def close(self) -> None:
        self.free_graphs()
        for part in self.step.away:
            part.release()

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """What every order must be given in."""
        with (
            torch.inference_mode(),
            torch.autocast("cuda", enabled=False) if self._uses_gpu else nullcontext(),
            torch.autocast("cpu", enabled=False) if self.uses_host else nullcontext(),
            self.transfers.on_stream(),
        ):
            yield

    @_order
    def arrange(self, slot_copies: Pairs, page_copies: Pairs, new_pages: Pairs) -> None:
        """As in a `Plan`."""
        step = self.step
        for source, target in slot_copies:
            step.store.copy_slot(source, target)
        if page_copies:
            step.store.copy_pages(self.transfers.stage(page_copies, np.int64))
        if new_pages:
            entries = [slot * step.page_table.shape[1] + index for slot, index, _ in new_pages]
            places, pages = self.transfers.upload(entries + [page for *_, page in new_pages]).chunk(2)
            step.page_table.view(-1)[places] = pages

    @_order
    def set_looping(self, slot: int, fields: Sequence[Any]) -> None:
        assert self.step.loops is not None
        self.step.loops.admit(slot, Looping(*fields), self.transfers)

    @_order
    def set_history(self, slot: int, token_ids: list[int]) -> None:
        self.step.history[slot, : len(token_ids)].copy_(self.transfers.stage(token_ids), non_blocking=True)

    @_order
    def set_adjustments(self, slot: int, occurrences: dict[int, int], biases: dict[int, float]) -> None:
        upload = self.transfers.upload
        self.step.occurrences[slot].zero_()[upload([*occurrences])] = upload([*occurrences.values()])
        bias = self.step.bias[slot].zero_()
        if biases:
            bias[upload([*biases])] = upload([*biases.values()], np.float32)

    @_order
    def run(self, stage: Stage, sizes: Sequence[Any], words: list[int]) -> tuple[Tensor | None, bool]:
        """The tokens, if the stage samples any, and whether it was a replay."""
        shape = StepShape(*sizes)
        # With a new shape observed on padding rows, the first real step is already a replay.
        if self.rehearses and (stage, shape) not in self._rehearsed:
            self._rehearse(stage, shape, self._calls_to_observe)
        # Steady decoding takes positions and tokens from the device, so its plan does not change.
        if words != self._plans.get(stage):
            self._plans.pop(stage, None)
            self.step.plans[stage][: len(words)].copy_(self.transfers.stage(words), non_blocking=True)
            self._plans[stage] = words
        replays = self._replays()
        tokens, self._hidden = self._run(stage, shape) or (None, None)
        return tokens, self._replays() > replays

    @_order
    def write_logits(self, first: int, count: int) -> None:
        """Of these tokens of the last run."""
        assert self._hidden is not None
        self.step.write_logits(self._hidden[first : first + count])

    @_order
    def sample_held(self, rows: Pairs) -> Tensor:
        """The first rank has filled its logits and masks."""
        self.step.held_rows[: len(rows)].copy_(self.transfers.stage(rows), non_blocking=True)
        return self._sample_held(len(rows))

    @_order
    def prepare(self, stage: Stage, sizes: Sequence[Any]) -> None:
        """Capture this graph, and those that may follow it."""
        shape = StepShape(*sizes)
        self._rehearse(stage, shape, self._calls_to_observe + 1)
        self.step.held_rows.zero_()
        for _ in range(2):
            if stage == "finish" and shape.decode:
                self._sample_held(shape.rows)
            if stage == "verify" or (stage == "finish" and shape.decode):
                self.rank(buckets.round_up(shape.tokens, len(self.step.targets)), MAX_LOGPROBS)

    @_order
    def prepare_scoring(self) -> None:
        """A prompt's logprobs take the head outside any graph, with any few rows."""
        hidden = self.step.hidden[:RANKED_AT_ONCE].zero_()
        counts = range(1, len(hidden) + 1)
        for count in counts:
            self.step.write_logits(hidden[:count])
        for rows in sorted({buckets.round_up(it, len(self.step.targets)) for it in counts}):
            for _ in range(2):
                self.rank(rows, MAX_LOGPROBS)

    def _replays(self) -> int:
        return self._graphed[0].replays if self._graphed else 0

    def _rehearse(self, stage: Stage, shape: StepShape, calls: int) -> None:
        self._plans.pop(stage, None)
        self.step.plans[stage].zero_()
        for _ in range(calls):
            self._run(stage, shape)
        self._rehearsed.add((stage, shape))
