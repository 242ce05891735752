"""Causal attention over paged keys and values, with the head norms, RoPE and the cache write."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from graphsafe.kernels.registry import operator

_EARLY = ("plane", "page_table", "slots", "positions", "turns", "query_gain", "key_gain")


@operator(writes=("plane", "arrivals"), early_reads=_EARLY)
def attend(
    qkv: Tensor,
    plane: Tensor,
    page_table: Tensor,
    slots: Tensor,
    positions: Tensor,
    row_starts: Tensor,
    turns: Tensor | None,
    query_gain: Tensor | None,
    key_gain: Tensor | None,
    arrivals: Tensor,
    eps: float,
    window: int,
    decode: bool,
) -> Tensor:
    """Store each token's key and value, and attend to its sequence up to and including it.

    qkv: [tokens, (heads + 2 kv_heads) * width]. plane: [2, pages, page_tokens, kv_heads, width].
    turns: float32 [tokens, width / 2, 2], the cosine and sine by which channel i turns with i + width / 2.
    arrivals: zeroed int32 counters for the GPU's use, left zeroed.
    window: how many tokens each one sees, itself included; 0 for all.
    decode: a promise that token i is the only token of row i.
    """
    _, _, page_tokens, kv_heads, width = plane.shape
    starts = row_starts.tolist()
    heads = qkv.shape[1] // width - 2 * kv_heads
    out = qkv.new_zeros(len(qkv), heads, width)
    live = starts[-1]
    if not live:
        return out.flatten(1)
    rotating, values = qkv[:live].view(live, -1, width).split([heads + kv_heads, kv_heads], dim=1)
    if query_gain is not None and key_gain is not None:
        gains = torch.cat([query_gain.expand(heads, -1), key_gain.expand(kv_heads, -1)])
        rotating = functional.rms_norm(rotating, (width,), None, eps) * gains
    if turns is not None:
        cos, sin = turns[:live, None].unbind(-1)
        low, high = rotating.chunk(2, dim=-1)
        rotating = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(qkv.dtype)
    queries, keys = rotating.split([heads, kv_heads], dim=1)
    slots, positions = slots[:live], positions[:live]
    pages = page_table[slots, positions // page_tokens]
    plane[:, pages, positions % page_tokens] = torch.stack([keys, values])

    for start, end in pairwise(starts):
        if end > start:
            own_pages = page_table[int(slots[start])]
            out[start:end] = _attend_row(queries[start:end], plane, own_pages, int(positions[start]), window)
    return out.flatten(1)


def _attend_row(queries: Tensor, plane: Tensor, pages: Tensor, cached: int, window: int) -> Tensor:
    count, heads, width = queries.shape
    page_tokens, kv_heads = plane.shape[2:4]
    first, end = max(0, cached - window + 1) if window else 0, cached + count
    pages = pages[first // page_tokens : -(-end // page_tokens)]
    skipped = first % page_tokens
    seen = plane.index_select(1, pages).flatten(1, 2)[:, skipped : skipped + end - first]
    keys, values = seen.transpose(1, 2).unsqueeze(1)
    if count == 1:  # The heads that share a key act as that key's queries, and need no mask.
        grouped = queries.view(1, kv_heads, -1, width)
        return functional.scaled_dot_product_attention(grouped, keys, values).reshape(1, heads, width)
    distance = torch.arange(cached, end)[:, None] - torch.arange(first, end)
    visible = ((distance >= 0) & (distance < (window or end))).to(queries.device)
    by_head = queries.transpose(0, 1)[None]
    attended = functional.scaled_dot_product_attention(by_head, keys, values, visible, enable_gqa=True)
    return attended[0].transpose(0, 1)
