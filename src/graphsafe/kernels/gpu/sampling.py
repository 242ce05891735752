"""`sample`: many programs find each row's noisy maximum, and one a row then applies the filters.

Nothing is sorted. A candidate that fails a filter rules out every token that scores no higher, and the
next candidate is the noisy maximum of the rest. The first kernel sums up each *run* of neighbouring tokens,
from which the second can tell the few runs that it must read again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphsafe.kernels import sampling
from graphsafe.kernels.gpu.launch import dependent, let_next_start, wait_for_previous
from graphsafe.kernels.gpu.plan import ADJUSTED, AHEAD, COUNT, FIRST, NO_TOKEN, SAMPLES, SLOT, WORDS
from graphsafe.kernels.plan import ALL_BANNED, NOT_FINITE, Column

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
_BROKEN = tl.constexpr(float("inf"))
_ALL_BANNED, _NOT_FINITE = tl.constexpr(ALL_BANNED), tl.constexpr(NOT_FINITE)
_RUN = tl.constexpr(64)
# How many runs are read at a time: to sum them up, to add up probability, and for anything else.
_SCANNED_RUNS, _WEIGHED_RUNS, _SEARCHED_RUNS = 32, tl.constexpr(256), tl.constexpr(64)
# The lists in a row's summary, with an entry for each run. The last is scratch for `_list`.
_NOISY, _WINNER, _WINNING_SCORE, _TOP, _LISTED, _LISTS = map(tl.constexpr, range(6))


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
    """Logits after bias, penalties and temperature; `_NOTHING` past the end, and `_BROKEN` for NaN."""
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
    return tl.where(scores == scores, scores, _BROKEN)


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
def _scan_runs(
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
    RUNS: tl.constexpr,
    SCANNED: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """For each run: its noisy maximum, that token, its score, and the highest score."""
    let_next_start(DEPENDENT)
    wait_for_previous(DEPENDENT)
    source, position, samples = _source(
        logits, rows, owners, places, history, width, bias, occurrences, VOCABULARY
    )
    row, runs = source[1], tl.program_id(1) * SCANNED + tl.arange(0, SCANNED)
    if not samples:
        return
    summary, lanes = summaries + tl.program_id(0) * _LISTS * RUNS + runs, tl.arange(0, _RUN)[None, :]
    tokens = runs[:, None] * _RUN + lanes
    scores = _scores(source, tokens, VOCABULARY)
    noisy, drawn = scores, _real(row + _TEMPERATURE) > 0
    if drawn:
        noisy += _gumbel(row, position, tokens)
    best, at = tl.max(noisy, 1, return_indices=True)
    tl.store(summary + _NOISY * RUNS, best)
    tl.store(summary + _WINNER * RUNS, (runs * _RUN + at).to(tl.float32, bitcast=True))
    if drawn:
        tl.store(summary + _WINNING_SCORE * RUNS, tl.max(tl.where(lanes == at[:, None], scores, _NOTHING), 1))
        tl.store(summary + _TOP * RUNS, tl.max(scores, 1))


@triton.jit
def _list(listed: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Write down the wanted runs, and return how many they are."""
    places = tl.cumsum(wanted.to(tl.int32), 0)
    tl.debug_barrier()
    tl.store(listed + places - 1, tl.arange(0, wanted.shape[0]), mask=wanted)
    tl.debug_barrier()
    return tl.max(places)


@triton.jit
def _listed_tokens(
    listed: tl.tensor, start: tl.tensor, count: tl.tensor, AT_ONCE: tl.constexpr, VOCABULARY: tl.constexpr
) -> tl.tensor:
    entries = start + tl.arange(0, AT_ONCE)[:, None]
    return tl.load(listed + entries, mask=entries < count, other=VOCABULARY) * _RUN + tl.arange(0, _RUN)


