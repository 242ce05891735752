"""The few sizes that steps are padded to, so that a few graphs serve them all."""

from typing import NamedTuple

from graphsafe.engine.dispatch import StepKind
from graphsafe.engine.limits import Limits
from graphsafe.kernels.attention import FEW_ROWS, SHORT_CONTEXT

_MIN_MIXED_TOKENS = 16
_MIXED_ROW_GROWTH = 8  # Rows cost a mixed step little, so their buckets can be far apart.


class StepShape(NamedTuple):
    decode: bool
    tokens: int
    rows: int
    longest_row: int = 0  # Set where every row is a decode, and some have drafts.
    short: bool = False  # A decode of few rows, all with short contexts.


def round_up(size: int, limit: int) -> int:
    """Powers of two up to 16, then those and the sizes halfway between them."""
    power = 1 << (size - 1).bit_length()
    halfway = power // 4 * 3
    return min(halfway if power > 16 and size <= halfway else power, limit)


def every_shape(limits: Limits, *kinds: StepKind) -> set[StepShape]:
    tokens, rows = (
        {round_up(size, most) for size in range(1, most + 1)} for most in (limits.step_tokens, limits.slots)
    )
    exact = {
        "decode": [(count, count) for count in rows],
        "verify": [(count, count) for count in range(1, limits.verified_rows + 1)],
        "mixed": [(size, count) for size in tokens for count in rows if count <= size],
    }
    return {
        pad(kind, *sizes, limits, context)
        for kind in kinds
        for sizes in exact[kind]
        for context in (0, limits.max_length)
    }


def pad(kind: StepKind, tokens: int, rows: int, limits: Limits, context: int = 0) -> StepShape:
    """`context` is the longest of the rows'."""
    if kind == "decode":
        rows = round_up(rows, limits.slots)
        short = rows <= FEW_ROWS and context <= SHORT_CONTEXT and not limits.deterministic
        return StepShape(True, rows, rows, short=short)
    if kind == "verify" and rows <= limits.verified_rows:
        rows = round_up(rows, limits.verified_rows)
        return StepShape(False, rows * (limits.drafts + 1), rows, limits.drafts + 1)
    tokens, padded = round_up(max(tokens, _MIN_MIXED_TOKENS), limits.step_tokens), 1
    while padded < rows:
        padded *= _MIXED_ROW_GROWTH
    return StepShape(False, tokens, min(padded, tokens, limits.slots))
