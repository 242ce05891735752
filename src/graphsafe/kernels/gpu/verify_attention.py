"""Attention for rows of a few tokens, in a single kernel that splits long contexts among programs."""

import triton
import triton.language as tl

from graphsafe.kernels.gpu.heads import (
    absorb,
    cache_offsets,
    empty_softmax,
    load_cached,
    load_factors,
    load_lanes,
    open_cache,
    tile_heads,
    visible_from,
)
from graphsafe.kernels.gpu.launch import let_next_start, wait_for_previous
from graphsafe.kernels.gpu.merging import arrives_last, as_part, merged_in_turn, store_part


@triton.jit
def _visible(seen: tl.tensor, end: tl.tensor, own_positions: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return (seen[None, :] < end) & visible_from(own_positions, seen, WINDOW)


@triton.jit(do_not_specialize=["table_stride", "plane_stride", "tokens"])
def attend_few_tokens(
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
    row_starts: tl.tensor,
    tokens: tl.tensor,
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
    LANES: tl.constexpr,
    NEW_TOKENS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    SPLITS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A lane is one head of one token. The first split has the new tokens, none of which may have exited."""
    kv_head, row, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    TOKEN_STRIDE: tl.constexpr = KV_HEADS * WIDTH
    lanes, channels = tl.arange(0, LANES)[:, None], tl.arange(0, BLOCK)[None, :]
    first_token = tl.load(row_starts + row)
    out, _ = tile_heads(out, first_token, 0, kv_head, LANES, KV_HEADS, GROUP, WIDTH, BLOCK)
    if row == tl.num_programs(1) - 1:  # One more row stands for the padding, which must not stay NaN.
        wait_for_previous(DEPENDENT)
        for done in range(split * (LANES // GROUP), tokens - first_token, SPLITS * (LANES // GROUP)):
            padding = (first_token + done + lanes // GROUP < tokens) & (channels < WIDTH)
            tl.store(out + done * GROUP * TOKEN_STRIDE, 0.0, mask=padding)
        return
    count = tl.load(row_starts + row + 1) - first_token
    position = tl.load(positions + first_token, mask=count > 0, other=0)
    first = tl.maximum(position - WINDOW + 1, 0) if WINDOW else 0
    active = tl.minimum(tl.cdiv(position - first, BLOCK_TOKENS) + (SPLITS > 1), SPLITS)
    if (split >= tl.maximum(active, 1)) | (count == 0):
        return

    # Earlier steps cached these tokens, so a block arrives while the projection still runs.
    cache = open_cache(
        keys, values, page_table, table_stride, slots, depths, exits, plane_stride, first_token, kv_head,
        TOKEN_STRIDE, PAGE, WIDTH,
    )  # fmt: skip
    own_block = first + (split + SPLITS - 1) % SPLITS * BLOCK_TOKENS  # The first split's turn comes last.
    seen = own_block + tl.arange(0, BLOCK_TOKENS)
    old_keys, old_values = load_cached(cache, seen, position, TOKEN_STRIDE, PAGE, WIDTH, BLOCK)
    own, real = tl.minimum(lanes // GROUP, count - 1), lanes // GROUP < count
    new = tl.arange(0, NEW_TOKENS)
    new_tokens, new_real = first_token + tl.minimum(new, count - 1)[:, None], (new < count)[:, None]
    new_at = cache_offsets(cache[2], position + new, new < count, TOKEN_STRIDE, PAGE)[:, None] + channels
    query_factors = load_factors(turns, first_token + own, query_gain, WIDTH, BLOCK)
    key_factors = load_factors(turns, new_tokens, key_gain, WIDTH, BLOCK)
    top, total = empty_softmax(sinks, kv_head, split == 0, LANES, GROUP)
    wait_for_previous(DEPENDENT)
    let_next_start(DEPENDENT)

    dtype: tl.constexpr = keys.dtype.element_ty
    TURNED: tl.constexpr = turns is not None
    QKV_STRIDE: tl.constexpr = (GROUP + 2) * TOKEN_STRIDE
    query_heads = qkv + (first_token + own) * QKV_STRIDE + (kv_head * GROUP + lanes % GROUP) * WIDTH
    queries = load_lanes(query_heads, real, query_factors, EPS, TURNED, WIDTH, BLOCK).to(dtype)
    weighted = tl.zeros([LANES, BLOCK], tl.float32)
    if split == 0:
        key_heads = qkv + new_tokens * QKV_STRIDE + GROUP * TOKEN_STRIDE + kv_head * WIDTH
        key = load_lanes(key_heads, new_real, key_factors, EPS, TURNED, WIDTH, BLOCK).to(dtype)
        value = load_lanes(key_heads + TOKEN_STRIDE, new_real, None, None, False, WIDTH, BLOCK).to(dtype)
        tl.store(cache[0] + new_at, key, mask=new_real & (channels < WIDTH))
        tl.store(cache[1] + new_at, value, mask=new_real & (channels < WIDTH))
        among_new = _visible(position + new, position + count, position + own, WINDOW)
        top, total, weighted = absorb(queries, key, value, among_new, top, total, weighted, SCALE)
    if own_block < position:
        visible = _visible(seen, position, position + own, WINDOW)
        top, total, weighted = absorb(queries, old_keys, old_values, visible, top, total, weighted, SCALE)
    for start in range(own_block + SPLITS * BLOCK_TOKENS, position, SPLITS * BLOCK_TOKENS):
        far = start + tl.arange(0, BLOCK_TOKENS)
        far_keys, far_values = load_cached(cache, far, position, TOKEN_STRIDE, PAGE, WIDTH, BLOCK)
        in_sight = _visible(far, position, position + own, WINDOW)
        top, total, weighted = absorb(queries, far_keys, far_values, in_sight, top, total, weighted, SCALE)

    result, log_total = as_part(top, total, weighted)
    live = real & (channels < WIDTH)
    if active <= 1:
        tl.store(out, result, mask=live)
    elif SPLITS > 1:
        unit = row * KV_HEADS + kv_head
        store_part(parts, unit * SPLITS + split, result, log_total, LANES)
        if arrives_last(arrivals + unit, active):
            no_top, no_total = empty_softmax(None, kv_head, False, LANES, GROUP)
            tl.store(out, merged_in_turn(parts, unit * SPLITS, active, no_top, no_total, BLOCK), mask=live)
            tl.store(arrivals + unit, 0)
