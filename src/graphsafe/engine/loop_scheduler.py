"""The scheduler of a looped model, whose step is one loop. Its rows may each be at another depth.

Each sequence follows an itinerary: a generator that adds its rows to the step being planned, and then yields.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from graphsafe.engine.limits import Limits
from graphsafe.engine.plans import AnySequence, Exit, Looping, Pass, Plan, Row, Stage
from graphsafe.engine.scheduler import Scheduler
from graphsafe.engine.speculation import Speculator
from graphsafe.kernels.plan import FROM_DEVICE

_STAGES: tuple[Stage, ...] = ("enter", "loop", "propose")
_CODAS_PER_TOKEN = 8  # At most, where a coda costs about as much as a loop, and rows exit at all times.


class LoopScheduler(Scheduler[AnySequence]):
    def __init__(
        self, limits: Limits, speculator: Speculator | None, *, loops: int, bare: bool, shared_plane: bool
    ) -> None:
        """A `bare` model has no layers outside its loop, so it costs little to enter and leave."""
        self._bare, self._shared_plane = bare, shared_plane
        self._coda_spacing = 1 if bare else loops // _CODAS_PER_TOKEN
        super().__init__(limits, speculator)

    def start_over(self, unfinished: list[AnySequence]) -> None:
        super().start_over(unfinished)
        self._itineraries: dict[AnySequence, Iterator[None]] = {}
        self._at_coda: dict[AnySequence, Exit | None] = {}
        self._since_coda = 0

    def _fill(self, plan: Plan[AnySequence]) -> None:
        self._plan, self._unplanned = plan, len(self.running)
        self._rows: defaultdict[Stage, list[Row[AnySequence]]] = defaultdict(list)
        self._to_draft: list[Row[AnySequence]] = []
        self._add_rows(plan)
        if self._speculator and self._to_draft:
            plan.before += self._speculator.drafting(self._to_draft)
        plan.before += [Pass(stage, self._rows[stage]) for stage in _STAGES]
        self._since_coda += 1
        if self._at_coda and (plan.rows or self._since_coda >= self._coda_spacing or not self._rows["loop"]):
            for sequence, left in self._at_coda.items():
                self._finish(
                    Row(sequence, sequence.computed, 1, True, depth=FROM_DEVICE, exit=left), plan.rows
                )
            self._at_coda = {}
        if plan.rows or not self.running:
            self._since_coda = 0

    def _add_row(self, sequence: AnySequence, length: int, plan: Plan[AnySequence]) -> None:
        self._unplanned = max(self._unplanned - 1, 0)
        plan.tokens += 1  # Its own even if it waits, so that a long prompt leaves room for every other row.
        if sequence in self._at_coda:
            return
        if sequence not in self._itineraries:
            assert sequence.looping is not None
            self._itineraries[sequence] = self._itinerary(sequence, sequence.looping, length)
        if next(self._itineraries[sequence], True):
            del self._itineraries[sequence]

    def _release(self, sequence: AnySequence) -> None:
        self._itineraries.pop(sequence, None)
        self._at_coda.pop(sequence, None)
        super()._release(sequence)

    def _itinerary(self, sequence: AnySequence, looping: Looping, length: int) -> Iterator[None]:
        start, prompt = sequence.computed, looping.prompt_length
        if start < length - 1 or start == 0 or (start < prompt and sequence.adaptive):
            if start < prompt and (self._shared_plane or length == prompt):
                return self._known_tokens(sequence, prompt, looping.most, samples=length == prompt)
            # It was preempted. The device knows where its tokens left, except for the last.
            if self._shared_plane:
                return self._known_tokens(
                    sequence, start + 1, looping.exits[start + 1 - prompt], samples=False
                )
            return self._known_tokens(sequence, length - 1, looping.most, samples=False)
        if (speculator := self._speculator) and (room := speculator.room(sequence, start)):
            pays = speculator.pays([sequence], len(self.running))
            if pays and (drafts := self._allow_drafts(sequence, start, room, self._plan)):
                return self._with_drafts(sequence, looping, drafts, speculator.settings.draft_loops)
        if sequence.adaptive and self._bare and not sequence.guided and start >= sequence.given:
            return self._whatever_is_next(sequence)
        return self._one_token(sequence, looping)

    def _known_tokens(self, sequence: AnySequence, end: int, loops: int, *, samples: bool) -> Iterator[None]:
        """All go through a loop before any goes through the next, so that chunks change nothing."""
        start = sequence.computed
        for depth, offset, size in self._pieces(end - start, range(loops)):
            row = Row(sequence, start + offset, size, samples and start + offset + size == end, depth=depth)
            self._loop(row, enters=depth == 0)
            if depth == loops - 1:
                self._finish(row, self._plan.rows)
                if row.start + size == end:
                    return
            yield

    def _one_token(self, sequence: AnySequence, looping: Looping) -> Iterator[None]:
        """After an early exit, the device masks the loop that was queued before the host could know."""
        left = Exit(sequence.slot) if sequence.adaptive else None
        for depth in range(looping.most):
            if depth:
                yield
            if left and left.loops:
                break
            self._loop(
                Row(sequence, sequence.computed, 1, False, depth=FROM_DEVICE, exit=left), enters=not depth
            )
        self._at_coda[sequence] = left

    def _whatever_is_next(self, sequence: AnySequence) -> Iterator[None]:
        """The row is offered every stage, and the device lets it into those that it is ready for."""
        row = Row(sequence, sequence.computed, 1, True, depth=FROM_DEVICE, exit=Exit(sequence.slot))
        self._loop(row, enters=True)
        self._finish(row, self._plan.rows)
        yield from ()

    def _with_drafts(
        self, sequence: AnySequence, looping: Looping, drafts: int, draft_loops: int
    ) -> Iterator[None]:
        """The model's own drafts have had their first loops when they are verified."""

        def row(size: int, ahead: int = 0, depth: int = 0) -> Row[AnySequence]:
            return Row(sequence, sequence.computed, size, True, size > 1, ahead, depth)

        if not draft_loops:
            self._to_draft.append(row(drafts + 1))
        for ahead in range(drafts + 1):
            for depth in range(draft_loops):
                self._loop(row(1, ahead, depth), enters=depth == 0)
                if depth == draft_loops - 1 and ahead < drafts:
                    self._rows["propose"].append(row(1, ahead))
                yield
        for depth, ahead, size in self._pieces(drafts + 1, range(draft_loops, looping.most)):
            self._loop(row(size, ahead, depth), enters=depth == 0)
            if depth < looping.most - 1 or ahead + size <= drafts:
                yield
        self._finish(row(drafts + 1), self._plan.verified)

    def _pieces(self, tokens: int, depths: range) -> Iterator[tuple[int, int, int]]:
        """Depth, offset and size. Each is as large as the step that asks for it allows."""
        for depth in depths:
            offset = 0
            while offset < tokens:
                spare = max(0, self._step_tokens - self._plan.tokens - self._unplanned)
                size = min(tokens - offset, 1 + spare)
                self._plan.tokens += size - 1
                yield depth, offset, size
                offset += size

    def _loop(self, row: Row[AnySequence], *, enters: bool) -> None:
        if enters:
            self._rows["enter"].append(row)
        self._rows["loop"].append(row)
        if row.exit:
            self._plan.watched.append(row.exit)