@triton.jit
def _order(score: tl.tensor) -> tl.tensor:
    bits = score.to(tl.int32, bitcast=True).to(tl.int64)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _between(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Halfway, by the number of floats, so that 32 halvings are enough for any two."""
    middle = (_order(low) + _order(high)) >> 1
    return tl.where(middle < 0, (1 << 31) - middle, middle).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _top_k_floor(
    source: tl.tuple, listed: tl.tensor, tops: tl.tensor, k: tl.tensor, VOCABULARY: tl.constexpr
) -> tl.tensor:
    """By bisection, a score that the best k tokens and their ties reach, and no others."""
    # First by the runs alone: if k of them reach a score, so do k tokens.
    low, top = tl.full([], _NOTHING, tl.float32), tl.max(tops)
    high, middle, searching = top, top, low < top
    while searching:
        reached = tl.sum((tops >= middle).to(tl.int32))
        low, high = tl.where(reached >= k, middle, low), tl.where(reached >= k, high, middle)
        middle = _between(low, high)
        searching = ((reached < k) | (reached > tl.maximum(k, _SEARCHED_RUNS))) & (low < middle)
    count = _list(listed, (tops >= low) & (tops > _NOTHING))
    first_scores = _scores(source, _listed_tokens(listed, 0, count, _SEARCHED_RUNS, VOCABULARY), VOCABULARY)
    high, middle, searching = top, top, low < top
    while searching:
        counts = (first_scores >= middle).to(tl.int32)
        for start in range(_SEARCHED_RUNS, count, _SEARCHED_RUNS):
            tokens = _listed_tokens(listed, start, count, _SEARCHED_RUNS, VOCABULARY)
            counts += (_scores(source, tokens, VOCABULARY) >= middle).to(tl.int32)
        reached = tl.sum(counts)
        low, high = tl.where(reached >= k, middle, low), tl.where(reached >= k, high, middle)
        middle = _between(low, high)
        searching = (reached != k) & (low < middle)
    return low


@triton.jit
def _share_above(
    source: tl.tuple,
    listed: tl.tensor,
    tops: tl.tensor,
    score: tl.tensor,
    floor: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tl.tensor:
    """Of the probability at or above `floor`, the part that lies strictly above `score`."""
    top, count = tl.max(tops), _list(listed, (tops >= floor) & (tops > _NOTHING))
    above, total = tl.zeros([_WEIGHED_RUNS], tl.float32), tl.zeros([_WEIGHED_RUNS], tl.float32)
    for start in range(0, count, _WEIGHED_RUNS):
        scores = _scores(source, _listed_tokens(listed, start, count, _WEIGHED_RUNS, VOCABULARY), VOCABULARY)
        mass = tl.where(scores >= floor, tl.exp(scores - top), 0.0)
        above += tl.sum(tl.where(scores > score, mass, 0.0), 1)
        total += tl.sum(mass, 1)
    return tl.sum(above) / tl.sum(total)


@triton.jit
def _next_candidate(
    source: tl.tuple,
    listed: tl.tensor,
    runs: tl.tuple,
    position: tl.tensor,
    rejected: tl.tensor,
    floor: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tl.tensor:
    """A run's winner that is still allowed can lose only to tokens of runs with a better one."""
    bests, winning_scores, tops = runs
    to_beat = tl.max(tl.where((winning_scores > rejected) & (winning_scores >= floor), bests, _NOTHING))
    count = _list(listed, (bests >= to_beat) & (tops > rejected) & (tops >= floor))
    best = tl.full([_SEARCHED_RUNS, _RUN], _NOTHING, tl.float32)
    chosen = tl.zeros([_SEARCHED_RUNS, _RUN], tl.int32)
    for start in range(0, count, _SEARCHED_RUNS):
        tokens = _listed_tokens(listed, start, count, _SEARCHED_RUNS, VOCABULARY)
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
    RUNS: tl.constexpr,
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
    runs, summary = tl.arange(0, RUNS), summaries + index * _LISTS * RUNS
    live = runs * _RUN < VOCABULARY
    bests = tl.load(summary + _NOISY * RUNS + runs, mask=live, other=_NOTHING)
    candidates = tl.load(summary + _WINNER * RUNS + runs, mask=live, other=0.0).to(tl.int32, bitcast=True)
    best = tl.max(bests)
    if (best == _BROKEN) | (best == _NOTHING):
        tl.store(chosen + index, tl.where(best == _BROKEN, _NOT_FINITE, _ALL_BANNED))
        if REMEMBER:
            tl.store(source[4], 0)
        return
    token = tl.min(tl.where(live & (bests == best), candidates, VOCABULARY - 1))

    top_k, top_p, min_p = tl.load(row + _TOP_K), _real(row + _TOP_P), _real(row + _MIN_P)
    if (_real(row + _TEMPERATURE) > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
        tops = tl.load(summary + _TOP * RUNS + runs, mask=live, other=_NOTHING)
        winning_scores = tl.load(summary + _WINNING_SCORE * RUNS + runs, mask=live, other=_NOTHING)
        listed = (summary + _LISTED * RUNS).to(tl.pointer_type(tl.int32))
        top, k_floor = tl.max(tops), tl.full([], _NOTHING, tl.float32)
        if top_k > 0:
            k_floor = _top_k_floor(source, listed, tops, top_k, VOCABULARY)
        floor = tl.maximum(k_floor, tl.where(min_p > 0, top + tl.log(tl.maximum(min_p, 1e-37)), _NOTHING))
        score = _score_of(source, token, VOCABULARY)
        searching = score < top
        while searching:  # Each round raises the score, and the top score always passes.
            passes = score >= floor
            if passes & (top_p < 1):
                passes = _share_above(source, listed, tops, score, k_floor, VOCABULARY) < top_p
            rejected = score
            if not passes:
                token = _next_candidate(
                    source, listed, (bests, winning_scores, tops), position, rejected, floor, VOCABULARY
                )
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
    programs, launch = triton.cdiv(vocabulary, _SCANNED_RUNS * _RUN.value), dependent(logits.device)
    runs = triton.next_power_of_2(programs) * _SCANNED_RUNS
    chosen = logits.new_empty(count, dtype=torch.int32)
    summaries = logits.new_empty(count, _LISTS.value, runs)
    shared = logits, rows, owners, positions, history, history.shape[1], bias, occurrences, summaries
    # Both kernels compare the scores that they compute, so neither may round them differently.
    _scan_runs[count, programs](*shared, vocabulary, runs, _SCANNED_RUNS, enable_fp_fusion=False, **launch)
    _choose[(count,)](
        *shared, chosen, propose, vocabulary, runs, num_warps=16, enable_fp_fusion=False, **launch
    )
    return chosen
