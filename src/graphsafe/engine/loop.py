"""The step loop. Whoever is waiting for a result drives it, for everyone."""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import Iterable
from typing import get_args

from graphsafe.engine.completion import Completion
from graphsafe.engine.dispatch import StepKind
from graphsafe.engine.outputs import Delta, EngineStats, StepCounts
from graphsafe.engine.runner import Launched, Runner
from graphsafe.engine.scheduler import Scheduler
from graphsafe.engine.step import Limits


class Loop:
    def __init__(self, runner: Runner, limits: Limits) -> None:
        self.runner = runner
        self._scheduler: Scheduler[Completion] = Scheduler(limits.pages, limits.slots, limits.step_tokens)
        self._unfinished: dict[Completion, None] = {}
        self._in_flight: Launched | None = None
        self._counts: Counter[str] = Counter()
        self._steps: Counter[tuple[StepKind, bool]] = Counter()  # By kind, and by whether they were replays.
        self._lock = threading.Lock()
        # Callers queue these instead of taking the lock: a stream may be collected in the middle of a step.
        self._arrived: deque[Completion] = deque()
        self._cancelled: deque[Completion] = deque()

    @property
    def generated_tokens(self) -> int:
        return self._counts["generated_tokens"]

    def submit(self, completions: Iterable[Completion]) -> None:
        self._arrived.extend(completions)

    def cancel(self, completions: Iterable[Completion]) -> None:
        """Their pages are free before anything can next ask for them or count them."""
        self._cancelled.extend(completion for completion in completions if completion.finish_reason is None)

    def advance(self, streamed: Iterable[Completion] = ()) -> list[Delta]:
        """Launch the next step, read the one before it, and return what is new in `streamed`."""
        with self._lock:
            try:
                self._take_requests()
                self._step()
            except BaseException:
                self._start_over()
                raise
            return [delta for it in streamed if (delta := it.take_delta()) is not None]

    def stats(self) -> EngineStats:
        with self._lock:
            self._take_requests()
            by_kind = {
                it: StepCounts(self._steps[it, True], self._steps[it, False]) for it in get_args(StepKind)
            }
            return EngineStats(
                graphs=self.runner.graph_stats(),
                steps=self._steps.total(),
                replayed_steps=sum(it.replayed for it in by_kind.values()),
                decode_steps=sum(by_kind["decode"]),
                steps_by_kind=by_kind,
                prefill_tokens=self._counts["prefill_tokens"],
                generated_tokens=self._counts["generated_tokens"],
                preemptions=self._scheduler.preemptions,
                free_pages=self._scheduler.pages.free,
                total_pages=self._scheduler.pages.capacity,
                free_slots=self._scheduler.slots.free,
                total_slots=self._scheduler.slots.capacity,
            )

    def close(self) -> None:
        with self._lock:
            self.runner.close()

    def _take_requests(self) -> None:
        while self._arrived:
            completion = self._arrived[0]  # It leaves the queue last, in case of an interrupt.
            if completion.finish_reason is None:
                self._unfinished[completion] = None
                self._scheduler.add(completion)
            self._arrived.popleft()
        while self._cancelled:
            completion = self._cancelled[0]
            completion.finish_reason = completion.finish_reason or "abort"
            self._retire(completion)
            self._cancelled.popleft()

    def _step(self) -> None:
        plan = self._scheduler.plan()
        previous, self._in_flight = self._in_flight, None
        if plan.rows:
            self._in_flight = self.runner.launch(plan)
            self._steps[plan.kind, self._in_flight.replayed] += 1
            self._counts["prefill_tokens"] += sum(
                size for it, start, size, _ in plan.rows if start < len(it.token_ids)
            )
        if previous is not None:
            self._counts["generated_tokens"] += previous.deliver()
            for row in previous.rows:
                if row.sequence.finish_reason is not None:
                    self._retire(row.sequence)

    def _retire(self, completion: Completion) -> None:
        self._scheduler.remove(completion)
        self._unfinished.pop(completion, None)

    def _start_over(self) -> None:
        """Ctrl-C can land anywhere. Tokens already read are sound, and all else follows from them."""
        self._in_flight = None
        for completion in self._unfinished:
            if completion.finish_reason is None:
                completion.check_finished()
        self._unfinished = {
            completion: None for completion in self._unfinished if completion.finish_reason is None
        }
        self._scheduler.start_over(list(self._unfinished))
