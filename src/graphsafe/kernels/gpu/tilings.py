"""How a product is cut among programs. It follows from shapes and the device, as fitted on an H100."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import torch
import triton

from graphsafe.kernels.gpu.fitting import halvings
from graphsafe.kernels.gpu.launch import MIN_DOT, processors, shared_memory

# The weights that a vector product's program holds in registers. Small matrices need more programs.
_VECTOR_BYTES, _SMALL_VECTOR_BYTES, _SMALL_SIDE = 32 << 10, 16 << 10, 2048
_LONG_INPUTS = 3072
_LEAST_STAGES = 2
_HALF_DOT = MIN_DOT // 2  # The rows that the matrix units take at once.
SEGMENT = 256  # The inputs that a warp of `multiply_segments` takes.


class Tile(NamedTuple):
    rows: int
    outputs: int  # Rows of the weight. If it is gated, gates and values alternate.
    inputs: int
    warps: int
    stages: int
    prefetched: int = 0  # How many inputs' weights go to the L2 cache during the wait.

    def programs(self, rows: int, outputs: int) -> int:
        return triton.cdiv(rows, self.rows) * triton.cdiv(outputs, self.outputs)

    def and_smaller(self) -> Iterator["Tile"]:
        """All have the same inputs, and so add in the same order."""
        for (stages,) in halvings((self.stages,), (_LEAST_STAGES,)):
            yield self._replace(stages=stages)
        for rows, outputs in islice(halvings((self.rows, self.outputs), (MIN_DOT, MIN_DOT)), 1, None):
            yield self._replace(rows=rows, outputs=outputs, stages=stages)


_FLOAT32 = Tile(16, 32, 32, 4, 2)
_LARGEST = Tile(128, 256, 64, 8, 4)
# From the smallest up, each with how many programs fit on a processor.
_LADDER = (
    (Tile(64, 16, 128, 4, 6, 1024), 1),
    (Tile(64, 32, 128, 4, 6, 1024), 1),
    (Tile(64, 64, 128, 4, 6, 512), 1),
    (Tile(64, 128, 128, 4, 4, 256), 1),
    (Tile(64, 128, 64, 4, 4, 256), 2),
    (Tile(128, 128, 64, 8, 6, 256), 1),
)
_ONE_ROW_OF_TILES = (*_LADDER[:3], (Tile(64, 64, 64, 4, 6, 256), 2), (_LADDER[4][0], 1 << 30))
# For experts in half precision, each up to its rows. Few pairs wait for memory, and many for arithmetic.
_FEW_PAIRS, _MANY_PAIRS = Tile(32, 64, 128, 4, 3), Tile(128, 128, 64, 4, 3)


def vector_tile(outputs: int, inputs: int, column_bytes: int) -> tuple[int, int]:
    """How many outputs and inputs."""
    block_inputs = min(triton.next_power_of_2(inputs), _VECTOR_BYTES // column_bytes)
    tile_bytes = _SMALL_VECTOR_BYTES if min(inputs, outputs) < _SMALL_SIDE else _VECTOR_BYTES
    if outputs <= _SMALL_SIDE and 2 * _SMALL_SIDE < inputs < block_inputs * 3 // 4:
        # Padded tiles would take registers that all its programs need to be resident at once.
        block_inputs, tile_bytes = _SMALL_SIDE, _SMALL_VECTOR_BYTES
    return max(1, tile_bytes // column_bytes // block_inputs), block_inputs


def segment_tile(rows: int, weight: torch.Tensor, normed: bool) -> Tile | None:
    """None unless shared memory holds all programs' operands at once. Fewer rows then fit too."""
    if rows > _HALF_DOT or weight.itemsize != 2:
        return None
    segments = triton.next_power_of_2(triton.cdiv(weight.shape[1], SEGMENT))
    tile = Tile(triton.next_power_of_2(rows), MIN_DOT, segments * SEGMENT, warps=segments, stages=1)
    each = triton.cdiv(tile.programs(rows, len(weight)), processors(weight.device))
    operand_bytes = (tile.outputs + tile.rows * (2 if normed else 1)) * tile.inputs * weight.itemsize
    return tile if each * operand_bytes <= shared_memory(weight.device) else None


def matrix_tile(rows: int, weight: torch.Tensor, segmented: bool) -> Tile:
    if weight.itemsize == 4:  # No matrix unit does float32.
        return _FLOAT32
    (outputs, inputs), units = weight.shape, processors(weight.device)
    if rows <= MIN_DOT:
        tile = _flat_tile(rows, outputs, inputs, units)
    else:  # The smallest whose programs all run at once.
        ladder = _ONE_ROW_OF_TILES if rows <= _LADDER[0][0].rows else _LADDER
        largest = _LADDER[-1][0] if segmented else _LARGEST  # Segments take a second accumulator.
        tile = next((it for it, each in ladder if it.programs(rows, outputs) <= each * units), largest)
    assert SEGMENT % tile.inputs == 0  # Or its sums could not end where a segment does.
    stage_bytes = (tile.rows + tile.outputs + 1) * tile.inputs * weight.itemsize
    stages = min(tile.stages, shared_memory(weight.device) // stage_bytes)
    return tile._replace(stages=max(_LEAST_STAGES, stages))


def _flat_tile(rows: int, outputs: int, inputs: int, units: int) -> Tile:
    """A program that has a processor to itself must keep more bytes in flight.

    Others leave room for the next kernel to start beside them.
    """
    tile = Tile(MIN_DOT if rows > _HALF_DOT else _HALF_DOT, 16, 256, 2, 5, 1024)
    each = triton.cdiv(tile.programs(rows, outputs), units)
    if each == 1 and inputs >= _LONG_INPUTS:
        return tile._replace(stages=9, prefetched=2048)
    return tile._replace(stages=7) if each == 2 and tile.rows < MIN_DOT else tile


def expert_tile(pairs: int, experts: int, x: torch.Tensor, grouped: bool) -> Tile:
    """Its rows are pairs: room for twice as many as an expert gets on average."""
    most = MIN_DOT if x.itemsize == 4 else _MANY_PAIRS.rows  # No matrix unit does float32.
    rows = min(max(MIN_DOT, triton.next_power_of_2(2 * pairs // experts)), most)
    tile = _FEW_PAIRS if rows <= _FEW_PAIRS.rows else _MANY_PAIRS
    # Before SM90, Triton adds unpacked weights in another order if there is no loop: all tiles must agree.
    inputs = tile.inputs if x.shape[1] > _FEW_PAIRS.inputs else _MANY_PAIRS.inputs
    stages = tile.stages + (not grouped)  # With few programs, each must keep more bytes in flight.
    return tile._replace(rows=rows, inputs=inputs * 2 // x.itemsize, stages=stages)
