"""`attend`: chooses the kernels and their settings from the shapes and the device."""

import torch
import triton
from torch import Tensor

from graphsafe.kernels.gpu.decode_attention import attend_one_token
from graphsafe.kernels.gpu.heads import LOG2_E
from graphsafe.kernels.gpu.launch import MIN_DOT, dependent, processors
from graphsafe.kernels.gpu.prefill_attention import attend_tiles, store_tokens
from graphsafe.kernels.gpu.tiles import most_tiles
from graphsafe.kernels.gpu.verify_attention import attend_few_tokens

_MAX_SPLITS = 16
_MAX_MERGED_VALUES = 8192  # The merging program holds all the splits' results in registers.
_WARPS_PER_PROCESSOR = 8
_DECODE_KEY_BYTES = 8 << 10  # Small programs leave room beside them for the next projection's weights.
_MAX_DECODE_TOKENS, _DECODE_STAGES = 64, 2
_MAX_FEW_QUERY_BYTES = 16 << 10
_TILE_QUERIES, _TILE_TOKENS, _TILE_WARPS, _TILE_STAGES = 64, 64, 4, 2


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
) -> Tensor:
    pages, page_tokens, kv_heads, width = plane.shape[-4:]
    tokens, group = len(qkv), qkv.shape[1] // (width * kv_heads) - 2
    block, block_group = max(MIN_DOT, triton.next_power_of_2(width)), triton.next_power_of_2(group)
    out = qkv.new_empty(tokens, kv_heads * group * width)
    cache = (
        plane[0],
        plane[1],
        page_table,
        page_table.stride(0),
        slots,
        positions,
        depths,
        exits,
        pages * page_tokens,
    )
    turning, norm_eps = (turns, query_gain, key_gain), None if query_gain is None else eps
    common = {"KV_HEADS": kv_heads, "GROUP": group, "WIDTH": width, "BLOCK": block, "PAGE": page_tokens}
    common |= dependent(qkv.device)
    softmax = {"SCALE": width**-0.5 * LOG2_E.value, "WINDOW": window}
    block_tokens = min(max(_DECODE_KEY_BYTES // (block * qkv.itemsize), MIN_DOT), _MAX_DECODE_TOKENS)
    rows = len(row_starts) - 1

    if decode:
        units = tokens * kv_heads
        # Heads that share no keys leave a program little to do but wait, which more warps shorten.
        warps = 2 if block_tokens == 32 and (group > 1 or tokens > 1) else 4
        splits = _splits(units * warps, block_group * block, qkv.device) if units <= len(arrivals) else 1
        part_stride = triton.cdiv(splits * block_group * (block + 1), 16) * 16
        parts = qkv.new_empty(units * part_stride if splits > 1 else 1, dtype=torch.float32)
        attend_one_token[kv_heads, tokens, splits](
            out, qkv, *cache, *turning, sinks, parts, arrivals, norm_eps, **softmax, **common,
            BLOCK_GROUP=max(MIN_DOT, block_group), MERGE_GROUP=block_group,
            BLOCK_TOKENS=block_tokens, SPLITS=splits, PART_STRIDE=part_stride,
            num_warps=warps, num_stages=_DECODE_STAGES,
        )  # fmt: skip
        return out

    lanes = max(MIN_DOT, triton.next_power_of_2(group * longest_row))
    if 0 < longest_row <= MIN_DOT and lanes * block * qkv.itemsize <= _MAX_FEW_QUERY_BYTES:
        units = rows * kv_heads
        splits = _splits(units * 4, 1, qkv.device) if units <= len(arrivals) else 1
        parts = qkv.new_empty(units * splits * lanes * (block + 1) if splits > 1 else 1, dtype=torch.float32)
        attend_few_tokens[kv_heads, rows + 1, splits](
            out, qkv, *cache, row_starts, tokens, *turning, sinks, parts, arrivals, norm_eps, **softmax,
            **common, LANES=lanes, NEW_TOKENS=MIN_DOT, BLOCK_TOKENS=block_tokens, SPLITS=splits,
            num_stages=_DECODE_STAGES,
        )  # fmt: skip
        return out

    store_tokens[(tokens,)](
        out, qkv, *cache, *turning, norm_eps, **common,
        BLOCK_HEADS=triton.next_power_of_2(kv_heads * group), BLOCK_KV_HEADS=triton.next_power_of_2(kv_heads),
    )  # fmt: skip
    shrink = 1 if block * qkv.itemsize <= 256 else 2  # Wide heads would overflow shared memory.
    block_queries = max(_TILE_QUERIES // shrink, block_group)
    tiles = most_tiles(tokens, rows, block_queries // group)
    attend_tiles[(tiles * kv_heads,)](
        out, *cache, row_starts, rows, sinks, **softmax, **common,
        BLOCK_QUERIES=block_queries, BLOCK_TOKENS=_TILE_TOKENS // shrink,
        num_warps=_TILE_WARPS, num_stages=_TILE_STAGES,
    )  # fmt: skip
    return out


def _splits(warps: int, values_per_split: int, device: torch.device) -> int:
    """Enough programs to fill the device. A power of two, which keeps the compiled variants few."""
    room = _WARPS_PER_PROCESSOR * processors(device) // warps
    return 1 << max(1, min(room, _MAX_SPLITS, _MAX_MERGED_VALUES // values_per_split)).bit_length() - 1
