"""Tiles of expert matrices, plain or in MXFP4. A wait can lie between fetching one and unpacking it."""

import triton
import triton.language as tl

from graphsafe.kernels import experts as twin

_BLOCK = tl.constexpr(twin.MXFP4_BLOCK)
_WORD = tl.constexpr(8)  # Weights in 32 bits.
_SIGN_AND_CODE = tl.constexpr(0x81C00000 - 2**32)
_TWO_SIGNS, _TWO_MAGNITUDES = tl.constexpr(0x80008000 - 2**32), tl.constexpr(0x01C001C0)


@triton.jit
def _load(
    matrix: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EVICTION: tl.constexpr,
) -> tl.tensor:
    columns = start + tl.arange(0, BLOCK)[None, :]
    at = matrix + rows[:, None].to(tl.int64) * WIDTH + columns
    return tl.load(at, mask=live[:, None] & (columns < WIDTH), other=0, eviction_policy=EVICTION)


@triton.jit
def fetch_weights(
    weight: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    INPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    EVICTION: tl.constexpr,
) -> tl.tensor:
    """Columns from `start` on, of `rows` counted through all experts. What does not exist is zero."""
    PACKED: tl.constexpr = weight.dtype.element_ty == tl.uint8
    EACH: tl.constexpr = _WORD if PACKED else 1
    matrix = weight.to(tl.pointer_type(tl.int32)) if PACKED else weight
    return _load(matrix, rows, live, start // EACH, INPUTS // EACH, BLOCK_INPUTS // EACH, EVICTION)


@triton.jit
def fetch_scales(
    scales: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    INPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> tl.tensor:
    return _load(scales, rows, live, start // _BLOCK, INPUTS // _BLOCK, BLOCK_INPUTS // _BLOCK, "")


@triton.jit
def _as_floats(bits: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Reads `bits` as bfloat16. Other dtypes get float32, since the interpreter has no bfloat16 products."""
    if tl.bfloat16 == DTYPE:
        floats = bits.to(tl.bfloat16, bitcast=True)
    else:
        floats = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return floats


@triton.jit
def unpack(words: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """[rows, columns], for the matrix units. Within its range, any DTYPE holds a weight exactly.

    A byte becomes two bfloat16 in one register. Each code's two exponent bits are their lowest, which gets
    its subnormal 0.5 right too, and leaves it 2^126 times too small.
    """
    # By broadcasting, so that a thread picks the bytes that it must hold, and none pass between threads.
    codes = (words[:, :, None] >> tl.arange(0, 4)[None, None, :] * 8) & 0xFF
    signs, magnitudes = codes * (1 << 24 | 1 << 12), codes * (1 << 18 | 1 << 6)
    both = signs & _TWO_SIGNS | magnitudes & _TWO_MAGNITUDES
    values = _as_floats(tl.join(both.to(tl.int16), (both >> 16).to(tl.int16)), DTYPE)
    factors = _as_floats(scales.to(tl.int16) << 7, DTYPE)
    blocks = tl.reshape(values, [scales.shape[0], scales.shape[1], _BLOCK]) * 2.0**126 * factors[:, :, None]
    return tl.reshape(blocks, [scales.shape[0], scales.shape[1] * _BLOCK]).to(DTYPE)


@triton.jit
def _two_codes(words: tl.tensor, FIRST: tl.constexpr) -> tl.tensor:
    both = tl.join(words << (28 - 4 * FIRST), words << (12 - 4 * FIRST))
    return ((both >> 6) & _SIGN_AND_CODE).to(tl.float32, bitcast=True)


@triton.jit
def _decode(fetched: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """In float32: values [rows, blocks, 32], as small as in `unpack`, and scales [rows, blocks]."""
    words = fetched[0]
    even, odd = (
        tl.join(_two_codes(words, 0), _two_codes(words, 2)),
        tl.join(_two_codes(words, 1), _two_codes(words, 3)),
    )
    values = tl.reshape(tl.join(even, odd), [words.shape[0], fetched[1].shape[1], _BLOCK])
    return values, (fetched[1].to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def partial_sums(fetched: tl.tuple, x: tl.tensor) -> tl.tensor:
    """Of a tile, `(weights,)` or `(words, scales)`, times a float32 vector.

    Each sum lies within one thread, so adding tiles costs no exchange.
    """
    if len(fetched) == 1:
        products = fetched[0].to(tl.float32) * x[None, :]
        sums = tl.sum(tl.reshape(products, [products.shape[0], x.shape[0] // _WORD, _WORD]), 2)
    else:  # Bound by arithmetic, so a weight is multiplied once: the factors go on x and on a block's sum.
        values, scales = _decode(fetched)
        # Flat, or the compiler moves the weights between threads to match x, and not x to match them.
        products = tl.reshape(values, [values.shape[0], x.shape[0]]) * (x * 2.0**80)[None, :]
        sums = tl.sum(tl.reshape(products, values.shape), 2) * 2.0**46 * scales
    return sums
