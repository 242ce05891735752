"""Decides what each step computes. It deals in integers, and plans one step ahead of the results.

The oldest sequence always advances: it may take the pages of every younger one, and a sequence that
could not fit alone is never added. Waiting sequences hold nothing.
"""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

from graphsafe.cache.allocator import PAGE_TOKENS, Allocator, pages_for
from graphsafe.engine.dispatch import StepKind, step_kind


@dataclass(eq=False)
class Sequence:
    token_ids: list[int]  # The prompt, then the tokens that have been read back.
    max_length: int
    computed: int = 0  # Tokens whose state exists once the launched steps have run.
    unread: int = 0  # Tokens that launched steps will sample, and only the device knows.
    slot: int = 0
    pages: list[int] = field(default_factory=list)


AnySequence = TypeVar("AnySequence", bound=Sequence)


class Row(NamedTuple, Generic[AnySequence]):
    sequence: AnySequence
    start: int
    size: int
    samples: bool


@dataclass
class Plan(Generic[AnySequence]):
    rows: list[Row[AnySequence]] = field(default_factory=list)
    tokens: int = 0
    admitted: list[AnySequence] = field(default_factory=list)
    new_pages: list[tuple[int, int, int]] = field(default_factory=list)  # Slot, index in its table, page.

    @cached_property
    def kind(self) -> StepKind:
        return step_kind((row.start, row.size) for row in self.rows)


class Scheduler(Generic[AnySequence]):
    def __init__(self, pages: int, slots: int, step_tokens: int) -> None:
        self.pages, self.slots = Allocator(pages), Allocator(slots)
        self.preemptions = 0
        self._step_tokens = step_tokens
        # Both oldest first, and every running sequence is older than every waiting one.
        self._running: OrderedDict[AnySequence, None] = OrderedDict()
        self._waiting: OrderedDict[AnySequence, None] = OrderedDict()

    def add(self, sequence: AnySequence) -> None:
        if pages_for(sequence.max_length - 1) > self.pages.capacity:  # The last token is never computed.
            raise ValueError("a sequence that can never fit must be refused before it is scheduled")
        self._waiting[sequence] = None

    def remove(self, sequence: AnySequence) -> None:
        """Safe while a launched step still uses its pages: later steps run after that one."""
        self._waiting.pop(sequence, None)
        if sequence in self._running:
            self._release(sequence)

    def plan(self) -> Plan[AnySequence]:
        plan: Plan[AnySequence] = Plan()
        for sequence in list(self._running):
            length = len(sequence.token_ids) + sequence.unread
            if plan.tokens == self._step_tokens or not sequence.slot:  # Full, or the rest were preempted.
                break
            if length >= sequence.max_length:
                continue
            if length > len(sequence.pages) * PAGE_TOKENS:
                while not self.pages.free and sequence.slot:
                    self._preempt(next(reversed(self._running)))
                if not sequence.slot:
                    break
                self._extend(sequence, 1, plan)
            self._add_row(sequence, length, plan)
        self._admit(plan)
        return plan

    def start_over(self, unfinished: list[AnySequence]) -> None:
        """Forget all state and make these wait. It assumes nothing, so it mends an interrupted step."""
        self.pages, self.slots = Allocator(self.pages.capacity), Allocator(self.slots.capacity)
        self._running, self._waiting = OrderedDict(), OrderedDict.fromkeys(unfinished)
        for sequence in unfinished:
            sequence.computed = sequence.unread = sequence.slot = 0
            sequence.pages = []

    def _admit(self, plan: Plan[AnySequence]) -> None:
        while self._waiting and self.slots.free and plan.tokens < self._step_tokens:
            sequence = next(iter(self._waiting))
            needed = pages_for(len(sequence.token_ids))
            # One that was just preempted must learn its last token before it can compute them all again.
            if sequence.unread or needed > self.pages.free:
                return
            self._running[sequence] = self._waiting.pop(sequence)
            (sequence.slot,) = self.slots.take(1)
            self._extend(sequence, needed, plan)
            plan.admitted.append(sequence)
            self._add_row(sequence, len(sequence.token_ids), plan)

    def _add_row(self, sequence: AnySequence, length: int, plan: Plan[AnySequence]) -> None:
        start = sequence.computed
        size = min(length - start, self._step_tokens - plan.tokens)
        samples = start + size == length
        plan.rows.append(Row(sequence, start, size, samples))
        plan.tokens += size
        sequence.computed += size
        sequence.unread += samples

    def _extend(self, sequence: AnySequence, count: int, plan: Plan[AnySequence]) -> None:
        for page in self.pages.take(count):
            plan.new_pages.append((sequence.slot, len(sequence.pages), page))
            sequence.pages.append(page)

    def _preempt(self, sequence: AnySequence) -> None:
        self._release(sequence)
        self._waiting[sequence] = None
        self._waiting.move_to_end(sequence, last=False)
        self.preemptions += 1

    def _release(self, sequence: AnySequence) -> None:
        del self._running[sequence]
        self.pages.give_back(sequence.pages)
        self.slots.give_back([sequence.slot])
        sequence.pages, sequence.slot, sequence.computed = [], 0, 0
