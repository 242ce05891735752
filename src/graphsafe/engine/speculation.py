"""Decides when drafts are worth verifying, and plans the passes that make them. It deals in integers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Literal

from graphsafe.cache.allocator import PAGE_TOKENS
from graphsafe.engine.hindsight import would_have_accepted
from graphsafe.engine.limits import Limits
from graphsafe.engine.plans import AnySequence, Pass, Row, Sequence

_NEWS_WEIGHT = 0.3  # Of the last step, in a sequence's expected gain.
# What that gain recovers in a plain step. Over `_NEWS_WEIGHT`, it is the share of time spent on probes.
_RECOVERY = 0.006


@dataclass(frozen=True)
class Speculation:
    """A checked `speculative_config`, with an estimate of what drafts cost on this model and device."""

    method: Literal["ngram", "draft_model", "self"]
    drafts: int
    lookup: tuple[int, int]  # The shortest and the longest match.
    draft_loops: int  # 0 unless the method is "self".
    context_length: int  # Of whatever drafts.
    step_cost: float | None  # The user's figure, which replaces those below.
    verify_cost: float  # Of drafts over as many plain rows.
    lone_row_cost: float  # A further factor for a row that would have had the kernels for one token.
    ridge_tokens: int  # A step of this many tokens takes twice as long as one of none.
    draft_cost: float  # Of one pass of the draft model.


class Speculator:
    def __init__(self, settings: Speculation, limits: Limits) -> None:
        self.settings, self._limits = settings, limits
        self.drafted_tokens = self.accepted_tokens = 0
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
        cost, most = self._cost(sequences[0], rows), self.settings.drafts + 1
        for sequence in sequences:
            sequence.gain = sequence.gain or min((cost + most) / 2, most)
        if sum(it.gain for it in sequences) + bystanders >= cost * (len(sequences) + bystanders):
            return True
        if cost <= most:
            self._reconsider(sequences)
        return False

    def observe(self, sequence: Sequence, drafts: int, accepted: int) -> None:
        self.drafted_tokens += drafts
        self.accepted_tokens += accepted
        _learn(sequence, accepted)

    def drafting(self, rows: list[Row[AnySequence]], drafted_pages: set[int]) -> list[Pass[AnySequence]]:
        """What leaves these rows' drafts on the device."""
        if self.settings.method == "ngram":
            return [Pass("look_up", rows)]
        passes = [*self._catching_up(rows, drafted_pages)]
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
            _learn(sequence, would_have_accepted(sequence, settings.drafts, *settings.lookup))
            return
        for sequence in sequences:
            sequence.gain = min(sequence.gain + _RECOVERY, settings.drafts + 1)

    def _catching_up(
        self, rows: list[Row[AnySequence]], drafted_pages: set[int]
    ) -> Iterator[Pass[AnySequence]]:
        """A draft model sees a prompt, or steps that had no drafts, only once it is needed."""
        behind: list[Row[AnySequence]] = []
        room = self._limits.step_tokens
        for sequence, start, *_ in rows:
            if not (done := sequence.drafted):
                pages = sequence.pages[: min(start, sequence.given) // PAGE_TOKENS]
                done = len([*takewhile(drafted_pages.__contains__, pages)]) * PAGE_TOKENS
                drafted_pages.update(pages)
            while done < start:
                size = min(start - done, room)
                behind.append(Row(sequence, start, size, False, ahead=done - start))
                done, room = done + size, room - size
                if not room:
                    yield Pass("follow", behind)
                    behind, room = [], self._limits.step_tokens
        yield Pass("follow", behind)

    def _cost(self, sequence: Sequence, rows: int) -> float:
        """Of a step with drafts, in plain steps. It is never timed, so that a schedule can be repeated."""
        settings, size = self.settings, self.settings.drafts + 1
        if settings.step_cost is not None:
            return settings.step_cost
        verify = settings.verify_cost * (settings.ridge_tokens + rows * size) / (settings.ridge_tokens + rows)
        verify *= settings.lone_row_cost if rows == 1 else 1
        shallow = settings.draft_loops / sequence.looping.most if sequence.looping else 0
        return size * (settings.draft_cost + shallow) + verify * (1 - shallow)


def _learn(sequence: Sequence, accepted: int) -> None:
    sequence.gain += _NEWS_WEIGHT * (accepted + 1 - sequence.gain)
