"""Chooses each row's next token, with every option read from the device.

The choice is the largest of `score / temperature + Gumbel noise` among the tokens that pass the filters.
The noise is a hash of the seed, the position and the token, so a row cannot feel its neighbours.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from graphsafe.kernels.plan import ALL_BANNED, NO_TOKEN, NOT_FINITE, Column
from graphsafe.kernels.registry import operator

# `occurrences` holds IN_PROMPT if the prompt has the token, plus GENERATED for each time it was chosen.
IN_PROMPT, GENERATED = 1, 2
MIX_FIRST, MIX_SECOND = 0x85EBCA6B, 0xC2B2AE35  # The multipliers of MurmurHash3's finalizer.


@operator(writes=("history", "occurrences"))
def sample(
    logits: Tensor, rows: Tensor, lengths: Tensor, history: Tensor, bias: Tensor, occurrences: Tensor
) -> Tensor:
    """The int32 token of each row that samples, which also goes to its slot; NO_TOKEN for the others.

    A row with NaN or infinity, or with every token banned, gets a negative code. Its slot then gets token 0,
    since the next step may be running already.
    logits: float32 [rows, vocabulary]. bias, occurrences: [slots, vocabulary], read only if ADJUSTED.
    """
    tokens = torch.full((len(rows),), NO_TOKEN, dtype=torch.int32, device=rows.device)
    for index, (words, reals) in enumerate(_read(rows)):
        if words[Column.SAMPLES]:
            slot = words[Column.SLOT]
            position = int(lengths[slot])
            token = _choose(logits[index], words, reals, position, bias[slot], occurrences[slot])
            tokens[index], history[slot, position % history.shape[1]] = token, max(token, 0)
            if words[Column.ADJUSTED] and token >= 0:
                occurrences[slot, token] += GENERATED
    return tokens


@operator(writes=("history",))
def sample_ahead(
    logits: Tensor,
    rows: Tensor,
    owners: Tensor,
    positions: Tensor,
    history: Tensor,
    bias: Tensor,
    occurrences: Tensor,
    propose: bool,
) -> Tensor:
    """For each token, what `sample` would choose after it if the drafts up to it had been chosen.

    logits: [tokens, vocabulary]. With `propose`, each choice goes to `history`, as the next draft.
    """
    tokens, read = torch.full_like(owners, NO_TOKEN), _read(rows)
    for index, (owner, position) in enumerate(zip(owners.tolist(), (positions + 1).tolist(), strict=True)):
        words, reals = read[owner]
        slot, offset = words[Column.SLOT], index - words[Column.FIRST]
        if not words[Column.SAMPLES] or offset >= words[Column.COUNT]:
            continue
        seen = occurrences[slot]
        if words[Column.ADJUSTED]:
            drafts = history[slot, position - offset - words[Column.AHEAD] : position]
            seen = seen + GENERATED * drafts.bincount(minlength=len(seen))
        tokens[index] = _choose(logits[index], words, reals, position, bias[slot], seen)
        if propose:
            history[slot, position] = tokens[index].clamp(min=0)
    return tokens


def _read(rows: Tensor) -> list[tuple[list[int], list[float]]]:
    return list(zip(rows.tolist(), rows.view(torch.float32).tolist(), strict=True))


def _choose(
    scores: Tensor, words: list[int], reals: list[float], position: int, bias: Tensor, occurrences: Tensor
) -> int:
    if words[Column.ADJUSTED]:
        scores = _penalized(scores + bias, occurrences, reals)
    scores = scores / reals[Column.TEMPERATURE] if reals[Column.TEMPERATURE] else scores
    if not (best := scores.max()).isfinite():
        return ALL_BANNED if best == -torch.inf else NOT_FINITE
    if reals[Column.TEMPERATURE] > 0:
        scores = _filtered(scores, words[Column.TOP_K], reals)
        noise = _gumbel(words[Column.SEED_LOW], words[Column.SEED_HIGH], position, len(scores))
        scores = scores + torch.from_numpy(noise).to(scores.device)
    return int(scores.argmax())


def _penalized(scores: Tensor, occurrences: Tensor, options: Sequence[float]) -> Tensor:
    repetition, generated = options[Column.REPETITION], occurrences // GENERATED
    scores = torch.where(
        occurrences > 0, torch.where(scores > 0, scores / repetition, scores * repetition), scores
    )
    return scores - options[Column.FREQUENCY] * generated - options[Column.PRESENCE] * (generated > 0)


def _filtered(scores: Tensor, top_k: int, options: Sequence[float]) -> Tensor:
    """Top-k, then top-p, then min-p. Tokens that tie with one that passes also pass."""
    if top_k:
        scores = scores.masked_fill(scores < scores.topk(top_k).values[-1], -torch.inf)
    if options[Column.TOP_P] < 1:
        ranked = scores.topk(max(1, int((scores > -torch.inf).sum()))).values
        short_of_p = int((ranked.double().softmax(0).cumsum(0) < options[Column.TOP_P]).sum())
        scores = scores.masked_fill(scores < ranked[min(short_of_p, len(ranked) - 1)], -torch.inf)
    if options[Column.MIN_P] > 0:
        scores = scores.masked_fill((scores - scores.max()).exp() < options[Column.MIN_P], -torch.inf)
    return scores


def _mix(x: np.ndarray) -> np.ndarray:
    x = (x ^ (x >> 16)) * np.uint32(MIX_FIRST)
    x = (x ^ (x >> 13)) * np.uint32(MIX_SECOND)
    return x ^ (x >> 16)


def _gumbel(seed_low: int, seed_high: int, position: int, size: int) -> np.ndarray:
    low, high, at = np.array([[seed_low], [seed_high], [position]], dtype=np.int32).view(np.uint32)
    first_key = _mix(low + _mix(at))
    second_key = _mix(high ^ _mix(at + low))
    bits = _mix(_mix(np.arange(size, dtype=np.uint32) ^ first_key) + second_key)
    uniform = np.minimum((bits + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -np.log(-np.log1p(-uniform)).astype(np.float32)
