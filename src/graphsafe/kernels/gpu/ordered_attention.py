"""Attention whose bits do not depend on the step, for rows of any length.

A context is cut at fixed positions into segments, and those into blocks. Each segment is a part, and the
parts are added from first to last, whether one program computes them or many. A hidden key changes nothing
at all, so a token cannot feel the others in its tile.
"""

import triton
import triton.language as tl

from graphsafe.kernels.gpu.heads import (
    NO_SCORE,
    cache_offsets,
    empty_softmax,
    load_cached,
    open_cache,
    tile_heads,
    visible_from,
    weigh,
)
from graphsafe.kernels.gpu.launch import LINE, let_next_start, prefetch, wait_for_previous
from graphsafe.kernels.gpu.merging import add_part, arrives_last, as_part, merged_in_turn, store_part
from graphsafe.kernels.gpu.tiles import find_tile

# The first positions have small segments, so that a short context still keeps many programs busy.
_SMALL_SEGMENT, _SEGMENT = tl.constexpr(64), tl.constexpr(512)
_SMALL_SEGMENTS = tl.constexpr(_SEGMENT.value // _SMALL_SEGMENT.value)
_ONES = tl.constexpr(16)


def most_segments(context: int) -> int:
    return _SMALL_SEGMENTS.value + context // _SEGMENT.value


@triton.jit
def _segment_of(position: tl.tensor) -> tl.tensor:
    return tl.where(
        position < _SEGMENT, position // _SMALL_SEGMENT, _SMALL_SEGMENTS - 1 + position // _SEGMENT
    )


@triton.jit
def _start_of(segment: tl.tensor) -> tl.tensor:
    return tl.where(
        segment < _SMALL_SEGMENTS, segment * _SMALL_SEGMENT, (segment - _SMALL_SEGMENTS + 1) * _SEGMENT
    )


@triton.jit(do_not_specialize=["table_stride", "plane_stride", "rows", "part_stride"])
def attend_in_order(
    out: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    depths: tl.tensor,
    exits: tl.tensor,
    plane_stride: tl.tensor,
    row_starts: tl.tensor,
    rows: tl.tensor,
    sinks: tl.tensor,
    parts: tl.tensor,
    part_stride: tl.tensor,
    arrivals: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    LANES: tl.constexpr,
    REAL_LANES: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Replace the queries in `out` by their results. Without `row_starts`, each token is a row.

    With `parts`, the programs along the second axis share a tile's segments.
    """
    TOKEN_STRIDE: tl.constexpr = KV_HEADS * WIDTH
    unit, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    kv_head, tile = unit % KV_HEADS, (tl.num_programs(0) - 1 - unit) // KV_HEADS
    if row_starts is None:
        first_token, count = tile, 1
    else:
        first_token, _, _, row_end = find_tile(row_starts, rows, tile, TILE_TOKENS)
        count = tl.minimum(row_end - first_token, TILE_TOKENS)
    first_position = tl.load(positions + first_token, mask=count > 0, other=0)
    first, end = tl.maximum(first_position - WINDOW + 1, 0) if WINDOW else 0, first_position + count
    first_segment = _segment_of(first)
    segments = _segment_of(end - 1) + 1 - first_segment
    each = tl.cdiv(segments, splits)
    begin = tl.maximum(_start_of(first_segment + split * each), first // BLOCK_TOKENS * BLOCK_TOKENS)
    stop = tl.minimum(_start_of(first_segment + (split + 1) * each), end)
    if (count <= 0) | (begin >= end):
        if unit + split == 0:  # A step may be all padding, and the next kernel relies on some wait here.
            wait_for_previous(DEPENDENT)
        return

    cache = open_cache(
        keys, values, page_table, table_stride, slots, depths, exits, plane_stride, first_token, kv_head,
        TOKEN_STRIDE, PAGE, WIDTH,
    )  # fmt: skip
    if parts is not None:  # Then programs are few, and wait on memory.
        soon = begin + tl.arange(0, 2 * _SMALL_SEGMENT)
        lines = cache_offsets(cache[2], soon, soon < stop, TOKEN_STRIDE, PAGE)
        for line in tl.static_range(0, WIDTH, LINE):
            prefetch(cache[0] + lines + line, DEPENDENT)
            prefetch(cache[1] + lines + line, DEPENDENT)
    wait_for_previous(DEPENDENT)
    let_next_start(DEPENDENT)

    at, live = tile_heads(out, first_token, count, kv_head, LANES, KV_HEADS, GROUP, WIDTH, BLOCK)
    queries = tl.load(at, mask=live, other=0.0)
    own_positions = first_position + tl.minimum(tl.arange(0, LANES)[:, None] // GROUP, count - 1)
    top, total = empty_softmax(sinks, kv_head, True, LANES, GROUP)
    weighted = tl.zeros([LANES, BLOCK], tl.float32)
    own_top = tl.full([LANES], NO_SCORE, tl.float32)
    own_totals, own_weighted = tl.zeros([LANES, _ONES], tl.float32), tl.zeros([LANES, BLOCK], tl.float32)
    for start in range(begin, stop, BLOCK_TOKENS):
        seen = start + tl.arange(0, BLOCK_TOKENS)
        some_keys, some_values = load_cached(cache, seen, end, TOKEN_STRIDE, PAGE, WIDTH, BLOCK)
        visible = visible_from(own_positions, seen, WINDOW)
        own_top, weights, fade = weigh(queries, some_keys, visible, own_top, SCALE)
        weights = weights.to(queries.dtype)
        own_weighted = tl.dot(weights, some_values, own_weighted * fade[:, None], input_precision="ieee")
        # The order of `tl.sum` follows the tile's layout, and that of a product does not.
        ones = tl.full([BLOCK_TOKENS, _ONES], 1.0, queries.dtype)
        own_totals = tl.dot(weights, ones, own_totals * fade[:, None], input_precision="ieee")
        segment = _segment_of(start)
        if start + BLOCK_TOKENS >= tl.minimum(_start_of(segment + 1), end):
            result, log_total = as_part(own_top, tl.max(own_totals, 1), own_weighted)
            if parts is None:
                top, total, weighted = add_part(top, total, weighted, result, log_total)
            else:
                store_part(parts, unit * part_stride + segment - first_segment, result, log_total, REAL_LANES)
            own_top = tl.full([LANES], NO_SCORE, tl.float32)
            own_totals, own_weighted = tl.zeros_like(own_totals), tl.zeros_like(own_weighted)

    if parts is None:
        tl.store(at, weighted / total[:, None], mask=live)
    elif arrives_last(arrivals + unit, tl.cdiv(segments, each)):
        sink, sink_total = empty_softmax(sinks, kv_head, True, REAL_LANES, GROUP)
        merged = merged_in_turn(parts, unit * part_stride, segments, sink, sink_total, BLOCK)
        real_at, real = tile_heads(
            out, first_token, count, kv_head, REAL_LANES, KV_HEADS, GROUP, WIDTH, BLOCK
        )
        tl.store(real_at, merged, mask=real)
        tl.store(arrivals + unit, 0)
