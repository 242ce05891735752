"""The state that a model declares, one entry for each thing that a layer remembers."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch

from graphsafe.cache.allocator import PAGE_TOKENS

_COPIED_AT_ONCE_BYTES = 128 << 20


class StateSpec(Protocol):
    """State may grow with the pages, as keys and values do, or with the slots, as a recurrence does.

    Each spec is the key to a tensor of its own, so two of one shape are not equal.
    """

    recurrent: ClassVar[bool]  # Whether it is kept by slot.
    axis: ClassVar[int]  # The one that the page or slot indexes.

    @property
    def dtype(self) -> torch.dtype: ...

    def shape(self, pages: int, slots: int) -> tuple[int, ...]: ...


@dataclass(frozen=True, eq=False)
class KVPlane:
    """The keys and values of one pass through one attention layer. All planes share one page table."""

    recurrent: ClassVar[bool] = False
    axis: ClassVar[int] = 1

    kv_heads: int
    head_width: int
    dtype: torch.dtype

    def shape(self, pages: int, slots: int) -> tuple[int, ...]:
        return (2, pages, PAGE_TOKENS, self.kv_heads, self.head_width)


@dataclass(frozen=True, eq=False)
class LoopPlanes:
    """The planes of a looped attention layer: one for each depth."""

    recurrent: ClassVar[bool] = False
    axis: ClassVar[int] = 2

    plane: KVPlane
    loops: int

    @property
    def dtype(self) -> torch.dtype:
        return self.plane.dtype

    def shape(self, pages: int, slots: int) -> tuple[int, ...]:
        return (2, self.loops, *self.plane.shape(pages, slots)[1:])


@dataclass(frozen=True, eq=False)
class Latents:
    """What each token of a looped model carries from one loop to the next."""

    recurrent: ClassVar[bool] = False
    axis: ClassVar[int] = 0

    width: int
    dtype: torch.dtype

    def shape(self, pages: int, slots: int) -> tuple[int, ...]:
        return (pages, PAGE_TOKENS, self.width)


@dataclass(frozen=True, eq=False)
class SlotState:
    """A fixed amount for each running sequence. Nothing clears it for the next owner."""

    recurrent: ClassVar[bool] = True
    axis: ClassVar[int] = 0

    sizes: tuple[int, ...]
    dtype: torch.dtype

    def shape(self, pages: int, slots: int) -> tuple[int, ...]:
        return (slots, *self.sizes)


@dataclass(frozen=True)
class Variants:
    """Some RoPEs give a token other keys in a longer prompt. Only prompts of one variant share state."""

    trained_length: int | None = None  # Prompts up to this length are all alike.
    longer_are_alike: bool = True

    def of(self, prompt_length: int) -> int:
        if self.trained_length is None or prompt_length <= self.trained_length:
            return 0
        return 1 if self.longer_are_alike else prompt_length


def is_recurrent(specs: Sequence[StateSpec]) -> bool:
    return any(spec.recurrent for spec in specs)


def state_bytes(specs: Sequence[StateSpec], pages: int, slots: int) -> int:
    return sum(math.prod(spec.shape(pages, slots)) * spec.dtype.itemsize for spec in specs)


class StateStore:
    """Unfilled, with room for the reserved page and slot. Kernels read only what they have written.

    Specs of one shape are layers of one tensor, so that a fork takes a few kernels however deep the model is.
    """

    def __init__(self, devices: Mapping[StateSpec, torch.device], pages: int, slots: int) -> None:
        alike = defaultdict(list)
        for spec, device in devices.items():
            alike[type(spec), spec.shape(pages + 1, slots + 1), spec.dtype, device].append(spec)
        self.tensors: dict[StateSpec, torch.Tensor] = {}
        self._by_page: list[torch.Tensor] = []
        self._by_slot: list[torch.Tensor] = []
        for (kind, shape, dtype, device), layers in alike.items():
            stack = torch.empty(len(layers), *shape, dtype=dtype, device=device)
            self.tensors.update(zip(layers, stack, strict=True))
            by_number = stack.flatten(0, kind.axis).transpose(0, 1)
            (self._by_slot if kind.recurrent else self._by_page).append(by_number)

    def copy_pages(self, pairs: torch.Tensor) -> None:
        """A row for each source and its target, on the host."""
        for stack in self._by_page:
            sources, targets = pairs.to(stack.device, non_blocking=True).unbind(1)
            # All sources are read before any target is written, and a looped model's page has tens of MB.
            for part in stack.split(max(1, _COPIED_AT_ONCE_BYTES // (stack[0, 0].nbytes * len(sources))), 1):
                part[targets] = part[sources]

    def copy_slot(self, source: int, target: int) -> None:
        for stack in self._by_slot:
            stack[target].copy_(stack[source])
