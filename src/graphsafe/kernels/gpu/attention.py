"""`attend`: chooses the kernels and their settings from the shapes and the device."""

import torch
import triton
from torch import Tensor

from graphsafe.kernels.gpu.decode_attention import attend_one_token
from graphsafe.kernels.gpu.heads import LOG2_E
from graphsafe.kernels.gpu.launch import MIN_DOT, dependent, processors
from graphsafe.kernels.gpu.merging import part_floats
from graphsafe.kernels.gpu.ordered_attention import SEGMENT, attend_in_order
from graphsafe.kernels.gpu.prefill_attention import attend_tiles, store_tokens
from graphsafe.kernels.gpu.tiles import most_tiles
from graphsafe.kernels.gpu.verify_attention import attend_few_tokens

T: dict = {}
_MAX_PART_FLOATS = 4 << 20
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
    short: bool,
    deterministic: bool,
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

    if decode and not deterministic:
        heads = 1 if T.get("by_head", short) else group
        units, real_lanes = tokens * kv_heads * group // heads, triton.next_power_of_2(heads)
        # Heads that share no keys leave a program little to do but wait, which more warps shorten.
        warps = T.get("warps", 2 if block_tokens == 32 and (heads > 1 or tokens > 1) else 4)
        splits = _splits(units * warps, real_lanes * block, qkv.device) if units <= len(arrivals) else 1
        splits = T.get("splits", splits)
        attend_one_token[units // tokens, tokens, splits](
            out, qkv, *cache, *turning, sinks, _parts(qkv, units, splits, real_lanes, block), arrivals, norm_eps,
            **softmax, **common, HEADS=heads, LANES=1 if T.get("by_head", short) else max(MIN_DOT, real_lanes), REAL_LANES=real_lanes,
            BLOCK_TOKENS=T.get("block", block_tokens), SPLITS=splits, EARLY=T.get("early", False), num_warps=warps, num_stages=T.get("stages", _DECODE_STAGES),
        )  # fmt: skip
        return out

    real_lanes = triton.next_power_of_2(group * (1 if decode else longest_row))
    lanes = max(MIN_DOT, real_lanes)
    few = decode or (0 < longest_row <= MIN_DOT and lanes * block * qkv.itemsize <= _MAX_FEW_QUERY_BYTES)
    if few and not deterministic:
        units = rows * kv_heads
        splits = _splits(units * 4, 1, qkv.device) if units <= len(arrivals) else 1
        attend_few_tokens[kv_heads, rows + 1, splits](
            out, qkv, *cache, row_starts, tokens, *turning, sinks, _parts(qkv, units, splits, lanes, block),
            arrivals, norm_eps, **softmax, **common, LANES=lanes, NEW_TOKENS=MIN_DOT, BLOCK_TOKENS=block_tokens,
            SPLITS=splits, num_stages=_DECODE_STAGES,
        )  # fmt: skip
        return out

    store_tokens[(tokens,)](
        out, qkv, *cache, *turning, norm_eps, **common,
        BLOCK_HEADS=triton.next_power_of_2(kv_heads * group), BLOCK_KV_HEADS=triton.next_power_of_2(kv_heads),
    )  # fmt: skip
    shrink = 1 if block * qkv.itemsize <= 256 else 2  # Wide heads would overflow shared memory.
    if not few:
        lanes = real_lanes = max(T.get("lanes", _TILE_QUERIES) // shrink, block_group)
    tile_tokens = real_lanes // group
    units = (tokens if decode else most_tiles(tokens, rows, tile_tokens)) * kv_heads
    common |= {
        "LANES": lanes,
        "BLOCK_TOKENS": T.get("block", _TILE_TOKENS) // shrink,
        "num_warps": T.get("warps", _TILE_WARPS),
    }
    if not deterministic:
        attend_tiles[(units,)](
            out,
            *cache,
            row_starts,
            rows,
            sinks,
            **softmax,
            **common,
            num_stages=T.get("stages", _TILE_STAGES),
        )
        return out

    segments = triton.cdiv(page_table.shape[1] * page_tokens, SEGMENT.value)
    splits = min(segments, T.get("room", 2) * processors(qkv.device) // units) if few else 1
    shared = splits > 1 and units * segments * part_floats(real_lanes, block) <= _MAX_PART_FLOATS
    attend_in_order[units, splits if shared else 1](
        out, *cache, None if decode else row_starts, rows, sinks,
        _parts(qkv, units, segments, real_lanes, block) if shared else None, segments, arrivals,
        **softmax, **common, TILE_TOKENS=tile_tokens, REAL_LANES=real_lanes, num_stages=T.get("stages", _TILE_STAGES),
        enable_fp_fusion=False,
    )  # fmt: skip
    return out


def _parts(like: Tensor, units: int, each: int, lanes: int, block: int) -> Tensor:
    return like.new_empty(units * each * part_floats(lanes, block) if each > 1 else 1, dtype=torch.float32)


def _splits(warps: int, values_per_split: int, device: torch.device) -> int:
    """Enough programs to fill the device. A power of two, which keeps the compiled variants few."""
    room = _WARPS_PER_PROCESSOR * processors(device) // warps
    return 1 << max(1, min(room, _MAX_SPLITS, _MAX_MERGED_VALUES // values_per_split)).bit_length() - 1
