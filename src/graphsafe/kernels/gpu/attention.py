"""`attend`: chooses the kernels and their settings from the shapes and the device."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor

from graphsafe.kernels.attention import FEW_ROWS, SHORT_CONTEXT
from graphsafe.kernels.gpu.decode_attention import attend_one_token
from graphsafe.kernels.gpu.fitting import Launch, halvings, run_first_that_fits
from graphsafe.kernels.gpu.heads import LOG2_E
from graphsafe.kernels.gpu.launch import MIN_DOT, dependent, processors
from graphsafe.kernels.gpu.merging import part_floats
from graphsafe.kernels.gpu.ordered_attention import attend_in_order, most_segments
from graphsafe.kernels.gpu.prefill_attention import attend_tiles, store_tokens
from graphsafe.kernels.gpu.tiles import most_tiles
from graphsafe.kernels.gpu.verify_attention import attend_few_tokens

_MAX_SPLITS = 16
_MAX_MERGED_VALUES = 8192  # The merging program holds all the splits' results in registers.
_MAX_PART_FLOATS = 8 << 20
_WARPS_PER_PROCESSOR = 8
# A program for each head reads again the keys that heads share, so it suits fewer rows if they do.
_MAX_ROWS_BY_HEAD, _MAX_UNSHARED_ROWS_BY_HEAD = 2, 8
_THIN_BLOCK_TOKENS = 32  # Such a block is done soonest by one warp, or two for a group.
# Small programs leave room beside them for the next projection's weights. Long contexts need more in flight.
_NEAR_KEY_BYTES, _MAX_NEAR_TOKENS = 8 << 10, 64
_FAR_KEY_BYTES, _MAX_FAR_TOKENS = 32 << 10, 128
_MAX_FEW_QUERY_BYTES = 16 << 10
_TILE_LANES, _TILE_TOKENS, _STAGES = 64, 64, 2


@dataclass(frozen=True)
class _Step:
    """What the kernels share: sizes, and runs of their arguments."""

    out: Tensor
    qkv: Tensor
    row_starts: Tensor
    sinks: Tensor | None
    arrivals: Tensor
    kv_heads: int
    group: int
    block: int
    eps: float | None
    cache: tuple[Any, ...]
    turning: tuple[Tensor | None, ...]
    layout: dict[str, Any]
    softmax: dict[str, Any]

    @property
    def rows(self) -> int:
        return len(self.row_starts) - 1

    @property
    def head_bytes(self) -> int:
        return self.block * self.qkv.itemsize

    @property
    def least_lanes(self) -> int:
        return max(MIN_DOT, triton.next_power_of_2(self.group))

    def block_tokens(self, key_bytes: int, most: int) -> int:
        return min(max(key_bytes // self.head_bytes, MIN_DOT), most)

    def splits(self, units: int, warps: int, most: int) -> int:
        """Enough programs to fill the device. A power of two, which keeps the compiled variants few."""
        room = _WARPS_PER_PROCESSOR * processors(self.qkv.device) // (units * warps)
        return 1 << max(1, min(room, most)).bit_length() - 1 if units <= len(self.arrivals) else 1

    def parts(self, units: int, each: int, lanes: int) -> Tensor:
        floats = units * each * part_floats(lanes, self.block) if each > 1 else 1
        return self.qkv.new_empty(floats, dtype=torch.float32)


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
    group, block = qkv.shape[1] // (width * kv_heads) - 2, max(MIN_DOT, triton.next_power_of_2(width))
    layout = {"KV_HEADS": kv_heads, "GROUP": group, "WIDTH": width, "BLOCK": block, "PAGE": page_tokens}
    step = _Step(
        qkv.new_empty(len(qkv), kv_heads * group * width), qkv, row_starts, sinks, arrivals,
        kv_heads, group, block, None if query_gain is None else eps,
        (*plane, page_table, page_table.stride(0), slots, positions, depths, exits, pages * page_tokens),
        (turns, query_gain, key_gain),
        layout | dependent(qkv.device),
        {"SCALE": width**-0.5 * LOG2_E.value, "WINDOW": window},
    )  # fmt: skip
    longest_row = 1 if decode else longest_row
    lanes = triton.next_power_of_2(group * longest_row)  # For a whole row.
    few = 0 < longest_row <= MIN_DOT and max(MIN_DOT, lanes) * step.head_bytes <= _MAX_FEW_QUERY_BYTES
    if deterministic:
        launches = _in_order(step, decode, lanes if few or decode else 0, page_table.shape[1] * page_tokens)
    elif decode:
        launches = _one_token(step, short or 0 < window <= SHORT_CONTEXT)
    elif few:
        launches = _few_tokens(step, max(MIN_DOT, lanes))
    else:
        launches = _by_tiles(step)
    run_first_that_fits(launches)
    return step.out


def _one_token(step: _Step, short: bool) -> Iterator[Launch]:
    rows = len(step.qkv)
    by_head = short and rows <= (_MAX_ROWS_BY_HEAD if step.group > 1 else _MAX_UNSHARED_ROWS_BY_HEAD)
    heads = 1 if by_head else step.group
    programs, real_lanes = step.kv_heads * step.group // heads, triton.next_power_of_2(heads)
    most = min(_MAX_SPLITS, _MAX_MERGED_VALUES // (real_lanes * step.block))
    block_tokens, warps = step.block_tokens(_NEAR_KEY_BYTES, _MAX_NEAR_TOKENS), 4
    if not short and rows <= FEW_ROWS:
        block_tokens, most = step.block_tokens(_FAR_KEY_BYTES, _MAX_FAR_TOKENS), 2 * most
    elif block_tokens == _THIN_BLOCK_TOKENS:
        warps = 1 if by_head else 2
    splits = step.splits(rows * programs, warps, most)
    if by_head and rows * programs <= len(step.arrivals):
        splits = most  # Few of a short context's splits have any keys, and the others end at once.
    parts = step.parts(rows * programs, splits, real_lanes)
    for (tokens,) in halvings((block_tokens,), (MIN_DOT,)):
        yield Launch(
            attend_one_token, (programs, rows, splits),
            step.out, step.qkv, *step.cache, *step.turning, step.sinks, parts, step.arrivals, step.eps,
            **step.softmax, **step.layout, HEADS=heads, LANES=1 if by_head else step.least_lanes,
            REAL_LANES=real_lanes, BLOCK_TOKENS=tokens, SPLITS=splits, num_warps=warps, num_stages=_STAGES,
        )  # fmt: skip


def _few_tokens(step: _Step, lanes: int) -> Iterator[Launch]:
    units = step.rows * step.kv_heads
    splits = step.splits(units, 4, _MAX_SPLITS)
    yield Launch(
        attend_few_tokens, (step.kv_heads, step.rows + 1, splits),
        step.out, step.qkv, *step.cache, step.row_starts, len(step.qkv), *step.turning, step.sinks,
        step.parts(units, splits, lanes), step.arrivals, step.eps, **step.softmax, **step.layout,
        LANES=lanes, NEW_TOKENS=MIN_DOT, BLOCK_TOKENS=step.block_tokens(_NEAR_KEY_BYTES, _MAX_NEAR_TOKENS),
        SPLITS=splits, num_stages=_STAGES,
    )  # fmt: skip
    yield from _by_tiles(step)  # Only tiles can cut a row's queries.


def _store(step: _Step) -> None:
    store_tokens[(len(step.qkv),)](
        step.out, step.qkv, *step.cache, *step.turning, step.eps, **step.layout,
        BLOCK_HEADS=triton.next_power_of_2(step.kv_heads * step.group),
        BLOCK_KV_HEADS=triton.next_power_of_2(step.kv_heads),
    )  # fmt: skip


def _tile(step: _Step) -> tuple[int, int]:
    """Its lanes, and the tokens in a block of keys."""
    shrink = min(max(1, step.head_bytes // 256), _TILE_TOKENS // MIN_DOT)  # For the sake of shared memory.
    return max(_TILE_LANES // shrink, triton.next_power_of_2(step.group)), _TILE_TOKENS // shrink


def _by_tiles(step: _Step) -> Iterator[Launch]:
    _store(step)
    for lanes, block_tokens in halvings(_tile(step), (step.least_lanes, MIN_DOT)):
        yield Launch(
            attend_tiles, (most_tiles(len(step.qkv), step.rows, lanes // step.group) * step.kv_heads,),
            step.out, *step.cache, step.row_starts, step.rows, step.sinks, **step.softmax, **step.layout,
            LANES=lanes, BLOCK_TOKENS=block_tokens, num_stages=_STAGES,
        )  # fmt: skip


def _in_order(step: _Step, decode: bool, row_lanes: int, context: int) -> Iterator[Launch]:
    """`row_lanes` is 0 unless every row is short. A block of keys keeps its size, which sets the bits."""
    _store(step)
    (tile_lanes, block_tokens), segments = _tile(step), most_segments(context)
    for (lanes,) in halvings((row_lanes or tile_lanes,), (step.least_lanes,)):
        tiles = len(step.qkv) if decode else most_tiles(len(step.qkv), step.rows, lanes // step.group)
        units = tiles * step.kv_heads
        may_split = row_lanes and units * segments * part_floats(lanes, step.block) <= _MAX_PART_FLOATS
        splits = step.splits(units, 2, segments) if may_split else 1
        yield Launch(
            attend_in_order, (units, splits),
            step.out, *step.cache, None if decode else step.row_starts, step.rows, step.sinks,
            step.parts(units, segments, lanes) if splits > 1 else None, segments, step.arrivals,
            **step.softmax, **step.layout, TILE_TOKENS=lanes // step.group, LANES=max(MIN_DOT, lanes),
            REAL_LANES=lanes, BLOCK_TOKENS=block_tokens, num_warps=2 if row_lanes and splits == 1 else 4,
            num_stages=_STAGES, enable_fp_fusion=False,
        )  # fmt: skip
