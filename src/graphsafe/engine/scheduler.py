"""Decides what each step computes. It deals in integers, and plans one step ahead of the results.

The sequence that has run longest always advances: it may take the pages of every other, and one that could
not fit alone is never added. Waiting sequences hold nothing, and start in order. One that waits for another's
prefix is overtaken only with the room that it would leave.
"""

from __future__ import annotations

from collections import OrderedDict
from itertools import islice
from typing import Generic

from graphsafe.cache.allocator import PAGE_TOKENS, pages_for
from graphsafe.cache.prefix import Match, PrefixCache
from graphsafe.engine.limits import Limits
from graphsafe.engine.plans import AnySequence, Plan, Row
from graphsafe.engine.sharing import Sharing
from graphsafe.engine.speculation import Speculator

_LOOK_AHEAD = 32  # How many waiting sequences a new one is compared with.


class Scheduler(Generic[AnySequence]):
    def __init__(self, limits: Limits, speculator: Speculator | None = None) -> None:
        self.preemptions = self.reused_tokens = 0
        self._pages, self._slots, self._step_tokens = limits.pages, limits.slots, limits.step_tokens
        self._shares, self._spare_slots, self._speculator = limits.shares, limits.spare_slots, speculator
        self.start_over([])

    def start_over(self, unfinished: list[AnySequence]) -> None:
        """Forget all state and make these wait. It assumes nothing, so it mends an interrupted step."""
        recurrent = self._spare_slots > 0  # Only such a model is given any.
        self.cache = PrefixCache(self._pages, self._slots + self._spare_slots, recurrent=recurrent)
        self._sharing = Sharing(self.cache)
        self.running: OrderedDict[AnySequence, None] = OrderedDict()  # In the order of their admission.
        self.waiting: OrderedDict[AnySequence, None] = OrderedDict.fromkeys(unfinished)
        for sequence in unfinished:
            sequence.computed = sequence.drafted = sequence.unread = sequence.slot = 0
            sequence.pages, sequence.held = [], False

    @property
    def free_slots(self) -> int:
        return self.cache.available_slots - self._spare_slots

    def add(self, sequence: AnySequence) -> None:
        if pages_for(sequence.max_length - 1) > self._pages:  # The last token is never computed.
            raise ValueError("a sequence that can never fit must be refused before it is scheduled")
        self.waiting[sequence] = None

    def remove(self, sequence: AnySequence) -> None:
        """Safe while a launched step still uses its pages: later steps run after that one."""
        if sequence in self.running:
            self._release(sequence)
        elif sequence in self.waiting:
            del self.waiting[sequence]
            self._sharing.end(sequence)
        if not sequence.cacheable:
            self._sharing.distrust(sequence, self.running)

    def plan(self) -> Plan[AnySequence]:
        """Its copies must be made even if it has no rows."""
        plan: Plan[AnySequence] = Plan()
        self._sharing.record_prompts(plan.slot_copies)
        self._fill(plan)
        return plan

    def _fill(self, plan: Plan[AnySequence]) -> None:
        self._add_rows(plan)
        if self._speculator and plan.kind == "decode":
            self._add_drafts(plan, self._speculator)

    def _add_rows(self, plan: Plan[AnySequence]) -> None:
        for sequence in list(self.running):
            length = len(sequence.token_ids) + sequence.unread
            if plan.tokens == self._step_tokens or not sequence.slot:  # Full, or the rest were preempted.
                break
            if length >= sequence.max_length or sequence.held:
                continue
            if length > len(sequence.pages) * PAGE_TOKENS:
                while not self.cache.available_pages and sequence.slot:
                    self._preempt(next(reversed(self.running)))
                if not sequence.slot:
                    break
                self._extend(sequence, self.cache.take_pages(1), plan)
            self._add_row(sequence, length, plan)
        if self.waiting and self.free_slots:
            self._admit(plan)

    def _admit(self, plan: Plan[AnySequence]) -> None:
        line, promised_pages = list(islice(self.waiting, self.free_slots + _LOOK_AHEAD)), 0
        for place, sequence in enumerate(line[: self.free_slots], 1):
            # One that was just preempted must learn its last token before it can compute them all again.
            if sequence.unread:
                return
            needed, awaited = pages_for(len(sequence.token_ids)), self._sharing.awaited(sequence)
            if not awaited:
                match = self.cache.find(sequence.variant, sequence.token_ids, sequence.reusable)
                awaited = self._sharing.follow(sequence, match)
            if awaited:
                promised_pages += needed - awaited // PAGE_TOKENS
                continue
            room = self.cache.available_pages - promised_pages
            if plan.tokens == self._step_tokens or self.cache.cost(match, needed) > room:
                return
            self._start(sequence, match, plan)
            if self._shares and sequence.cacheable:
                self._sharing.begin(sequence, match, line[place : place + _LOOK_AHEAD])
            self._add_row(sequence, len(sequence.token_ids), plan)

    def _start(self, sequence: AnySequence, match: Match, plan: Plan[AnySequence]) -> None:
        self.running[sequence] = self.waiting.pop(sequence)
        self.cache.hold(match)
        own = self.cache.take_pages(pages_for(len(sequence.token_ids)) - len(match.shared))
        sequence.slot, sequence.computed = self.cache.take_slot(), match.length
        sequence.given, sequence.borrowed = len(sequence.token_ids), match.length
        self._extend(sequence, match.shared + own, plan)
        if match.page not in (0, own[0]):  # It may have evicted its own source.
            plan.page_copies.append((match.page, own[0]))
        if match.slot not in (0, sequence.slot):
            plan.slot_copies.append((match.slot, sequence.slot))
        plan.admitted.append(sequence)
        if sequence.reused is None:
            sequence.reused = match.length
            self.reused_tokens += match.length

    def _add_row(self, sequence: AnySequence, length: int, plan: Plan[AnySequence]) -> None:
        start = sequence.computed
        if (size := length - start) > 1:
            size = self._sharing.row_end(sequence, start + min(size, self._step_tokens - plan.tokens)) - start
        plan.tokens += size
        self._finish(Row(sequence, start, size, start + size == length), plan.rows)

    def _finish(self, row: Row[AnySequence], rows: list[Row[AnySequence]]) -> None:
        rows.append(row)
        sequence = row.sequence
        sequence.computed += row.size
        sequence.unread += row.size if row.tentative else row.samples
        sequence.held = row.samples and sequence.guided

    def _add_drafts(self, plan: Plan[AnySequence], speculator: Speculator) -> None:
        rooms = [
            speculator.room(it.sequence, it.start)
            if it.samples and not self._sharing.copies_state(it.sequence)
            else 0
            for it in plan.rows
        ]
        able = [row.sequence for row, room in zip(plan.rows, rooms, strict=True) if room]
        if not speculator.pays(able, len(rooms), len(rooms) - len(able)):
            return
        rows = []
        for row, room in zip(plan.rows, rooms, strict=True):
            drafts = self._allow_drafts(row.sequence, row.start, room, plan) if room else 0
            row.sequence.computed += drafts
            row.sequence.unread += drafts
            rows.append(row._replace(size=1 + drafts, tentative=drafts > 0))
        if tentative := [row for row in rows if row.tentative]:
            plan.before = speculator.drafting(tentative)
            plan.rows, plan.verified = [], rows

    def _allow_drafts(self, sequence: AnySequence, start: int, drafts: int, plan: Plan[AnySequence]) -> int:
        """How many of the drafts after the token at `start` can be made now, and have free pages."""
        assert self._speculator is not None
        if not self._speculator.catch_up(sequence, start, plan, self.cache.drafted_pages):
            return 0
        length = start + 1
        if (missing := min(pages_for(length + drafts) - len(sequence.pages), self.cache.available_pages)) > 0:
            self._extend(sequence, self.cache.take_pages(missing), plan)
        return min(drafts, len(sequence.pages) * PAGE_TOKENS - length)

    def _extend(self, sequence: AnySequence, pages: list[int], plan: Plan[AnySequence]) -> None:
        plan.new_pages += [(sequence.slot, *entry) for entry in enumerate(pages, len(sequence.pages))]
        sequence.pages += pages

    def _preempt(self, sequence: AnySequence) -> None:
        self._release(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
        self.preemptions += 1

    def _release(self, sequence: AnySequence) -> None:
        del self.running[sequence]
        if not (self._shares and self._sharing.end(sequence)):
            self.cache.slots.give_back([sequence.slot])
        self.cache.release_pages(sequence.pages)
        sequence.unread -= sequence.held  # That token will never be sampled.
        sequence.slot = sequence.computed = sequence.drafted = 0
        sequence.pages, sequence.held = [], False
