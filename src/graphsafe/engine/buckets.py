"""The few sizes that steps are padded to, so that a few graphs serve them all."""

from typing import NamedTuple

_MIN_MIXED_TOKENS = 16
_MIXED_ROW_GROWTH = 8  # Rows cost a mixed step little, so their buckets can be far apart.


class StepShape(NamedTuple):
    decode: bool
    tokens: int
    rows: int


def round_up(size: int, limit: int) -> int:
    """Powers of two up to 16, then those and the sizes halfway between them."""
    power = 1 << (size - 1).bit_length()
    halfway = power // 4 * 3
    return min(halfway if power > 16 and size <= halfway else power, limit)


def every_shape(max_tokens: int, max_rows: int) -> list[StepShape]:
    """The largest first: the rest then fit in its memory."""
    tokens, rows = ({round_up(size, most) for size in range(1, most + 1)} for most in (max_tokens, max_rows))
    exact = [StepShape(True, count, count) for count in rows]
    exact += [StepShape(False, size, count) for size in tokens for count in rows if count <= size]
    return sorted({pad(it, max_tokens, max_rows) for it in exact}, key=lambda it: (-it.tokens, it))


def pad(shape: StepShape, max_tokens: int, max_rows: int) -> StepShape:
    if shape.decode:
        rows = round_up(shape.rows, max_rows)
        return StepShape(True, rows, rows)
    tokens, rows = round_up(max(shape.tokens, _MIN_MIXED_TOKENS), max_tokens), 1
    while rows < shape.rows:
        rows *= _MIXED_ROW_GROWTH
    return StepShape(False, tokens, min(rows, tokens, max_rows))
