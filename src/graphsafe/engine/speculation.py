"""Decides when drafts are worth verifying, and plans the passes that make them. It deals in integers."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import count, takewhile
from typing import Literal

from graphsafe.cache.allocator import PAGE_TOKENS
from graphsafe.engine.hindsight import would_have_accepted
from graphsafe.engine.limits import Limits
from graphsafe.engine.plans import AnySequence, Pass, Plan, Row, Sequence

_OWN_WEIGHT, _USUAL_WEIGHT = 0.3, 0.05  # Of the last step, in a sequence's expected gain and in the engine's.
_PROBING = 0.02  # Those gains recover in plain steps, so that failed probes take this share of the time.


@dataclass(frozen=True)
class Speculation:
    """A checked `speculative_config`, with an estimate of what drafts cost on this model and device."""

    method: Literal["ngram", "draft_model", "self"]
    drafts: int
    lookup: tuple[int, int]  # The shortest and the longest match.
    draft_loops: int  # 0 unless the method is "self".
    loops: int  # 1 unless the model is looped.
    fences: frozenset[int]  # Tokens that no draft is accepted past, so that a recurrent state ends with them.
    context_length: int  # Of whatever drafts.
    step_cost: float | None  # The user's figure, which replaces those below.
    verify_cost: float  # Of drafts over as many plain rows.
    lone_row_cost: float  # A further factor for a row that would have had the kernels for one token.
    ridge_tokens: int  # A step of this many tokens takes twice as long as one of none.
    draft_cost: float  # Of one pass of the draft model.

    def cost(self, rows: int, loops: int | None = None) -> float:
        """Of a step with drafts, in plain steps. It is never timed, so that a schedule can be repeated."""
        if self.step_cost is not None:
            return self.step_cost
        size, shallow = self.drafts + 1, self.draft_loops / (loops or self.loops)
        verify = self.verify_cost * (self.ridge_tokens + rows * size) / (self.ridge_tokens + rows)
        verify *= self.lone_row_cost if rows == 1 else 1
        return size * (self.draft_cost + shallow) + verify * (1 - shallow)


class Speculator:
    def __init__(self, settings: Speculation, limits: Limits) -> None:
        self.settings, self._limits = settings, limits
        self.drafted_tokens = self.accepted_tokens = 0
        most = settings.drafts + 1
        self._usual_gain = min((settings.cost(1) + most) / 2, most)  # What a new sequence starts with.
        self._turns = count()

    def room(self, sequence: Sequence, start: int) -> int:
        """How many drafts may follow the token at `start`."""
        too_shallow = sequence.looping and sequence.looping.most <= self.settings.draft_loops
        if sequence.guided or sequence.adaptive or too_shallow:
            return 0
        last = min(sequence.max_length - 2, self.settings.context_length - 1)
        return max(0, min(self.settings.drafts, last - start))

    def pays(self, sequences: list[AnySequence], rows: int, bystanders: int = 0) -> bool:
        """Whether to verify drafts of these, in a step of `rows`. Bystanders only share the cost."""
        if not sequences or rows > self._limits.verified_rows:
            return False
        looping = sequences[0].looping
        cost = self.settings.cost(rows, looping.most if looping else None)
        for sequence in sequences:
            sequence.gain = sequence.gain or self._usual_gain
        if sum(it.gain for it in sequences) + bystanders >= cost * (len(sequences) + bystanders):
            return True
        if cost <= self.settings.drafts + 1:
            self._reconsider(sequences)
        return False

    def observe(self, sequence: Sequence, drafts: int, accepted: int) -> None:
        self.drafted_tokens += drafts
        self.accepted_tokens += accepted
        self._learn(sequence, accepted)

    def note_end(self, sequence: Sequence) -> None:
        """After a fence, the step that is still in flight keeps none of its drafts."""
        if sequence.token_ids[-1] in self.settings.fences:
            sequence.computed = min(sequence.computed, len(sequence.token_ids))

    def catch_up(
        self, sequence: AnySequence, start: int, plan: Plan[AnySequence], drafted_pages: set[int]
    ) -> bool:
        """Show a draft model what it lacks, as far as one step's tokens allow. Returns whether that is all.

        It sees a prompt, or steps that had no drafts, only once it is needed.
        """
        settings = self.settings
        if settings.method != "draft_model" or sequence.drafted == start:
            return True
        pages = sequence.pages[: min(start, sequence.given) // PAGE_TOKENS]
        done = max(sequence.drafted, len([*takewhile(drafted_pages.__contains__, pages)]) * PAGE_TOKENS)
        price = settings.draft_cost * (start - done) / settings.ridge_tokens
        if settings.step_cost is None and price > (sequence.max_length - start) / 2:
            return False
        if size := min(start - done, self._limits.step_tokens - sum(it.size for it in plan.followed)):
            plan.followed.append(Row(sequence, start, size, False, ahead=done - start))
        sequence.drafted = done + size
        drafted_pages.update(pages[: sequence.drafted // PAGE_TOKENS])
        return sequence.drafted == start

    def drafting(self, rows: list[Row[AnySequence]]) -> list[Pass[AnySequence]]:
        """What leaves these rows' drafts on the device."""
        if self.settings.method == "ngram":
            return [Pass("look_up", rows)]
        passes = []
        for ahead in range(self.settings.drafts + 1):
            # The last draft proposes nothing, and is seen only because it may be accepted.
            each = [
                Row(it.sequence, it.start, 1, ahead + 1 < it.size, ahead=ahead)
                for it in rows
                if ahead < it.size
            ]
            passes.append(Pass("propose" if any(it.samples for it in each) else "follow", each))
        for row in rows:
            row.sequence.drafted = row.start + row.size
        return passes

    def _reconsider(self, sequences: list[AnySequence]) -> None:
        """Lookup is judged in hindsight, for one sequence a step. A model's drafts must be tried."""
        settings = self.settings
        if settings.method == "ngram":
            sequence = sequences[next(self._turns) % len(sequences)]
            self._learn(sequence, would_have_accepted(sequence, settings.drafts, *settings.lookup))
            return
        self._usual_gain = min(self._usual_gain + _PROBING * _USUAL_WEIGHT, settings.drafts + 1)
        for sequence in sequences:
            sequence.gain = min(sequence.gain + _PROBING * _OWN_WEIGHT, settings.drafts + 1)

    def _learn(self, sequence: Sequence, accepted: int) -> None:
        sequence.gain += _OWN_WEIGHT * (accepted + 1 - sequence.gain)
        self._usual_gain += _USUAL_WEIGHT * (accepted + 1 - self._usual_gain)
