"""Attention for rows of one token, in a single kernel that splits long contexts among programs."""

import triton
import triton.language as tl

from graphsafe.kernels.gpu.heads import (
    NO_SCORE,
    absorb,
    cache_offsets,
    load_cached,
    load_factors,
    load_heads,
    load_sinks,
    open_cache,
)
from graphsafe.kernels.gpu.launch import let_next_start, wait_for_previous
from graphsafe.kernels.gpu.merging import arrives_last, merged_at_once, store_part


@triton.jit
def _absorb(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    visible: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    weighted: tl.tensor,
    SCALE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A single query is done before the matrix units would have their operands."""
    if queries.shape[0] == 1:
        scores = tl.sum(keys.to(tl.float32) * queries.to(tl.float32), 1) * SCALE
        scores = tl.where(visible, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores))
        weights, fade = tl.exp2(scores - new_top), tl.exp2(top - new_top)
        weighted = weighted * fade + tl.sum(weights[:, None] * values.to(tl.float32), 0)[None, :]
        running = new_top, total * fade + tl.sum(weights), weighted
    else:
        running = absorb(queries, keys, values, visible[None, :], top, total, weighted, SCALE)
    return running


@triton.jit(do_not_specialize=["table_stride", "plane_stride"])
def attend_one_token(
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
    sinks: tl.tensor,
    parts: tl.tensor,
    arrivals: tl.tensor,
    EPS: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    LANES: tl.constexpr,
    REAL_LANES: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    SPLITS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program has HEADS heads: a whole group, which reads its keys once, or a single head."""
    first_head, row, split = tl.program_id(0) * HEADS, tl.program_id(1), tl.program_id(2)
    kv_head, position = first_head // GROUP, tl.load(positions + row)
    first = tl.maximum(position - WINDOW + 1, 0) if WINDOW else 0
    active = tl.minimum(tl.maximum(tl.cdiv(position - first, BLOCK_TOKENS), 1), SPLITS)
    if split >= active:
        return

    # Earlier steps cached these tokens, so the first block arrives while the projection still runs.
    TOKEN_STRIDE: tl.constexpr = KV_HEADS * WIDTH
    cache = open_cache(
        keys, values, page_table, table_stride, slots, depths, exits, plane_stride, row, kv_head,
        TOKEN_STRIDE, PAGE, WIDTH,
    )  # fmt: skip
    seen = first + split * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    old_keys, old_values = load_cached(cache, seen, position, TOKEN_STRIDE, PAGE, WIDTH, BLOCK)
    new_at = cache_offsets(cache[2], position, split == 0, TOKEN_STRIDE, PAGE)
    query_factors = load_factors(turns, row, query_gain, WIDTH, BLOCK)
    key_factors = load_factors(turns, row, key_gain, WIDTH, BLOCK)
    if sinks is not None:
        members = tl.arange(0, LANES)
        sink = load_sinks(sinks, first_head + members, (members < HEADS) & (split == 0))
    wait_for_previous(DEPENDENT)
    let_next_start(DEPENDENT)  # Any sooner, and its weights would compete with the projection's.

    dtype: tl.constexpr = keys.dtype.element_ty
    token = qkv + row.to(tl.int64) * (GROUP + 2) * TOKEN_STRIDE
    key_head = token + GROUP * TOKEN_STRIDE + kv_head * WIDTH
    TURNED: tl.constexpr = turns is not None
    own_heads = token + first_head * WIDTH
    queries = load_heads(own_heads, query_factors, EPS, TURNED, HEADS, LANES, WIDTH, BLOCK).to(dtype)
    key = load_heads(key_head, key_factors, EPS, TURNED, 1, 1, WIDTH, BLOCK).to(dtype)
    value = load_heads(key_head + TOKEN_STRIDE, None, None, False, 1, 1, WIDTH, BLOCK)
    channels = tl.arange(0, BLOCK)[None, :]
    if (split == 0) & (first_head % GROUP == 0):
        tl.store(cache[0] + new_at + channels, key, mask=channels < WIDTH)
        tl.store(cache[1] + new_at + channels, value, mask=channels < WIDTH)

    # The first split begins with the new token itself, from registers.
    top = tl.where(split == 0, tl.sum(queries.to(tl.float32) * key.to(tl.float32), 1) * SCALE, NO_SCORE)
    total = tl.zeros([LANES], tl.float32) + tl.where(split == 0, 1.0, 0.0)
    weighted = total[:, None] * value
    if sinks is not None:
        fade, top = tl.exp2(top - tl.maximum(top, sink)), tl.maximum(top, sink)
        total, weighted = total * (fade + tl.exp2(sink - top)), weighted * fade[:, None]
    if LANES == 1:  # As scalars, which every thread has.
        top, total = tl.max(top), tl.max(total)
    top, total, weighted = _absorb(
        queries, old_keys, old_values, seen < position, top, total, weighted, SCALE
    )
    for start in range(first + (split + SPLITS) * BLOCK_TOKENS, position, SPLITS * BLOCK_TOKENS):
        far = start + tl.arange(0, BLOCK_TOKENS)
        far_keys, far_values = load_cached(cache, far, position, TOKEN_STRIDE, PAGE, WIDTH, BLOCK)
        top, total, weighted = _absorb(
            queries, far_keys, far_values, far < position, top, total, weighted, SCALE
        )

    result = weighted / (total if LANES == 1 else total[:, None])
    unit = row * tl.num_programs(0) + tl.program_id(0)
    out += unit.to(tl.int64) * HEADS * WIDTH + channels
    if active == 1:
        heads = tl.arange(0, LANES)[:, None]
        tl.store(out + heads * WIDTH, result, mask=(heads < HEADS) & (channels < WIDTH))
    elif SPLITS > 1:
        store_part(parts, unit * SPLITS + split, result, top + tl.log2(total), REAL_LANES)
        if arrives_last(arrivals + unit, active):
            merged = merged_at_once(parts, unit * SPLITS, active, SPLITS, REAL_LANES, BLOCK)
            real_heads = tl.arange(0, REAL_LANES)[:, None]
            tl.store(out + real_heads * WIDTH, merged, mask=(real_heads < HEADS) & (channels < WIDTH))
            tl.store(arrivals + unit, 0)
