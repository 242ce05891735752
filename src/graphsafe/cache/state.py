"""The state that a model declares, one entry for each thing that a layer remembers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from graphsafe.cache.allocator import PAGE_TOKENS


class StateSpec(Protocol):
    """State may grow with the pages, as keys and values do, or with the slots, as a recurrence does.

    Each spec is the key to a tensor of its own, so two of one shape are not equal.
    """

    @property
    def dtype(self) -> torch.dtype: ...

    def shape(self, pages: int, slots: int) -> tuple[int, ...]: ...


@dataclass(frozen=True, eq=False)
class KVPlane:
    """The keys and values of one pass through one attention layer. All planes share one page table."""

    kv_heads: int
    head_width: int
    dtype: torch.dtype

    def shape(self, pages: int, slots: int) -> tuple[int, ...]:
        return (2, pages, PAGE_TOKENS, self.kv_heads, self.head_width)


@dataclass(frozen=True, eq=False)
class SlotState:
    """A fixed amount for each running sequence. Nothing clears it for the next owner."""

    sizes: tuple[int, ...]
    dtype: torch.dtype

    def shape(self, pages: int, slots: int) -> tuple[int, ...]:
        return (slots, *self.sizes)


def state_bytes(specs: Sequence[StateSpec], pages: int, slots: int) -> int:
    return sum(math.prod(spec.shape(pages, slots)) * spec.dtype.itemsize for spec in specs)


def allocate_state(
    specs: Sequence[StateSpec], pages: int, slots: int, device: torch.device
) -> dict[StateSpec, torch.Tensor]:
    """Unfilled, with room for the reserved page and slot. Kernels read only what they have written."""
    return {it: torch.empty(it.shape(pages + 1, slots + 1), dtype=it.dtype, device=device) for it in specs}
