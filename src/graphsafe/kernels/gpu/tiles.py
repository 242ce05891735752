"""Cuts rows of mixed lengths into tiles of a few tokens, with no help from the host."""

import triton
import triton.language as tl


def most_tiles(tokens: int, rows: int, tile_tokens: int) -> int:
    return tokens // tile_tokens + rows


@triton.jit
def find_tile(
    row_starts: tl.tensor, rows: tl.tensor, tile: tl.tensor, TILE_TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The tile's first token, its row, and that row's start and end. A spare tile begins at or past the end.

    Row r's tiles are numbered from `row_starts[r] // TILE_TOKENS + r`, which leaves room for them all.
    """
    row = -1
    for start in range(0, rows, 256):
        each = start + tl.arange(0, 256)
        first_tiles = tl.load(row_starts + each, mask=each < rows, other=0) // TILE_TOKENS + each
        row += tl.sum(((first_tiles <= tile) & (each < rows)).to(tl.int32))
    row_start, row_end = tl.load(row_starts + row), tl.load(row_starts + row + 1)
    return row_start + (tile - row_start // TILE_TOKENS - row) * TILE_TOKENS, row, row_start, row_end
