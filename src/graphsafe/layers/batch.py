"""The explicit input of a step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from graphsafe.cache.state import StateSpec


@dataclass(frozen=True, eq=False)
class Batch:
    """Rows of one or more tokens, laid end to end and padded. The vectors are int32, on the device.

    A row has no state yet exactly when its first position is 0, so kernels can tell without the host.
    Padding tokens have position 0 and the reserved slot 0; padding rows are empty.
    """

    decode: bool  # Every row adds one token to state that exists. Never inferred from a shape.
    token_ids: Tensor
    positions: Tensor
    slots: Tensor  # By token: its request's index into `page_table` and into state that is kept by slot.
    spans: Tensor  # By token: the length of its sequence when it is first seen, which some RoPEs depend on.
    owners: Tensor  # By token: the index of its row.
    row_starts: Tensor  # By row: the index of its first token. A last entry holds the total.
    last_tokens: Tensor  # By row: the index of its last token.
    page_table: Tensor
    state: Mapping[StateSpec, Tensor]
    piecewise: bool = False  # Attention runs eagerly, between graphs of the rest.
    turns: Mapping[str, Tensor] = field(default_factory=dict)  # From `Ropes.turns`.
    longest_row: int = 0  # A promise that no row has more tokens; 0 for none.
    short: bool = False  # A hint that no row has a long context. Results are right either way.
    deterministic: bool = False  # No token's result may depend on how the step was made up.
    # For a looped model. `locate` and `attend` describe them.
    cells: Tensor | None = None
    depths: Tensor | None = None
    exits: Tensor | None = None
    # If some tokens are drafts, a recurrence leaves its state alone, and adds a function here. That advances
    # it later, given how many of each row's tokens are kept.
    commits: list[Callable[[Tensor], object]] | None = None
