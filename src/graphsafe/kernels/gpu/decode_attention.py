"""Attention for rows of one token, in a single kernel that splits long contexts among programs."""

import triton
import triton.language as tl

from graphsafe.kernels.gpu.heads import (
    NO_SCORE,
    absorb,
    cache_offsets,
    depth_of,
    load_cached,
    load_factors,
    load_heads,
    load_sinks,
)
from graphsafe.kernels.gpu.launch import let_next_start, wait_for_previous


@triton.jit
def _merge_if_last(
    out: tl.tensor,
    parts: tl.tensor,
    arrival: tl.tensor,
    mine: tl.tensor,
    log_total: tl.tensor,
    split: tl.tensor,
    active: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    MERGE_GROUP: tl.constexpr,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Publish this split's result. The last split to arrive combines them all, in a fixed order."""
    log_totals = parts + SPLITS * MERGE_GROUP * BLOCK
    heads, channels = tl.arange(0, BLOCK_GROUP), tl.arange(0, BLOCK)
    own = split * MERGE_GROUP + heads
    tl.store(parts + own[:, None] * BLOCK + channels[None, :], mine, mask=heads[:, None] < MERGE_GROUP)
    tl.store(log_totals + own, log_total, mask=heads < MERGE_GROUP)
    tl.debug_barrier()
    if tl.atomic_add(arrival, 1, sem="acq_rel") == active - 1:
        splits, merged_heads = tl.arange(0, SPLITS)[:, None, None], tl.arange(0, MERGE_GROUP)
        every = splits * MERGE_GROUP + merged_heads[None, :, None]
        at = every * BLOCK + channels[None, None, :]
        logs = tl.load(log_totals + every, mask=splits < active, other=NO_SCORE, cache_modifier=".cg")
        results = tl.load(parts + at, mask=splits < active, other=0.0, cache_modifier=".cg")
        weights = tl.exp2(logs - tl.max(logs, 0)[None, :, :])
        live = (merged_heads[:, None] < GROUP) & (channels[None, :] < WIDTH)
        merged = tl.sum(results * weights, 0) / tl.sum(weights, 0)
        tl.store(out + merged_heads[:, None] * WIDTH + channels[None, :], merged, mask=live)
        tl.store(arrival, 0)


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
    BLOCK_GROUP: tl.constexpr,
    MERGE_GROUP: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    SPLITS: tl.constexpr,
    PART_STRIDE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    kv_head, row, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    position = tl.load(positions + row)
    first = tl.maximum(position - WINDOW + 1, 0) if WINDOW else 0
    active = tl.minimum(tl.maximum(tl.cdiv(position - first, BLOCK_TOKENS), 1), SPLITS)
    if split >= active:
        return

    # Earlier steps cached these tokens, so the first block arrives while the projection still runs.
    TOKEN_STRIDE: tl.constexpr = KV_HEADS * WIDTH
    table_row, depth = tl.load(slots + row).to(tl.int64) * table_stride, depth_of(depths, row)
    pages = page_table + table_row
    if exits is not None:
        exits += table_row * PAGE
    keys += depth * plane_stride * TOKEN_STRIDE + kv_head * WIDTH
    values += depth * plane_stride * TOKEN_STRIDE + kv_head * WIDTH
    seen = first + split * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    old_keys, old_values = load_cached(
        keys, values, pages, seen, position, exits, depth, plane_stride, TOKEN_STRIDE, PAGE, WIDTH, BLOCK
    )
    new_at = cache_offsets(pages, position, split == 0, TOKEN_STRIDE, PAGE)
    query_factors = load_factors(turns, row, query_gain, WIDTH, BLOCK)
    key_factors = load_factors(turns, row, key_gain, WIDTH, BLOCK)
    if sinks is not None:
        members = tl.arange(0, BLOCK_GROUP)
        sink = load_sinks(sinks, kv_head * GROUP + members, (members < GROUP) & (split == 0))
    wait_for_previous(DEPENDENT)
    let_next_start(DEPENDENT)  # Any sooner, and its weights would compete with the projection's.

    dtype: tl.constexpr = keys.dtype.element_ty
    token = qkv + row.to(tl.int64) * (GROUP + 2) * TOKEN_STRIDE
    key_head = token + GROUP * TOKEN_STRIDE + kv_head * WIDTH
    group = token + kv_head * GROUP * WIDTH
    TURNED: tl.constexpr = turns is not None
    queries = load_heads(group, query_factors, EPS, TURNED, GROUP, BLOCK_GROUP, WIDTH, BLOCK).to(dtype)
    key = load_heads(key_head, key_factors, EPS, TURNED, 1, 1, WIDTH, BLOCK).to(dtype)
    value = load_heads(key_head + TOKEN_STRIDE, None, None, False, 1, 1, WIDTH, BLOCK)
    channels = tl.arange(0, BLOCK)[None, :]
    if split == 0:
        tl.store(keys + new_at + channels, key, mask=channels < WIDTH)
        tl.store(values + new_at + channels, value, mask=channels < WIDTH)

    # The first split begins with the new token itself, from registers.
    top = tl.where(split == 0, tl.sum(queries.to(tl.float32) * key.to(tl.float32), 1) * SCALE, NO_SCORE)
    total = tl.zeros([BLOCK_GROUP], tl.float32) + tl.where(split == 0, 1.0, 0.0)
    weighted = total[:, None] * value
    if sinks is not None:
        fade, top = tl.exp2(top - tl.maximum(top, sink)), tl.maximum(top, sink)
        total, weighted = total * (fade + tl.exp2(sink - top)), weighted * fade[:, None]
    visible = (seen < position)[None, :]
    top, total, weighted = absorb(queries, old_keys, old_values, visible, top, total, weighted, SCALE)
    for start in range(first + (split + SPLITS) * BLOCK_TOKENS, position, SPLITS * BLOCK_TOKENS):
        seen = start + tl.arange(0, BLOCK_TOKENS)
        far_keys, far_values = load_cached(
            keys, values, pages, seen, position, exits, depth, plane_stride, TOKEN_STRIDE, PAGE, WIDTH, BLOCK
        )
        visible = (seen < position)[None, :]
        top, total, weighted = absorb(queries, far_keys, far_values, visible, top, total, weighted, SCALE)

    result = weighted / total[:, None]
    unit = row * KV_HEADS + kv_head
    out += unit.to(tl.int64) * GROUP * WIDTH
    if active == 1:
        heads = tl.arange(0, BLOCK_GROUP)[:, None]
        tl.store(out + heads * WIDTH + channels, result, mask=(heads < GROUP) & (channels < WIDTH))
    elif SPLITS > 1:
        _merge_if_last(
            out, parts + unit * PART_STRIDE, arrivals + unit, result, top + tl.log2(total), split, active,
            GROUP, BLOCK_GROUP, MERGE_GROUP, SPLITS, WIDTH, BLOCK,
        )  # fmt: skip
