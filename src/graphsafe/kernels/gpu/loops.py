"""`keep_ready`, `locate` and `close_loop`. All are ordinary launches, so later kernels may read early."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphsafe.kernels import loops
from graphsafe.kernels.gpu.norms import unit_rms, whole_row
from graphsafe.kernels.gpu.plan import COUNT, FIRST, FROM_DEVICE, SLOT, WORDS
from graphsafe.kernels.loops import Rule
from graphsafe.kernels.plan import Column

_DEPTH = tl.constexpr(Column.DEPTH.value)
_EXITED = tl.constexpr(loops.EXITED)
_RULE_WORDS = tl.constexpr(len(Rule))
_MIN_LOOPS = tl.constexpr(Rule.MIN_LOOPS.value)
_MAX_LOOPS = tl.constexpr(Rule.MAX_LOOPS.value)
_THRESHOLD = tl.constexpr(Rule.THRESHOLD.value)
_SURVIVAL = tl.constexpr(Rule.SURVIVAL.value)
_BLOCK_WORDS = tl.constexpr(triton.next_power_of_2(len(Column)))
_BLOCK_TOKENS = 128


@triton.jit
def _keep_ready(
    ready: tl.tensor,
    rows: tl.tensor,
    progress: tl.tensor,
    LEAST: tl.constexpr,
    MOST: tl.constexpr,
    THEN: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0) * WORDS, tl.arange(0, _BLOCK_WORDS)
    words, own = tl.load(rows + row + columns, mask=columns < WORDS), progress + tl.load(rows + row + SLOT)
    gated, now = tl.load(rows + row + _DEPTH) == FROM_DEVICE, tl.load(own)
    within = (now >= LEAST) & (now <= MOST)
    stays = (columns == FIRST) | (columns == COUNT) | (columns > _DEPTH) | within | ~gated
    tl.store(ready + row + columns, tl.where(stays, words, 0), mask=columns < WORDS)
    if THEN is not None:
        tl.store(own, THEN, mask=gated & within)


@triton.jit(do_not_specialize=["table_stride", "tokens"])
def _locate(
    cells: tl.tensor,
    depths: tl.tensor,
    rows: tl.tensor,
    owners: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    page_table: tl.tensor,
    progress: tl.tensor,
    table_stride: tl.tensor,
    tokens: tl.tensor,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tokens - 1)
    slot, position = tl.load(slots + at).to(tl.int64), tl.load(positions + at)
    page = tl.load(page_table + slot * table_stride + position // PAGE).to(tl.int64)
    depth = tl.load(rows + tl.load(owners + at) * WORDS + _DEPTH)
    depth = tl.maximum(tl.where(depth == FROM_DEVICE, tl.load(progress + slot), depth), 0)
    tl.store(cells + at, page * PAGE + position % PAGE)
    tl.store(depths + at, tl.where(slot != 0, depth, 0))


@triton.jit(do_not_specialize=["exits_stride"])
def _close_loop(
    stream: tl.tensor,
    gain: tl.tensor,
    EPS: tl.constexpr,
    gate: tl.tensor,
    gate_bias: tl.tensor,
    latents: tl.tensor,
    rows: tl.tensor,
    owners: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    cells: tl.tensor,
    depths: tl.tensor,
    exits: tl.tensor,
    progress: tl.tensor,
    rules: tl.tensor,
    exits_stride: tl.tensor,
    LATENT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    slot, depth, wide = tl.load(slots + token).to(tl.int64), tl.load(depths + token), columns < WIDTH
    own_exit = exits + slot * exits_stride + tl.load(positions + token)
    decides = tl.load(rows + tl.load(owners + token) * WORDS + _DEPTH) == FROM_DEVICE
    state, rule = latents + tl.load(cells + token) * LATENT_STRIDE + columns, rules + slot * _RULE_WORDS
    new = tl.load(stream + token * WIDTH + columns, mask=wide, other=0.0).to(tl.float32)
    if (slot == 0) | (depth > tl.load(own_exit)):
        return
    if gain is not None:
        new = unit_rms(new, EPS, WIDTH) * tl.load(gain + columns, mask=wide, other=0.0).to(tl.float32)
        new = new.to(stream.dtype.element_ty).to(tl.float32)
    if decides:
        survival = tl.where(depth > 0, tl.load(rule + _SURVIVAL), 1.0)
        if gate is not None:
            logit = tl.sum(new * tl.load(gate + columns, mask=wide, other=0.0).to(tl.float32))
            survival *= 1 - tl.sigmoid(logit + tl.load(gate_bias).to(tl.float32))
            settled = 1 - survival >= tl.load(rule + _THRESHOLD)
        else:
            change = new - tl.load(state, mask=wide, other=0.0).to(tl.float32)
            settled = tl.sqrt(tl.sum(change * change) / tl.sum(new * new)) < tl.load(rule + _THRESHOLD)
        leaves = depth + 1 >= tl.where(settled, tl.load(rule + _MIN_LOOPS), tl.load(rule + _MAX_LOOPS))
        tl.debug_barrier()  # Every warp has read what changes here.
        tl.store(rule + _SURVIVAL, survival)
        tl.store(progress + slot, tl.where(leaves, _EXITED - depth, depth + 1))
        tl.store(own_exit, depth, mask=leaves)
    tl.store(state, new, mask=wide)


def keep_ready(rows: Tensor, progress: Tensor, least: int, most: int, then: int | None) -> Tensor:
    ready = torch.empty_like(rows)
    _keep_ready[(len(rows),)](ready, rows, progress, least, most, then, num_warps=1)
    return ready


def locate(
    rows: Tensor,
    owners: Tensor,
    slots: Tensor,
    positions: Tensor,
    page_table: Tensor,
    progress: Tensor,
    page: int,
) -> tuple[Tensor, Tensor]:
    outputs = torch.empty_like(slots, dtype=torch.int64), torch.empty_like(slots)
    _locate[(triton.cdiv(len(slots), _BLOCK_TOKENS),)](
        *outputs, rows, owners, slots, positions, page_table, progress, page_table.stride(0), len(slots),
        page, _BLOCK_TOKENS,
    )  # fmt: skip
    return outputs


def close_loop(
    stream: Tensor,
    gain: Tensor | None,
    eps: float,
    gate: Tensor | None,
    gate_bias: Tensor | None,
    latents: Tensor,
    rows: Tensor,
    owners: Tensor,
    slots: Tensor,
    positions: Tensor,
    cells: Tensor,
    depths: Tensor,
    exits: Tensor,
    progress: Tensor,
    rules: Tensor,
) -> None:
    _close_loop[(len(stream),)](
        stream, gain, eps, gate, gate_bias, latents, rows, owners, slots, positions, cells, depths, exits,
        progress, rules, exits.stride(0), latents.stride(0), **whole_row(stream.shape[1]),
    )  # fmt: skip
