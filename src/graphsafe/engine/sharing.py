"""Decides where a prompt leaves checkpoints, and who waits for whose, so that a prefix is computed once."""

from __future__ import annotations

from bisect import bisect_right, insort
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import compress, count
from operator import ne

from graphsafe.cache.prefix import Match, PrefixCache
from graphsafe.engine.plans import Sequence

_WORTH_SHARING = 16  # Tokens. Fewer are computed again sooner than another step would pass.


@dataclass
class _Prompt:
    length: int
    recorded: int
    stops: list[int]  # The checkpoints still to be made, in order.


class Sharing:
    def __init__(self, cache: PrefixCache) -> None:
        self._cache, self._recurrent = cache, cache.recurrent
        self._prompts: dict[Sequence, _Prompt] = {}  # Of running sequences, until they are in the cache.
        self._followers: dict[Sequence, tuple[Sequence, int]] = {}  # Whose checkpoint each awaits, and which.

    def awaited(self, sequence: Sequence) -> int:
        """The length of the checkpoint that it still waits for, or 0."""
        leader, stop = self._followers.get(sequence, (sequence, 0))
        return stop if leader in self._prompts and stop in self._prompts[leader].stops else 0

    def follow(self, sequence: Sequence, match: Match) -> int:
        """If a running prompt is about to compute more of this one than the cache has, wait for that."""
        if (least := match.length + _WORTH_SHARING) > sequence.reusable:
            return 0
        # Each of a step's prompts meets all before it, so one token rules most of them out cheaply.
        last, token = least - 1, sequence.token_ids[least - 1]
        alike = [it for it in self._prompts if len(it.token_ids) > last and it.token_ids[last] == token]
        for leader in alike:
            prompt = self._prompts[leader]
            if not (common := _common_length(sequence, leader, least)):
                continue
            # Keys and values stay where they were written, but a recurrence overwrites its state.
            if common >= (leader.computed if self._recurrent else prompt.recorded + 1):
                self._add_stop(prompt, common, match.length)
            if stop := max((it for it in prompt.stops if least <= it <= common), default=0):
                self._followers[sequence] = leader, stop
                return stop
        return 0

    def begin(self, sequence: Sequence, match: Match, next_in_line: Iterable[Sequence]) -> None:
        self._followers.pop(sequence, None)
        length = len(sequence.token_ids)
        prompt = self._prompts[sequence] = _Prompt(length, match.length, [])
        points = {*sequence.branch_points, length - 1}
        if self._recurrent:
            least = match.length + _WORTH_SHARING
            # Where it parts from an earlier sequence, a third is likely to.
            points |= {match.seen, *(_common_length(other, sequence, least) for other in next_in_line)}
        for point in sorted(points):
            self._add_stop(prompt, point, match.length)

    def row_end(self, sequence: Sequence, end: int) -> int:
        """A recurrent model's row may not pass a checkpoint."""
        prompt = self._prompts.get(sequence) if self._recurrent else None
        return min(end, prompt.stops[0]) if prompt and prompt.stops else end

    def copies_state(self, sequence: Sequence) -> bool:
        """Whether a checkpoint is still to be made of its slot, which must then hold no drafts."""
        return self._recurrent and sequence in self._prompts and bool(self._prompts[sequence].stops)

    def record_prompts(self, slot_copies: list[tuple[int, int]]) -> None:
        """Give the cache what the launched steps compute."""
        for sequence, prompt in list(self._prompts.items()):
            passed = bisect_right(prompt.stops, sequence.computed)
            checkpoints = dict.fromkeys(prompt.stops[:passed], 0)
            if self._recurrent and passed:
                checkpoints = {sequence.computed: self._cache.take_slot()}
                slot_copies.append((sequence.slot, checkpoints[sequence.computed]))
            if passed or sequence.computed > prompt.recorded:
                self._record(sequence, checkpoints)
            prompt.recorded, prompt.stops = sequence.computed, prompt.stops[passed:]
            if sequence.computed >= prompt.length:
                del self._prompts[sequence]

    def end(self, sequence: Sequence) -> bool:
        """Give the cache what a sequence leaves behind. Returns whether that includes its slot."""
        self._followers.pop(sequence, None)
        self._prompts.pop(sequence, None)
        if sequence.computed < _WORTH_SHARING or not sequence.cacheable:
            return False
        known = len(sequence.token_ids)  # One less than it has computed, if it is cancelled in mid-step.
        keeps_slot = self._recurrent and sequence.computed <= known
        if self._recurrent:
            self._record(sequence, {sequence.computed: sequence.slot} if keeps_slot else {})
        else:
            self._record(sequence, {min(sequence.computed, known - 1): 0})
        return keeps_slot

    def distrust(self, failed: Sequence, running: Iterable[Sequence]) -> None:
        """Take back what this one gave the cache. Those that share that must not give it again."""
        pages = self._cache.discard(failed.variant, failed.token_ids, failed.reused or 0)
        for sequence in running:
            if not pages.isdisjoint(sequence.pages):
                sequence.cacheable = False
                self._prompts.pop(sequence, None)

    def _add_stop(self, prompt: _Prompt, point: int, start: int) -> None:
        """A recurrent model pays a step and a slot for each, so it keeps them apart."""
        spacing = _WORTH_SHARING if self._recurrent else 1
        previous = max([start, *(it for it in prompt.stops if it <= point)])
        if point >= max(_WORTH_SHARING, previous + spacing):
            insort(prompt.stops, point)

    def _record(self, sequence: Sequence, checkpoints: dict[int, int]) -> None:
        length = min(sequence.computed, sequence.shareable)
        if sequence.adaptive:
            checkpoints = {min(position, length): 0 for position in checkpoints}
        self._cache.record(sequence.variant, sequence.token_ids, sequence.pages, length, checkpoints)


def _common_length(follower: Sequence, leader: Sequence, least: int) -> int:
    """How much of the leader's tokens the follower could reuse, or 0 if that is less than `least`."""
    own, other = follower.token_ids, leader.token_ids
    most = min(follower.reusable, leader.shareable)
    if most < least or own[least - 1] != other[least - 1] or follower.variant != leader.variant:
        return 0
    common = min(most, next(compress(count(), map(ne, own, other)), most))
    return common if common >= least else 0
