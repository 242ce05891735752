"""The step loop. Whoever is waiting for a result drives it, for everyone."""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar, get_args

from graphsafe.engine.completion import Completion
from graphsafe.engine.dispatch import StepKind
from graphsafe.engine.held import HeldRows
from graphsafe.engine.launched import Launched
from graphsafe.engine.loop_scheduler import LoopScheduler
from graphsafe.engine.outputs import Delta, EngineStats, StepCounts
from graphsafe.engine.runner import Runner
from graphsafe.engine.scheduler import Scheduler
from graphsafe.engine.speculation import Speculator
from graphsafe.models.looped import Looped

Result = TypeVar("Result")


class Loop:
    def __init__(self, runner: Runner) -> None:
        model, limits, speculation = runner.step.model, runner.step.limits, runner.step.speculation
        self.runner, self._limits = runner, limits
        self._speculator = Speculator(speculation, limits) if speculation else None
        self._scheduler: Scheduler[Completion]
        if isinstance(model, Looped):
            bare, shared = not (model.prelude or model.coda), model.shared_plane
            self._scheduler = LoopScheduler(
                limits, self._speculator, loops=model.loops, bare=bare, shared_plane=shared
            )
        else:
            self._scheduler = Scheduler(limits, self._speculator)
        self._unfinished: dict[Completion, None] = {}
        self._in_flight: list[Launched] = []
        self._due: list[Launched] | None = None  # To be read before anything more is planned.
        self._held = HeldRows()
        self._counts: Counter[str] = Counter()
        self._steps: Counter[tuple[StepKind, bool]] = Counter()  # By kind, and by whether they were replays.
        self._lock, self._turnstile = threading.Lock(), threading.Lock()
        # Callers queue these instead of taking the lock: a stream may be collected in the middle of a step.
        self._arrived: deque[Completion] = deque()
        self._cancelled: deque[Completion] = deque()
        self._pauses: deque[tuple[Completion, bool]] = deque()
        self._paused: set[Completion] = set()

    @property
    def generated_tokens(self) -> int:
        return self._counts["generated_tokens"]

    def submit(self, completions: Iterable[Completion]) -> None:
        self._arrived.extend(completions)

    def cancel(self, completions: Iterable[Completion]) -> None:
        """Their pages are free before anything can next ask for them or count them."""
        self._cancelled.extend(completion for completion in completions if completion.finish_reason is None)

    def pause(self, completions: Iterable[Completion], paused: bool) -> None:
        """A paused one holds nothing on the device. It goes on as a preempted one does."""
        self._pauses.extend((completion, paused) for completion in completions)

    @property
    def awaits_device(self) -> bool:
        """Whether `advance` would only wait."""
        try:
            return not all(it.is_done() for it in self._due or ())
        except RuntimeError as error:
            self._keep_pinned_buffers(error)
            raise

    def advance(self, streamed: Iterable[Completion] = (), *, wait: bool = True) -> list[Delta]:
        """Launch the next step, read the one before it, and return what is new in `streamed`.

        Without `wait`, a step that is not done yet is left for the next call to read.
        """
        with self._turn(), self._lock:
            try:
                if self._due is None:
                    self._take_requests()
                    self._launch()
                if wait or not self.awaits_device:
                    self._read()
            except BaseException as error:
                self._keep_pinned_buffers(error)
                self._start_over()
                raise
            return [delta for it in streamed if (delta := it.take_delta()) is not None]

    def between_steps(self, action: Callable[[], Result]) -> Result:
        with self._turn(), self._lock:
            return action()

    def prepare(self) -> None:
        with self._turn(), self._lock, self.runner.executor.on_device():
            self.runner.prepare()

    def forget_prefixes(self) -> None:
        with self._turn(), self._lock:
            self._take_requests()
            self._scheduler.cache.forget()

    def stats(self) -> EngineStats:
        with self._turn(), self._lock:
            self._take_requests()
            scheduler = self._scheduler
            by_kind = {
                it: StepCounts(self._steps[it, True], self._steps[it, False]) for it in get_args(StepKind)
            }
            return EngineStats(
                graphs=self.runner.executor.graph_stats(),
                steps=self._steps.total(),
                replayed_steps=sum(it.replayed for it in by_kind.values()),
                decode_steps=sum(by_kind["decode"]),
                steps_by_kind=by_kind,
                prefill_tokens=self._counts["prefill_tokens"],
                generated_tokens=self._counts["generated_tokens"],
                drafted_tokens=self._speculator.drafted_tokens if self._speculator else 0,
                accepted_tokens=self._speculator.accepted_tokens if self._speculator else 0,
                preemptions=scheduler.preemptions,
                reused_tokens=scheduler.reused_tokens,
                running=len(scheduler.running),
                waiting=len(scheduler.waiting),
                free_pages=scheduler.cache.available_pages,
                cached_pages=len(scheduler.cache.idle_pages),
                total_pages=self._limits.pages,
                free_slots=scheduler.free_slots,
                cached_slots=len(scheduler.cache.idle_slots),
                total_slots=self._limits.slots,
            )

    def close(self) -> None:
        with self._turn(), self._lock:
            self.runner.close()

    def _turn(self) -> AbstractContextManager[object]:
        """Locks are not fair. So whoever finds ours taken holds a turnstile, which the taker must pass."""
        with self._turnstile:
            return self._turnstile if self._lock.locked() else nullcontext()

    def _take_requests(self) -> None:
        while self._arrived:
            completion = self._arrived[0]  # It leaves the queue last, in case of an interrupt.
            if completion.finish_reason is None:
                self._unfinished[completion] = None
                self._scheduler.add(completion)
            self._arrived.popleft()
        while self._pauses:
            completion, paused = self._pauses[0]
            if completion.finish_reason is None and paused:
                self._paused.add(completion)
                self._scheduler.remove(completion)
            elif completion.finish_reason is None and completion in self._paused:
                self._scheduler.add(completion)
                self._paused.remove(completion)
            self._pauses.popleft()
        while self._cancelled:
            completion = self._cancelled[0]
            completion.finish_reason = completion.finish_reason or "abort"
            self._retire(completion)
            self._cancelled.popleft()

    def _launch(self) -> None:
        plan = self._scheduler.plan()
        self._due, self._in_flight = self._in_flight, []
        with self.runner.executor.on_device():
            self._in_flight, replayed = self.runner.launch(plan)
        for launched in self._in_flight:
            self._held.logits |= launched.held
        if self._in_flight:
            self._steps[plan.kind, replayed] += 1
            self._counts["prefill_tokens"] += sum(
                1 if row.tentative else row.size
                for row in plan.rows + plan.verified
                if row.start < row.sequence.given
            )

    def _read(self) -> None:
        due, self._due = self._due or [], None
        delivered = [completion for it in due for completion in it.deliver(self._speculator)]
        self._counts["generated_tokens"] += len(delivered)
        self._settle(delivered)
        for completion in (completion for it in due for completion in it.voided):
            self._queue_again(completion)
        if self._held.logits:
            with self.runner.executor.on_device():
                self._sample_held()

    def _sample_held(self) -> None:
        ready, failed = self._held.take_ready(idle=not self._in_flight)
        self._settle(failed)
        if ready:
            self._in_flight.append(self.runner.sample_held(ready))

    def _settle(self, changed: Iterable[Completion]) -> None:
        for completion in changed:
            completion.note_change()
            if completion.finish_reason is not None:
                self._retire(completion)

    def _queue_again(self, completion: Completion) -> None:
        self._scheduler.remove(completion)
        completion.void = completion.unread > 0
        if completion not in self._paused:
            self._scheduler.add(completion)

    def _retire(self, completion: Completion) -> None:
        self._scheduler.remove(completion)
        self._unfinished.pop(completion, None)
        self._paused.discard(completion)

    def _keep_pinned_buffers(self, error: BaseException) -> None:
        """Unread results hold some, and the frames of the error's traceback hold the rest."""
        self.runner.executor.transfers.keep_if_failed(self._in_flight, self._due, error)

    def _start_over(self) -> None:
        """Ctrl-C can land anywhere. Tokens already read are sound, and all else follows from them."""
        self._in_flight, self._due, self._held = [], None, HeldRows()
        for completion in self._unfinished:
            completion.void = False
            if completion.guide:
                completion.guide.restart()
            if completion.looping:  # An interrupt may have left a depth whose token was never added.
                del completion.looping.exits[len(completion.token_ids) - completion.prompt_length :]
            if completion.finish_reason is None:
                completion.check_finished()
            completion.note_change()
        self._unfinished = {
            completion: None for completion in self._unfinished if completion.finish_reason is None
        }
        self._scheduler.start_over([it for it in self._unfinished if it not in self._paused])
        for completion in self._paused:
            completion.unread = 0
