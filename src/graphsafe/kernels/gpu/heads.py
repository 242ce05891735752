"""Pieces that the decode and prefill attention kernels share. A head is WIDTH channels in a BLOCK."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
NO_SCORE = tl.constexpr(-1e30)  # Finite, so that a block with nothing visible yields zeros and not NaN.


@triton.jit
def _partners(WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    channels = tl.arange(0, BLOCK)[None, :]
    partners = tl.where(channels < WIDTH // 2, channels + WIDTH // 2, channels - WIDTH // 2)
    return tl.max_contiguous(tl.multiple_of(partners, [1, _run(WIDTH)]), [1, _run(WIDTH)])


@triton.jit
def load_factors(
    turns: tl.tensor, token: tl.tensor, gain: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """For each channel, the factors of itself and of its partner: the token's turn times the gain."""
    channels = tl.arange(0, BLOCK)[None, :]
    own, other = tl.full([1, BLOCK], 1.0, tl.float32), tl.zeros([1, BLOCK], tl.float32)
    if turns is not None:
        at = turns + token.to(tl.int64) * WIDTH + 2 * (channels % (WIDTH // 2))
        own, other = tl.load(at), tl.load(at + 1) * tl.where(channels < WIDTH // 2, -1.0, 1.0)
    if gain is not None:
        own *= tl.load(gain + channels, mask=channels < WIDTH, other=0.0).to(tl.float32)
        if turns is not None:
            other *= tl.load(gain + _partners(WIDTH, BLOCK), mask=channels < WIDTH, other=0.0).to(tl.float32)
    return own, other


@triton.jit
def load_heads(
    first: tl.tensor,
    factors: tl.tuple,
    EPS: tl.constexpr,
    TURNED: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """`load_lanes` of consecutive heads."""
    heads = tl.arange(0, BLOCK_HEADS)[:, None]
    return load_lanes(first + heads * WIDTH, heads < HEADS, factors, EPS, TURNED, WIDTH, BLOCK)


@triton.jit
def load_lanes(
    heads: tl.tensor,
    real: tl.tensor,
    factors: tl.tuple,
    EPS: tl.constexpr,
    TURNED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The heads at a column of addresses, in float32: normed unless EPS is None, then times any factors."""
    channels = tl.arange(0, BLOCK)[None, :]
    live = real & (channels < WIDTH)
    x = tl.load(heads + channels, mask=live, other=0.0).to(tl.float32)
    y = x if factors is None else x * factors[0]
    if TURNED:
        partner = tl.load(heads + _partners(WIDTH, BLOCK), mask=live, other=0.0)
        y += partner.to(tl.float32) * factors[1]
    if EPS is not None:
        y *= tl.rsqrt(tl.sum(x * x, 1) / WIDTH + EPS)[:, None]
    return y


@triton.constexpr_function
def _run(width: int) -> int:
    """The longest aligned run of channels that cannot straddle the two halves of a head."""
    half = width // 2
    return half & -half


@triton.jit
def cache_offsets(
    pages: tl.tensor, positions: tl.tensor, live: tl.tensor, TOKEN_STRIDE: tl.constexpr, PAGE: tl.constexpr
) -> tl.tensor:
    """Where these positions begin in a plane. In 64 bits: a plane may hold more than 2^31 elements."""
    page = tl.load(pages + positions // PAGE, mask=live, other=0).to(tl.int64)
    return (page * PAGE + positions % PAGE) * TOKEN_STRIDE


@triton.jit
def depth_of(depths: tl.tensor, token: tl.tensor) -> tl.tensor:
    return 0 if depths is None else tl.load(depths + token).to(tl.int64)


@triton.jit
def open_cache(
    keys: tl.tensor,
    values: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    slots: tl.tensor,
    depths: tl.tensor,
    exits: tl.tensor,
    plane_stride: tl.tensor,
    token: tl.tensor,
    kv_head: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """One head's keys and values at this token's depth, its pages, and in a looped model its exits."""
    table_row, depth = tl.load(slots + token).to(tl.int64) * table_stride, depth_of(depths, token)
    head = depth * plane_stride * TOKEN_STRIDE + kv_head * WIDTH
    cache: tl.tuple = (keys + head, values + head, page_table + table_row)
    if exits is not None:
        cache += (exits + table_row * PAGE, depth, plane_stride)
    return cache


@triton.jit
def load_cached(
    cache: tl.tuple,
    positions: tl.tensor,
    end: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Those from `end` on are zeros, whatever the pages hold. A token that exited is read where it left."""
    channels = tl.arange(0, BLOCK)[None, :]
    tokens = cache_offsets(cache[2], positions, positions < end, TOKEN_STRIDE, PAGE)
    if len(cache) > 3:
        last = tl.load(cache[3] + positions, mask=positions < end, other=0).to(tl.int64)
        tokens += tl.minimum(last - cache[4], 0) * cache[5] * TOKEN_STRIDE
    at = tokens[:, None] + channels
    live = (positions < end)[:, None] & (channels < WIDTH)
    return tl.load(cache[0] + at, mask=live, other=0.0), tl.load(cache[1] + at, mask=live, other=0.0)


@triton.jit
def tile_heads(
    out: tl.tensor,
    first_token: tl.tensor,
    count: tl.tensor,
    kv_head: tl.tensor,
    LANES: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Addresses and their mask. A tile is a few tokens times the heads of one group, and each has a lane."""
    lanes, channels = tl.arange(0, LANES)[:, None], tl.arange(0, BLOCK)[None, :]
    heads = ((first_token + lanes // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + lanes % GROUP
    return out + heads * WIDTH + channels, (lanes // GROUP < count) & (channels < WIDTH)


@triton.jit
def visible_from(own_positions: tl.tensor, seen: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    visible = seen[None, :] <= own_positions
    if WINDOW:
        visible &= seen[None, :] > own_positions - WINDOW
    return visible


@triton.jit
def load_sinks(sinks: tl.tensor, heads: tl.tensor, live: tl.tensor) -> tl.tensor:
    """As scores in base 2. A sink is a key whose value is zero."""
    return tl.maximum(tl.load(sinks + heads, mask=live, other=NO_SCORE) * LOG2_E, NO_SCORE)


@triton.jit
def empty_softmax(
    sinks: tl.tensor, kv_head: tl.tensor, has_sinks: tl.tensor, LANES: tl.constexpr, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The top and total of a tile that has seen no keys."""
    top, total = tl.full([LANES], NO_SCORE, tl.float32), tl.zeros([LANES], tl.float32)
    if sinks is not None:
        members = tl.arange(0, LANES) % GROUP
        live = (members >= 0) & has_sinks
        top, total = load_sinks(sinks, kv_head * GROUP + members, live), live.to(tl.float32)
    return top, total


@triton.jit
def weigh(
    queries: tl.tensor, keys: tl.tensor, visible: tl.tensor, top: tl.tensor, SCALE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The new top score in base 2, the keys' weights under it, and by how much earlier weights fade."""
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE
    scores = tl.where(visible, scores, -float("inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    return new_top, tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)


@triton.jit
def absorb(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    visible: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    weighted: tl.tensor,
    SCALE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add a block of keys to a running softmax."""
    new_top, weights, fade = weigh(queries, keys, visible, top, SCALE)
    weighted = tl.dot(weights.to(values.dtype), values, weighted * fade[:, None], input_precision="ieee")
    return new_top, total * fade + tl.sum(weights, 1), weighted
