"""Attention for rows of any length: one kernel stores the new tokens, and a second attends over pages."""

import triton
import triton.language as tl

from graphsafe.kernels.gpu.heads import (
    absorb,
    cache_offsets,
    depth_of,
    empty_softmax,
    load_cached,
    load_factors,
    load_heads,
    open_cache,
    tile_heads,
    visible_from,
)
from graphsafe.kernels.gpu.launch import let_next_start, wait_for_previous
from graphsafe.kernels.gpu.tiles import find_tile


@triton.jit(do_not_specialize=["table_stride", "plane_stride"])
def store_tokens(
    out: tl.tensor,
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    depths: tl.tensor,
    exits: tl.tensor,
    plane_stride: tl.tensor,
    turns: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    EPS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KV_HEADS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Cache each token's key and value, and leave its finished queries in `out`."""
    let_next_start(DEPENDENT)
    TOKEN_STRIDE: tl.constexpr = KV_HEADS * WIDTH
    index = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + index)
    pages = page_table + tl.load(slots + index).to(tl.int64) * table_stride
    at = cache_offsets(pages, position, position >= 0, TOKEN_STRIDE, PAGE)
    at += depth_of(depths, index) * plane_stride * TOKEN_STRIDE
    query_factors = load_factors(turns, index, query_gain, WIDTH, BLOCK)
    key_factors = load_factors(turns, index, key_gain, WIDTH, BLOCK)
    wait_for_previous(DEPENDENT)

    token = qkv + index * (GROUP + 2) * TOKEN_STRIDE
    key_heads = token + GROUP * TOKEN_STRIDE
    TURNED: tl.constexpr = turns is not None
    queries = load_heads(token, query_factors, EPS, TURNED, KV_HEADS * GROUP, BLOCK_HEADS, WIDTH, BLOCK)
    key = load_heads(key_heads, key_factors, EPS, TURNED, KV_HEADS, BLOCK_KV_HEADS, WIDTH, BLOCK)
    value = load_heads(key_heads + TOKEN_STRIDE, None, None, False, KV_HEADS, BLOCK_KV_HEADS, WIDTH, BLOCK)
    channels = tl.arange(0, BLOCK)[None, :]
    heads, kv_heads = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_KV_HEADS)[:, None]
    live = (heads < KV_HEADS * GROUP) & (channels < WIDTH)
    tl.store(out + index * GROUP * TOKEN_STRIDE + heads * WIDTH + channels, queries, mask=live)
    kv_live = (kv_heads < KV_HEADS) & (channels < WIDTH)
    tl.store(keys + at + kv_heads * WIDTH + channels, key, mask=kv_live)
    tl.store(values + at + kv_heads * WIDTH + channels, value, mask=kv_live)


@triton.jit(do_not_specialize=["table_stride", "plane_stride", "rows"])
def attend_tiles(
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
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Replace the queries in `out` by their results."""
    let_next_start(DEPENDENT)
    wait_for_previous(DEPENDENT)
    TOKEN_STRIDE: tl.constexpr = KV_HEADS * WIDTH
    TILE_TOKENS: tl.constexpr = LANES // GROUP
    # Later tiles see more keys, so they go first.
    kv_head, tile = tl.program_id(0) % KV_HEADS, (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS
    first_token, _, _, row_end = find_tile(row_starts, rows, tile, TILE_TOKENS)
    if first_token >= row_end:
        return

    count = tl.minimum(row_end - first_token, TILE_TOKENS)
    first_position = tl.load(positions + first_token)
    cache = open_cache(
        keys, values, page_table, table_stride, slots, depths, exits, plane_stride, first_token, kv_head,
        TOKEN_STRIDE, PAGE, WIDTH,
    )  # fmt: skip
    at, live = tile_heads(out, first_token, count, kv_head, LANES, KV_HEADS, GROUP, WIDTH, BLOCK)
    queries = tl.load(at, mask=live, other=0.0)
    own_positions = first_position + tl.minimum(tl.arange(0, LANES)[:, None] // GROUP, count - 1)
    top, total = empty_softmax(sinks, kv_head, True, LANES, GROUP)
    weighted = tl.zeros([LANES, BLOCK], tl.float32)
    first = tl.maximum(first_position - WINDOW + 1, 0) if WINDOW else 0
    end = first_position + count
    for start in range(first, end, BLOCK_TOKENS):
        seen = start + tl.arange(0, BLOCK_TOKENS)
        some_keys, some_values = load_cached(cache, seen, end, TOKEN_STRIDE, PAGE, WIDTH, BLOCK)
        visible = visible_from(own_positions, seen, WINDOW)
        top, total, weighted = absorb(queries, some_keys, some_values, visible, top, total, weighted, SCALE)
    tl.store(at, weighted / total[:, None], mask=live)
