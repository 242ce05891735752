"""Causal attention over paged keys and values, with the head norms, RoPE and the cache write."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from graphsafe.kernels.alone import each_token
from graphsafe.kernels.registry import operator

SHORT_CONTEXT, FEW_ROWS = 1024, 16
_EARLY = (
    "plane", "page_table", "slots", "positions", "row_starts", "turns", "query_gain", "key_gain", "sinks",
    "depths", "exits",
)  # fmt: skip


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
    sinks: Tensor | None,
    arrivals: Tensor,
    eps: float,
    window: int,
    decode: bool,
    longest_row: int,
    depths: Tensor | None,
    exits: Tensor | None,
    short: bool,
    deterministic: bool,
) -> Tensor:
    """Store each token's key and value, and attend to its sequence up to and including it.

    qkv: [tokens, (heads + 2 kv_heads) * width]. plane: [2, pages, page_tokens, kv_heads, width].
    turns: float32 [tokens, width / 2, 2], the cosine and sine by which channel i turns with i + width / 2.
    sinks: float32 [heads], a score that joins each softmax and brings no value.
    arrivals: zeroed int32 counters for the GPU's use, left zeroed.
    window: how many tokens each one sees, itself included; 0 for all.
    decode: a promise that token i is the only token of row i.
    longest_row: a promise that no row has more tokens; 0 for none.
    depths: by token, and equal within a row. With them, `plane` is [2, loops, pages, ...]. A token is stored
        at its depth, and read at the lesser of the reader's depth and its own `exits[slot, position]`,
        an int32 table with an entry for every token that `page_table` can hold. Bytes would not do: where
        an operand's address comes from one, Triton orders a small tile's sums differently.
    short: for a decode of at most FEW_ROWS, a hint that no context is longer than SHORT_CONTEXT.
    """
    kv_heads, width = plane.shape[-2:]
    if deterministic:
        out = qkv.new_zeros(len(qkv), qkv.shape[1] - 2 * kv_heads * width)
        one_row = row_starts.new_tensor([0, 1])
        alone = each_token(qkv[: int(row_starts[-1])], slots, positions, turns, depths)
        for index, (token, slot, position, turn, depth_of_token) in enumerate(alone):
            out[index] = attend(
                token, plane, page_table, slot, position, one_row, turn, query_gain, key_gain, sinks,
                arrivals, eps, window, decode, 0, depth_of_token, exits, short, False,
            )[0]  # fmt: skip
        return out
    every = qkv.view(len(qkv), -1, width).to(torch.float32, copy=True)
    heads = every.shape[1] - 2 * kv_heads
    queries_and_keys = every[:, : heads + kv_heads]
    if query_gain is not None and key_gain is not None:
        gains = torch.cat([query_gain.expand(heads, -1), key_gain.expand(kv_heads, -1)])
        queries_and_keys.copy_(functional.rms_norm(queries_and_keys, (width,), None, eps) * gains)
    if turns is not None:
        pairs = queries_and_keys.unflatten(2, (2, -1)).mT
        turned = torch.view_as_complex(pairs.contiguous()) * torch.view_as_complex(turns)[:, None]
        pairs.copy_(torch.view_as_real(turned))
    queries, keys_and_values = every.to(qkv.dtype).split_with_sizes([heads, 2 * kv_heads], 1)
    new = keys_and_values.unflatten(1, (2, kv_heads)).transpose(0, 1)
    token_slots, token_positions = slots.tolist(), positions.tolist()
    results = []
    for start, end in pairwise(row_starts.tolist()):
        if end > start:
            cached = token_positions[start]
            first = max(0, cached - window + 1) if window else 0
            slot, depth = token_slots[start], None if depths is None else int(depths[start])
            own = plane if depth is None else plane[:, depth]
            seen = _extend(own, page_table[slot], new[:, start:end], first, cached)
            if exits is not None and depth:
                seen = _with_last_exited(seen, plane, page_table[slot], exits[slot], depth, first)
            results.append(_attend_row(queries[start:end], seen, window, sinks))
    if padding := len(qkv) - sum(map(len, results)):
        results.append(qkv.new_zeros(padding, heads * width))
    return torch.cat(results)


def _extend(plane: Tensor, table: Tensor, new: Tensor, first: int, cached: int) -> Tensor:
    """Store `new` after the cached tokens, and return the keys and values from position `first` on."""
    page_tokens, end = plane.shape[2], cached + new.shape[1]
    pages = table[first // page_tokens : -(-end // page_tokens)].tolist()
    base = first - first % page_tokens
    in_one_piece = pages == list(range(pages[0], pages[0] + len(pages)))  # Usual, and then nothing is copied.
    held = plane.narrow(1, pages[0], len(pages)) if in_one_piece else plane[:, pages]
    tokens = held.flatten(1, 2)
    tokens[:, cached - base : end - base] = new
    if not in_one_piece:
        changed = (cached - base) // page_tokens
        plane[:, pages[changed:]] = tokens.view(held.shape)[:, changed:]
    return tokens[:, first - base : end - base]


def _with_last_exited(
    seen: Tensor, planes: Tensor, table: Tensor, exits: Tensor, depth: int, first: int
) -> Tensor:
    (left,) = (exits[first : first + seen.shape[1]] < depth).nonzero(as_tuple=True)
    if not len(left):
        return seen
    at, page_tokens = first + left, planes.shape[3]
    return seen.index_copy(1, left, planes[:, exits[at].long(), table[at // page_tokens], at % page_tokens])


def _attend_row(queries: Tensor, seen: Tensor, window: int, sinks: Tensor | None) -> Tensor:
    """The queries belong to the last tokens of `seen`."""
    (count, _, width), (_, length, kv_heads, _) = queries.shape, seen.shape
    keys, values = seen.transpose(1, 2).chunk(2)
    if count == 1 and sinks is None:
        # The heads that share a key act as that key's queries, and need no mask.
        grouped = queries.view(1, kv_heads, -1, width)
        return functional.scaled_dot_product_attention(grouped, keys, values).reshape(1, -1)
    order = torch.arange(length, device=queries.device)
    distance = order[-count:, None] - order
    visible = (distance >= 0) & (distance < (window or length))
    by_head = queries.transpose(0, 1)[None]
    if sinks is not None:  # One more key, which alone has one more channel. So all heads still share a mask.
        keys, values = (functional.pad(it, (0, 1, 0, 1)) for it in (keys, values))
        keys[:, :, -1, -1] = width**0.5
        by_head = torch.cat(
            [by_head, sinks.to(by_head.dtype)[None, :, None, None].expand(1, -1, count, 1)], 3
        )
        visible = functional.pad(visible, (0, 1), value=True)
    attended = functional.scaled_dot_product_attention(
        by_head, keys, values, visible, scale=width**-0.5, enable_gqa=True
    )
    return attended[0, :, :, :width].transpose(0, 1).reshape(count, -1)
