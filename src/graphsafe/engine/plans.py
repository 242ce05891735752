"""What the scheduler works on and what it decides, in plain integers."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Generic, Literal, NamedTuple, TypeVar

from graphsafe.engine.dispatch import StepKind, step_kind

# What a graph does with its rows. An ordinary model's step is "finish" alone.
Stage = Literal["look_up", "follow", "propose", "enter", "loop", "finish", "verify"]


@dataclass
class Looping:
    """How deep a sequence goes in a looped model. Its prompt always goes `most` loops."""

    least: int
    most: int
    threshold: float | None  # None for a fixed depth.
    seed: int  # Of the random start.
    prompt_length: int
    exits: list[int] = field(default_factory=list)  # The loops that led to each generated token.


@dataclass(eq=False, slots=True)
class Sequence:
    """Where the device decides how many tokens a step yields, the counts assume the most until it is read."""

    token_ids: list[int]  # The prompt, then the tokens that have been read back.
    max_length: int
    variant: Hashable = 0  # Equal tokens have equal state only within a variant.
    branch_points: tuple[int, ...] = ()  # Lengths from which others are likely to go on differently.
    guided: bool = False  # The host has a say between its forward pass and its sampling.
    looping: Looping | None = None

    cacheable: bool = True  # False once its state may hold NaN.
    given: int = 0  # The tokens that it had when it got its slot.
    borrowed: int = 0  # Those of them whose state the cache gave it.
    computed: int = 0  # Tokens whose state exists once the launched steps have run.
    drafted: int = 0  # Those of them that a draft model has seen too.
    unread: int = 0  # Tokens that launched steps will sample, and only the device knows.
    held: bool = False  # It is guided, and its last logits have not been sampled yet.
    reused: int | None = None  # The tokens that the cache gave it when it first ran.
    gain: float = 0  # The tokens that a step with drafts is expected to yield; 0 until it is asked for.
    spelled: str = ""  # A character for each of its first tokens, for searching.
    slot: int = 0
    pages: list[int] = field(default_factory=list)

    @property
    def adaptive(self) -> bool:
        return self.looping is not None and self.looping.threshold is not None

    @property
    def shareable(self) -> int:
        """How many tokens have the state that they would have as a prompt. An early exit ends that."""
        if self.looping is None or not self.adaptive:
            return len(self.token_ids)
        exits, most = self.looping.exits, self.looping.most
        full = next((index for index, loops in enumerate(exits) if loops < most), len(exits))
        return self.looping.prompt_length + max(full - 1, 0)

    @property
    def reusable(self) -> int:
        """How many tokens may come from the cache. The last must be computed, for its logits."""
        return min(len(self.token_ids) - 1, self.shareable)

    def take_back(self, tokens: int) -> None:
        """A step yielded this many fewer than it might have."""
        self.unread -= tokens
        if self.slot:
            self.computed -= tokens
            self.drafted = max(self.drafted - tokens, 0)


AnySequence = TypeVar("AnySequence", bound=Sequence)


@dataclass(eq=False, slots=True)
class Exit:
    """Where the host learns, a step late, that a token has left the loop."""

    slot: int
    loops: int = 0


class Row(NamedTuple, Generic[AnySequence]):
    sequence: AnySequence
    start: int
    size: int
    samples: bool
    tentative: bool = False  # Its tokens after the first are drafts.
    ahead: int = 0  # It begins this far past `start`.
    depth: int = 0
    exit: Exit | None = None


class Pass(NamedTuple, Generic[AnySequence]):
    stage: Stage
    rows: list[Row[AnySequence]]


def kind_of(rows: Iterable[Row[AnySequence]]) -> StepKind:
    return step_kind((row.start, row.size, row.tentative) for row in rows)


@dataclass
class Plan(Generic[AnySequence]):
    followed: list[Row[AnySequence]] = field(default_factory=list)  # What a draft model catches up on.
    before: list[Pass[AnySequence]] = field(default_factory=list)
    rows: list[Row[AnySequence]] = field(default_factory=list)  # Those to finish.
    verified: list[Row[AnySequence]] = field(default_factory=list)
    tokens: int = 0
    watched: list[Exit] = field(default_factory=list)
    admitted: list[AnySequence] = field(default_factory=list)
    new_pages: list[tuple[int, int, int]] = field(default_factory=list)  # Slot, index in its table, page.
    # Source and target, before the rows run. Pages are copied all at once, and slots in this order.
    page_copies: list[tuple[int, int]] = field(default_factory=list)
    slot_copies: list[tuple[int, int]] = field(default_factory=list)

    @property
    def passes(self) -> list[Pass[AnySequence]]:
        last = Pass("finish", self.rows), Pass("verify", self.verified)
        return [it for it in (Pass("follow", self.followed), *self.before, *last) if it.rows]

    @property
    def kind(self) -> StepKind:
        """A draft model's catching up does not count."""
        return kind_of(row for stage, rows in self.passes if stage != "follow" for row in rows)
