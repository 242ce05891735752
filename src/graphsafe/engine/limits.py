"""The sizes that an engine is built for."""

from dataclasses import dataclass

from graphsafe.cache.allocator import PAGE_TOKENS, pages_for

_MAX_VERIFIED_TOKENS = 512  # Each needs its logits, and a step so large gains nothing from drafts.


@dataclass(frozen=True)
class Limits:
    pages: int
    slots: int
    step_tokens: int
    max_length: int
    shares: bool = False  # Whether prefixes are cached.
    recurrent: bool = False
    looped: bool = False
    drafts: int = 0  # The most in a row.
    deterministic: bool = False

    @property
    def spare_slots(self) -> int:
        """Checkpoints may use any free slot. These are theirs even while every sequence is running."""
        return 2 + self.slots // 16 if self.shares and self.recurrent else 0

    @property
    def all_slots(self) -> int:
        return self.slots + self.spare_slots

    @property
    def pages_per_slot(self) -> int:
        return min(pages_for(self.max_length), self.pages)

    @property
    def history_tokens(self) -> int:
        """What the device remembers of each sequence: its last token, or for drafts all of them."""
        return self.pages_per_slot * PAGE_TOKENS + 1 if self.drafts else 1

    @property
    def verified_rows(self) -> int:
        tokens = min(self.step_tokens, _MAX_VERIFIED_TOKENS)
        return min(self.slots, tokens // (self.drafts + 1)) if self.drafts else 0
