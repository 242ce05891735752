"""Attention for rows of a few tokens, in a single kernel that splits long contexts among programs."""

import triton
import triton.language as tl

from graphsafe.kernels.gpu.heads import (
    NO_SCORE,
    absorb,
    cache_offsets,
    depth_of,
    load_cached,
    load_factors,
    load_lanes,
    load_sinks,
)
from graphsafe.kernels.gpu.launch import let_next_start, wait_for_previous

_MERGED_AT_ONCE = tl.constexpr(4)


@triton.jit
def _merged(
    results: tl.tensor, log_totals: tl.tensor, active: tl.tensor, LANES: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The pointers are to the first split's parts. All are combined in a fixed order."""
    top, total = tl.full([LANES], NO_SCORE, tl.float32), tl.zeros([LANES], tl.float32)
    weighted = tl.zeros([LANES, BLOCK], tl.float32)
    for start in range(0, active, _MERGED_AT_ONCE):
        for offset in tl.static_range(_MERGED_AT_ONCE):
            step, live = (start + offset) * LANES * (BLOCK + 1), start + offset < active
            log_total = tl.load(log_totals + step, mask=live, other=NO_SCORE, cache_modifier=".cg")
            result = tl.load(results + step, mask=live, other=0.0, cache_modifier=".cg")
            new_top = tl.maximum(top, log_total)
            fade, share = tl.exp2(top - new_top), tl.exp2(log_total - new_top)
            top, total = new_top, total * fade + share
            weighted = weighted * fade[:, None] + result * share[:, None]
    return weighted / total[:, None]


@triton.jit
def _visible(seen: tl.tensor, end: tl.tensor, own_positions: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    visible = (seen[None, :] < end) & (seen[None, :] <= own_positions)
    if WINDOW:
        visible &= seen[None, :] > own_positions - WINDOW
    return visible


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
    heads = ((first_token + lanes // GROUP) * KV_HEADS + kv_head) * GROUP + lanes % GROUP
    out += heads.to(tl.int64) * WIDTH + channels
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
    table_row, depth = tl.load(slots + first_token).to(tl.int64) * table_stride, depth_of(depths, first_token)
    pages = page_table + table_row
    if exits is not None:
        exits += table_row * PAGE
    keys += depth * plane_stride * TOKEN_STRIDE + kv_head * WIDTH
    values += depth * plane_stride * TOKEN_STRIDE + kv_head * WIDTH
    own_block = first + (split + SPLITS - 1) % SPLITS * BLOCK_TOKENS  # The first split's turn comes last.
    seen = own_block + tl.arange(0, BLOCK_TOKENS)
    old_keys, old_values = load_cached(
        keys, values, pages, seen, position, exits, depth, plane_stride, TOKEN_STRIDE, PAGE, WIDTH, BLOCK
    )
    own, real = tl.minimum(lanes // GROUP, count - 1), lanes // GROUP < count
    new = tl.arange(0, NEW_TOKENS)
    new_tokens, new_real = first_token + tl.minimum(new, count - 1)[:, None], (new < count)[:, None]
    new_at = cache_offsets(pages, position + new, new < count, TOKEN_STRIDE, PAGE)[:, None] + channels
    query_factors = load_factors(turns, first_token + own, query_gain, WIDTH, BLOCK)
    key_factors = load_factors(turns, new_tokens, key_gain, WIDTH, BLOCK)
    top, total = tl.full([LANES], NO_SCORE, tl.float32), tl.zeros([LANES], tl.float32)
    if sinks is not None:
        members = tl.arange(0, LANES) % GROUP
        top = load_sinks(sinks, kv_head * GROUP + members, (members >= 0) & (split == 0))
        total += tl.where(split == 0, 1.0, 0.0)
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
        tl.store(keys + new_at, key, mask=new_real & (channels < WIDTH))
        tl.store(values + new_at, value, mask=new_real & (channels < WIDTH))
        among_new = _visible(position + new, position + count, position + own, WINDOW)
        top, total, weighted = absorb(queries, key, value, among_new, top, total, weighted, SCALE)
    if own_block < position:
        visible = _visible(seen, position, position + own, WINDOW)
        top, total, weighted = absorb(queries, old_keys, old_values, visible, top, total, weighted, SCALE)
    for start in range(own_block + SPLITS * BLOCK_TOKENS, position, SPLITS * BLOCK_TOKENS):
        far = start + tl.arange(0, BLOCK_TOKENS)
        far_keys, far_values = load_cached(
            keys, values, pages, far, position, exits, depth, plane_stride, TOKEN_STRIDE, PAGE, WIDTH, BLOCK
        )
        in_sight = _visible(far, position, position + own, WINDOW)
        top, total, weighted = absorb(queries, far_keys, far_values, in_sight, top, total, weighted, SCALE)

    total = tl.maximum(total, 1e-30)  # A window may hide all of a split from some lanes.
    result, live = weighted / total[:, None], real & (channels < WIDTH)
    if active <= 1:
        tl.store(out, result, mask=live)
    elif SPLITS > 1:
        unit = row * KV_HEADS + kv_head
        parts += unit * SPLITS * LANES * (BLOCK + 1)
        results, log_totals = parts + lanes * BLOCK + channels, parts + LANES * BLOCK + tl.arange(0, LANES)
        tl.store(results + split * LANES * (BLOCK + 1), result)
        tl.store(log_totals + split * LANES * (BLOCK + 1), top + tl.log2(total))
        tl.debug_barrier()
        if tl.atomic_add(arrivals + unit, 1, sem="acq_rel") == active - 1:
            tl.store(out, _merged(results, log_totals, active, LANES, BLOCK), mask=live)
            tl.store(arrivals + unit, 0)
