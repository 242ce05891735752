"""The few sizes that steps are padded to, so that a few graphs serve them all."""

from typing import NamedTuple

_MIN_MIXED_TOKENS = 16
_MIXED_ROW_GROWTH = 8  # Rows cost a mixed step little, so their buckets can be far apart.


class StepShape(NamedTuple):
    decode: bool
    tokens: int
    rows: int
    keeps_hidden: bool = False  # Prompt logprobs need every token's hidden state.


def round_up(size: int, limit: int) -> int:
    """Powers of two up to 16, then those and the sizes halfway between them."""
    power = 1 << (size - 1).bit_length()
    halfway = power // 4 * 3
    return min(halfway if power > 16 and size <= halfway else power, limit)


def pad(shape: StepShape, max_tokens: int, max_rows: int) -> StepShape:
    if shape.decode:
        rows = round_up(shape.rows, max_rows)
        return StepShape(True, rows, rows, shape.keeps_hidden)
    tokens, rows = round_up(max(shape.tokens, _MIN_MIXED_TOKENS), max_tokens), 1
    while rows < shape.rows:
        rows *= _MIXED_ROW_GROWTH
    return StepShape(False, tokens, min(rows, tokens, max_rows), shape.keeps_hidden)
