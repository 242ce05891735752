"""`sample`: many programs find each row's noisy maximum, and one a row then applies the filters.

Nothing is sorted. A candidate that fails a filter rules out every token that scores no higher, and the
next candidate is the noisy maximum of the rest. Top-p seldom needs a second candidate.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphsafe.kernels import sampling
from graphsafe.kernels.gpu.launch import dependent, let_next_start, wait_for_previous
from graphsafe.kernels.gpu.plan import ADJUSTED, AHEAD, COUNT, FIRST, NO_TOKEN, SAMPLES, SLOT, WORDS
from graphsafe.kernels.plan import Column

_TOP_K = tl.constexpr(Column.TOP_K.value)
_SEED_LOW = tl.constexpr(Column.SEED_LOW.value)
_SEED_HIGH = tl.constexpr(Column.SEED_HIGH.value)
_TEMPERATURE = tl.constexpr(Column.TEMPERATURE.value)
_TOP_P = tl.constexpr(Column.TOP_P.value)
_MIN_P = tl.constexpr(Column.MIN_P.value)
_REPETITION = tl.constexpr(Column.REPETITION.value)
_FREQUENCY = tl.constexpr(Column.FREQUENCY.value)
_PRESENCE = tl.constexpr(Column.PRESENCE.value)
_GENERATED = tl.constexpr(sampling.GENERATED)
_MIX_FIRST = tl.constexpr(sampling.MIX_FIRST)
_MIX_SECOND = tl.constexpr(sampling.MIX_SECOND)
_NOTHING = tl.constexpr(-float("inf"))
_CHUNK = 2048
_SWEEP = 8192


@triton.jit
def _real(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _MIX_FIRST
    x = (x ^ (x >> 13)) * _MIX_SECOND
    return x ^ (x >> 16)


@triton.jit
def _gumbel(row: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    low = tl.load(row + _SEED_LOW).to(tl.uint32, bitcast=True)
    high = tl.load(row + _SEED_HIGH).to(tl.uint32, bitcast=True)
    at = position.to(tl.uint32)
    bits = _mix(_mix(tokens.to(tl.uint32) ^ _mix(low + _mix(at))) + _mix(high ^ _mix(at + low)))
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # Small draws are the ones that win, and 1 - u would round them away.
    return -tl.log(tl.where(u < 0.01, u * (1 + u * (0.5 + u / 3)), -tl.log(1 - tl.maximum(u, 0.01))))


@triton.jit
def _scores(source: tl.tensor, tokens: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    """Logits after bias, penalties and temperature; `_NOTHING` for NaN and past the end."""
    logits, row, bias, occurrences, next_place, drafts = source
    live = tokens < VOCABULARY
    scores = tl.load(logits + tokens, mask=live, other=_NOTHING)
    if tl.load(row + ADJUSTED) != 0:
        scores += tl.load(bias + tokens, mask=live, other=0.0)
        seen = tl.load(occurrences + tokens, mask=live, other=0)
        for back in range(drafts):
            seen += tl.where(tokens == tl.load(next_place - 1 - back), _GENERATED, 0)
        repetition, generated = _real(row + _REPETITION), (seen // _GENERATED).to(tl.float32)
        scores = tl.where(seen > 0, tl.where(scores > 0, scores / repetition, scores * repetition), scores)
        scores -= _real(row + _FREQUENCY) * generated + _real(row + _PRESENCE) * tl.minimum(generated, 1.0)
    temperature = _real(row + _TEMPERATURE)
    scores *= 1 / tl.where(temperature > 0, temperature, 1.0)
    return tl.where(scores == scores, scores, _NOTHING)


@triton.jit
def _source(
    logits: tl.tensor,
    rows: tl.tensor,
    owners: tl.tensor,
    places: tl.tensor,
    history: tl.tensor,
    width: tl.tensor,
    bias: tl.tensor,
    occurrences: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor, tl.tensor]:
    """What `_scores` needs for this program's logits, the next position, and whether to sample at all.

    `places` are the positions by token if there are `owners`, and else the lengths by slot.
    """
    index = tl.program_id(0)
    row = rows + (index if owners is None else tl.load(owners + index)) * WORDS
    slot, samples = tl.load(row + SLOT).to(tl.int64), tl.load(row + SAMPLES) != 0
    if owners is None:
        position, drafts = tl.load(places + slot), 0
    else:
        offset = index - tl.load(row + FIRST)
        position, drafts = tl.load(places + index) + 1, offset + tl.load(row + AHEAD)
        samples &= offset < tl.load(row + COUNT)
    own, next_place = slot * VOCABULARY, history + slot * width + position % width
    source = logits + index.to(tl.int64) * VOCABULARY, row, bias + own, occurrences + own, next_place, drafts
    return source, position, samples


@triton.jit(do_not_specialize=["width"])
def _scan_chunks(
    logits: tl.tensor,
    rows: tl.tensor,
    owners: tl.tensor,
    places: tl.tensor,
    history: tl.tensor,
    width: tl.tensor,
    bias: tl.tensor,
    occurrences: tl.tensor,
    summaries: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """For each chunk: its noisy maximum, that token, its highest score and its lowest finite one."""
    let_next_start(DEPENDENT)
    wait_for_previous(DEPENDENT)
    source, position, samples = _source(
        logits, rows, owners, places, history, width, bias, occurrences, VOCABULARY
    )
    row, chunk = source[1], tl.program_id(1)
    if not samples:
        return
    summary = summaries + tl.program_id(0) * 4 * CHUNKS + chunk
    tokens = chunk * CHUNK + tl.arange(0, CHUNK)
    scores = _scores(source, tokens, VOCABULARY)
    if _real(row + _TEMPERATURE) > 0:
        tl.store(summary + 2 * CHUNKS, tl.max(scores))
        tl.store(summary + 3 * CHUNKS, tl.min(tl.where(scores > _NOTHING, scores, float("inf"))))
        scores += _gumbel(row, position, tokens)
    best, at = tl.max(scores, 0, return_indices=True)
    tl.store(summary, best)
    tl.store(summary + CHUNKS, (chunk * CHUNK + at).to(tl.float32, bitcast=True))


@triton.jit
def _top_k_floor(
    source: tl.tensor,
    k: tl.tensor,
    low: tl.tensor,
    top: tl.tensor,
    VOCABULARY: tl.constexpr,
    SWEEP: tl.constexpr,
) -> tl.tensor:
    """By bisection, a score that the best k tokens and their ties reach, and no others."""
    high, middle = top, top
    searching = low < top
    while searching:
        counts = tl.zeros([SWEEP], tl.int32)
        for start in range(0, VOCABULARY, SWEEP):
            counts += (_scores(source, start + tl.arange(0, SWEEP), VOCABULARY) >= middle).to(tl.int32)
        count = tl.sum(counts)
        low, high = tl.where(count >= k, middle, low), tl.where(count >= k, high, middle)
        middle = 0.5 * low + 0.5 * high
        searching = (count != k) & (low < middle) & (middle < high)
    return low


@triton.jit
def _share_above(
    source: tl.tensor,
    score: tl.tensor,
    floor: tl.tensor,
    top: tl.tensor,
    VOCABULARY: tl.constexpr,
    SWEEP: tl.constexpr,
) -> tl.tensor:
    """Of the probability at or above `floor`, the part that lies strictly above `score`."""
    above, total = tl.zeros([SWEEP], tl.float32), tl.zeros([SWEEP], tl.float32)
    for start in range(0, VOCABULARY, SWEEP):
        scores = _scores(source, start + tl.arange(0, SWEEP), VOCABULARY)
        mass = tl.where(scores >= floor, tl.exp(scores - top), 0.0)
        above += tl.where(scores > score, mass, 0.0)
        total += mass
    return tl.sum(above) / tl.sum(total)


@triton.jit
def _next_candidate(
    source: tl.tensor,
    position: tl.tensor,
    rejected: tl.tensor,
    floor: tl.tensor,
    VOCABULARY: tl.constexpr,
    SWEEP: tl.constexpr,
) -> tl.tensor:
    best, chosen = tl.full([SWEEP], _NOTHING, tl.float32), tl.zeros([SWEEP], tl.int32)
    for start in range(0, VOCABULARY, SWEEP):
        tokens = start + tl.arange(0, SWEEP)
        scores = _scores(source, tokens, VOCABULARY)
        allowed = (scores > rejected) & (scores >= floor)
        noisy = tl.where(allowed, scores + _gumbel(source[1], position, tokens), _NOTHING)
        best, chosen = tl.maximum(best, noisy), tl.where(noisy > best, tokens, chosen)
    return tl.min(tl.where(best == tl.max(best), chosen, VOCABULARY - 1))


@triton.jit
def _score_of(source: tl.tensor, token: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    return tl.max(_scores(source, token + tl.arange(0, 1), VOCABULARY))


@triton.jit(do_not_specialize=["width"])
def _choose(
    logits: tl.tensor,
    rows: tl.tensor,
    owners: tl.tensor,
    places: tl.tensor,
    history: tl.tensor,
    width: tl.tensor,
    bias: tl.tensor,
    occurrences: tl.tensor,
    summaries: tl.tensor,
    chosen: tl.tensor,
    REMEMBER: tl.constexpr,
    VOCABULARY: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr,
    SWEEP: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    wait_for_previous(DEPENDENT)
    source, position, samples = _source(
        logits, rows, owners, places, history, width, bias, occurrences, VOCABULARY
    )
    row, index = source[1], tl.program_id(0)
    if not samples:
        tl.store(chosen + index, NO_TOKEN)
        return
    chunks = tl.arange(0, BLOCK_CHUNKS)
    summary, live = summaries + index * 4 * CHUNKS + chunks, chunks < CHUNKS
    bests = tl.load(summary, mask=live, other=_NOTHING)
    candidates = tl.load(summary + CHUNKS, mask=live, other=0.0).to(tl.int32, bitcast=True)
    token = tl.min(tl.where(live & (bests == tl.max(bests)), candidates, VOCABULARY - 1))

    top_k, top_p, min_p = tl.load(row + _TOP_K), _real(row + _TOP_P), _real(row + _MIN_P)
    if (_real(row + _TEMPERATURE) > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
        top = tl.max(tl.load(summary + 2 * CHUNKS, mask=live, other=_NOTHING))
        k_floor = tl.min(tl.load(summary + 3 * CHUNKS, mask=live, other=float("inf")))
        if top_k > 0:
            k_floor = _top_k_floor(source, top_k, k_floor, top, VOCABULARY, SWEEP)
        floor = tl.maximum(k_floor, tl.where(min_p > 0, top + tl.log(tl.maximum(min_p, 1e-37)), _NOTHING))
        score = _score_of(source, token, VOCABULARY)
        searching = score < top
        while searching:  # Each round raises the score, and the top score always passes.
            passes = score >= floor
            if passes & (top_p < 1):
                passes = _share_above(source, score, k_floor, top, VOCABULARY, SWEEP) < top_p
            rejected = score
            if not passes:
                token = _next_candidate(source, position, rejected, floor, VOCABULARY, SWEEP)
                score = _score_of(source, token, VOCABULARY)
            searching = (score > rejected) & (score < top)

    tl.store(chosen + index, token)
    if REMEMBER:
        tl.store(source[4], token)
    if owners is None:  # noqa: SIM102 - Triton decides this test when it compiles, and the next when it runs.
        if tl.load(row + ADJUSTED) != 0:
            tl.debug_barrier()  # Every warp has finished reading the counts.
            tl.atomic_add(source[3] + token, _GENERATED, sem="relaxed")


def sample(
    logits: Tensor, rows: Tensor, lengths: Tensor, history: Tensor, bias: Tensor, occurrences: Tensor
) -> Tensor:
    return sample_ahead(logits, rows, None, lengths, history, bias, occurrences, True)


def sample_ahead(
    logits: Tensor,
    rows: Tensor,
    owners: Tensor | None,
    positions: Tensor,
    history: Tensor,
    bias: Tensor,
    occurrences: Tensor,
    propose: bool,
) -> Tensor:
    count, vocabulary = logits.shape
    chunks, launch = triton.cdiv(vocabulary, _CHUNK), dependent(logits.device)
    chosen = logits.new_empty(count, dtype=torch.int32)
    summaries = logits.new_empty(count, 4, chunks)
    shared = logits, rows, owners, positions, history, history.shape[1], bias, occurrences, summaries
    # Both kernels compare the scores that they compute, so neither may round them differently.
    _scan_chunks[count, chunks](*shared, vocabulary, _CHUNK, chunks, enable_fp_fusion=False, **launch)
    _choose[(count,)](
        *shared, chosen, propose, vocabulary, chunks, triton.next_power_of_2(chunks),
        min(_SWEEP, triton.next_power_of_2(vocabulary)), num_warps=16, enable_fp_fusion=False, **launch,
    )  # fmt: skip
    return chosen
