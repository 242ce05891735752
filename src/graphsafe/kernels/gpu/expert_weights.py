"""Tiles of expert matrices, plain or in MXFP4. A wait can lie between fetching one and unpacking it."""

import triton
import triton.language as tl

from graphsafe.kernels import experts as twin

_BLOCK = tl.constexpr(twin.MXFP4_BLOCK)
_WORD = tl.constexpr(8)  # Weights in 32 bits.
_SIGN_AND_CODE = tl.constexpr(0x81C00000 - 2**32)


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
def fetch(
    weight: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    start: tl.tensor,
    INPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    EVICTION: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Columns from `start` on, of `rows` counted through all experts. What does not exist is zero."""
    if scales is None:
        fetched = (_load(weight, rows, live, start, INPUTS, BLOCK_INPUTS, EVICTION),)
    else:
        words = weight.to(tl.pointer_type(tl.int32))
        fetched = (  # type: ignore[assignment]
            _load(words, rows, live, start // _WORD, INPUTS // _WORD, BLOCK_INPUTS // _WORD, EVICTION),
            _load(scales, rows, live, start // _BLOCK, INPUTS // _BLOCK, BLOCK_INPUTS // _BLOCK, ""),
        )
    return fetched


@triton.jit
def _two_codes(words: tl.tensor, FIRST: tl.constexpr) -> tl.tensor:
    both = tl.join(words << (28 - 4 * FIRST), words << (12 - 4 * FIRST))
    return ((both >> 6) & _SIGN_AND_CODE).to(tl.float32, bitcast=True)


@triton.jit
def _decode(fetched: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """Values [rows, blocks, 32], each 2^126 times too small, and scales [rows, blocks].

    A code's two exponent bits become a float32's lowest, which gets its subnormal 0.5 right too.
    """
    words = fetched[0]
    even, odd = (
        tl.join(_two_codes(words, 0), _two_codes(words, 2)),
        tl.join(_two_codes(words, 1), _two_codes(words, 3)),
    )
    values = tl.reshape(tl.join(even, odd), [words.shape[0], fetched[1].shape[1], _BLOCK])
    return values, (fetched[1].to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def unpack(fetched: tl.tuple, DTYPE: tl.constexpr) -> tl.tensor:
    """[rows, columns]. An MXFP4 weight has one bit of mantissa, so half precision holds it exactly."""
    if len(fetched) == 1:
        tile = fetched[0]
    else:
        values, scales = _decode(fetched)
        tile = tl.reshape(
            values * 2.0**126 * scales[:, :, None], [values.shape[0], values.shape[1] * _BLOCK]
        ).to(DTYPE)
    return tile


@triton.jit
def partial_sums(fetched: tl.tuple, x: tl.tensor) -> tl.tensor:
    """Of the tile times a float32 vector. Each lies within one thread, so adding tiles costs no exchange."""
    if len(fetched) == 1:
        products = fetched[0].to(tl.float32) * x[None, :]
        sums = tl.sum(tl.reshape(products, [products.shape[0], x.shape[0] // _WORD, _WORD]), 2)
    else:  # Bound by arithmetic, so a weight is multiplied once: the factors go on x and on a block's sum.
        values, scales = _decode(fetched)
        # Flat, or the compiler moves the weights between threads to match x, and not x to match them.
        products = tl.reshape(values, [values.shape[0], x.shape[0]]) * (x * 2.0**80)[None, :]
        sums = tl.sum(tl.reshape(products, values.shape), 2) * 2.0**46 * scales
    return sums
