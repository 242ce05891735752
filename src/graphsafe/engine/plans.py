"""What the scheduler works on and what it decides, in plain integers."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

from graphsafe.engine.dispatch import StepKind, step_kind


@dataclass(eq=False)
class Sequence:
    token_ids: list[int]  # The prompt, then the tokens that have been read back.
    max_length: int
    variant: int = 0  # Equal tokens have equal state only within a variant.
    branch_points: tuple[int, ...] = ()  # Lengths from which others are likely to go on differently.
    guided: bool = False  # The host has a say between its forward pass and its sampling.

    computed: int = 0  # Tokens whose state exists once the launched steps have run.
    unread: int = 0  # Tokens that launched steps will sample, and only the device knows.
    held: bool = False  # It is guided, and its last logits have not been sampled yet.
    reused: int | None = None  # The tokens that the cache gave it when it first ran.
    slot: int = 0
    pages: list[int] = field(default_factory=list)

    @property
    def reusable(self) -> int:
        """How many tokens may come from the cache. The last must be computed, for its logits."""
        return len(self.token_ids) - 1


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
    # Source and target, before the rows run. Pages are copied all at once, and slots in this order.
    page_copies: list[tuple[int, int]] = field(default_factory=list)
    slot_copies: list[tuple[int, int]] = field(default_factory=list)

    @cached_property
    def kind(self) -> StepKind:
        return step_kind((row.start, row.size) for row in self.rows)
