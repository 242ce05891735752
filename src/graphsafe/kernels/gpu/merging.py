"""Joins the parts of a softmax that different programs computed. A part is a result and its log total."""

import triton
import triton.language as tl

from graphsafe.kernels.gpu.heads import NO_SCORE

_LOADED_AT_ONCE = tl.constexpr(8)


@triton.jit
def arrives_last(arrival: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Call it after storing a part. Whoever is last may read them all, and must zero the counter."""
    tl.debug_barrier()
    return tl.atomic_add(arrival, 1, sem="acq_rel") == programs - 1


@triton.jit
def as_part(top: tl.tensor, total: tl.tensor, weighted: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    total = tl.maximum(total, 1e-30)  # A window may hide all of a part from some lanes.
    return weighted * (1 / total)[:, None], top + tl.log2(total)


@triton.jit
def store_part(
    parts: tl.tensor, index: tl.tensor, result: tl.tensor, log_total: tl.tensor, LANES: tl.constexpr
) -> None:
    """Its first LANES lanes. Each takes four more floats than its channels, which keeps them aligned."""
    BLOCK: tl.constexpr = result.shape[1]
    lanes = tl.arange(0, result.shape[0])
    own = parts + (index * LANES + lanes) * (BLOCK + 4)
    tl.store(own[:, None] + tl.arange(0, BLOCK)[None, :], result, mask=lanes[:, None] < LANES)
    tl.store(own + BLOCK, log_total, mask=lanes < LANES)


@triton.jit
def add_part(
    top: tl.tensor, total: tl.tensor, weighted: tl.tensor, result: tl.tensor, log_total: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    new_top = tl.maximum(top, log_total)
    fade, share = tl.exp2(top - new_top), tl.exp2(log_total - new_top)
    return new_top, total * fade + share, weighted * fade[:, None] + result * share[:, None]


@triton.jit
def merged_in_turn(
    parts: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Any number of parts, each added by `add_part` to a softmax that begins with this top and total."""
    LANES: tl.constexpr = top.shape[0]
    weighted, channels = tl.zeros([LANES, BLOCK], tl.float32), tl.arange(0, BLOCK)[None, :]
    AT_ONCE: tl.constexpr = _LOADED_AT_ONCE if LANES * BLOCK <= 1024 else _LOADED_AT_ONCE // 2
    for start in range(0, count, AT_ONCE):
        loaded: tl.tuple = ()
        for offset in tl.static_range(AT_ONCE):
            own = parts + ((first + start + offset) * LANES + tl.arange(0, LANES)) * (BLOCK + 4)
            live = start + offset < count
            log_total = tl.load(own + BLOCK, mask=live, other=NO_SCORE, cache_modifier=".cg")
            loaded += (
                (tl.load(own[:, None] + channels, mask=live, other=0.0, cache_modifier=".cg"), log_total),
            )
        for offset in tl.static_range(AT_ONCE):
            top, total, weighted = add_part(top, total, weighted, loaded[offset][0], loaded[offset][1])
    return weighted / total[:, None]


@triton.jit
def merged_at_once(
    parts: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    MOST: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Sooner, for as many parts as fit in registers."""
    every = tl.arange(0, MOST)[:, None, None]
    own = parts + ((first + every) * LANES + tl.arange(0, LANES)[None, :, None]) * (BLOCK + 4)
    channels = tl.arange(0, BLOCK)[None, None, :]
    logs = tl.load(own + BLOCK, mask=every < count, other=NO_SCORE, cache_modifier=".cg")
    results = tl.load(own + channels, mask=every < count, other=0.0, cache_modifier=".cg")
    weights = tl.exp2(logs - tl.max(logs, 0)[None, :, :])
    return tl.sum(results * weights, 0) / tl.sum(weights, 0)


def part_floats(lanes: int, block: int) -> int:
    return lanes * (block + 4)
