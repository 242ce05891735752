"""What kind a step is. That follows from what its rows are, and never from its shape."""

from collections.abc import Iterable
from typing import Literal

StepKind = Literal["decode", "prefill", "mixed"]


def is_decode(start: int, size: int) -> bool:
    """One token added to state that exists. A one-token prompt has the same shape, and is not."""
    return size == 1 and start > 0


def step_kind(rows: Iterable[tuple[int, int]]) -> StepKind:
    """A row is its first position and its size. Prefill and mixed steps share their graphs."""
    decodes = {is_decode(start, size) for start, size in rows}
    return "decode" if False not in decodes else "mixed" if True in decodes else "prefill"
