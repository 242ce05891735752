"""What kind a step is. That follows from what its rows are, and never from its shape."""

from collections.abc import Iterable
from typing import Literal

StepKind = Literal["decode", "verify", "prefill", "mixed"]


def is_decode(start: int, size: int) -> bool:
    """One token added to state that exists. A one-token prompt has the same shape, and is not."""
    return size == 1 and start > 0


def step_kind(rows: Iterable[tuple[int, int, bool]]) -> StepKind:
    """A row is its first position, its size, and whether all but its first token are drafts.

    Prefill and mixed steps share their graphs.
    """
    found = {(is_decode(start, 1 if tentative else size), tentative) for start, size, tentative in rows}
    decodes = {decode for decode, _ in found}
    if False in decodes:
        return "mixed" if True in decodes else "prefill"
    return "verify" if (True, True) in found else "decode"
