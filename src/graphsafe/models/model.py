"""What the engine needs from a model."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from torch import Tensor

from graphsafe.cache.state import StateSpec, Variants
from graphsafe.layers.batch import Batch


@runtime_checkable
class Model(Protocol):
    @property
    def state(self) -> Sequence[StateSpec]:
        """What its layers remember. `Batch.state` holds the tensors."""

    @property
    def variants(self) -> Variants:
        """Which prompts may share their state."""

    @property
    def expert_loads(self) -> Sequence[Tensor]:
        """For each layer of experts, how many tokens each has served."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def context_length(self) -> int: ...

    def forward(self, batch: Batch) -> Tensor:
        """The last hidden state of every token."""

    def empty_hidden(self, tokens: int) -> Tensor:
        """Room for what `forward` returns."""

    def write_logits(self, out: Tensor, hidden: Tensor, deterministic: bool) -> None:
        """Fill float32 [rows, vocab_size] from some of the rows that `forward` returned."""
