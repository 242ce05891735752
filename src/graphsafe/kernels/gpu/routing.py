"""Chooses each token's experts, and lists each expert's tokens. A *pair* is one choice of one token."""

import triton
import triton.language as tl

from graphsafe.kernels import experts as twin
from graphsafe.kernels.gpu.launch import let_next_start, wait_for_previous

NO_EXPERT = tl.constexpr(twin.NO_EXPERT)
_TAKEN = tl.constexpr(-(2**31))


@triton.jit
def choose_experts(
    experts: tl.tensor,
    shares: tl.tensor,
    logits: tl.tensor,
    slots: tl.tensor,
    loads: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    let_next_start(DEPENDENT)
    token, every, choices = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, BLOCK_K)
    real = tl.load(slots + token) != 0
    wait_for_previous(DEPENDENT)
    scores = tl.load(logits + token * EXPERTS + every, mask=every < EXPERTS, other=-float("inf"))
    # Integers in the order of the floats: a warp finds their maximum in one instruction, and even NaN has a
    # place among them, so that every choice is an expert that exists.
    bits = tl.where(scores == scores, scores, -float("inf")).to(tl.int32, bitcast=True)
    keys = tl.where(every < EXPERTS, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), _TAKEN)
    chosen = tl.zeros([BLOCK_K], tl.int32)
    for choice in tl.static_range(TOP_K):
        best = tl.min(tl.where(keys == tl.max(keys), every, BLOCK))
        chosen = tl.where(choices == choice, best, chosen)
        keys = tl.where(every == best, _TAKEN, keys)
    live, top = choices < TOP_K, tl.max(scores)
    weights = tl.exp(tl.load(logits + token * EXPERTS + chosen, mask=live, other=-float("inf")) - top)
    total = tl.sum(weights) if RENORMALIZE else tl.sum(tl.exp(scores - top))
    tl.store(experts + token * TOP_K + choices, tl.where(real, chosen, NO_EXPERT), mask=live)
    tl.store(shares + token * TOP_K + choices, tl.where(real, weights / total, 0.0), mask=live)
    tl.atomic_add(loads + chosen, 1, mask=live & real, sem="relaxed")


@triton.jit(do_not_specialize=["pairs"])
def sort_pairs(
    order: tl.tensor,
    counts: tl.tensor,
    experts: tl.tensor,
    pairs: tl.tensor,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program for each expert puts its pairs in `order`, after those of the experts before it."""
    let_next_start(DEPENDENT)
    wait_for_previous(DEPENDENT)
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    earlier = tl.zeros([BLOCK], tl.int32)
    for start in range(0, pairs, BLOCK):
        chosen = tl.load(experts + start + lanes, mask=start + lanes < pairs, other=NO_EXPERT)
        earlier += ((chosen != NO_EXPERT) & (chosen < expert)).to(tl.int32)
    order += tl.sum(earlier)
    count = 0
    for start in range(0, pairs, BLOCK):
        own = tl.load(experts + start + lanes, mask=start + lanes < pairs, other=NO_EXPERT) == expert
        tl.store(order + count + tl.cumsum(own.to(tl.int32), 0) - 1, start + lanes, mask=own)
        count += tl.sum(own.to(tl.int32))
    tl.store(counts + expert, count)
