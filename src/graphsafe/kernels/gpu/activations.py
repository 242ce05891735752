"""Functions of single float32 values, which several kernels share."""

import triton
import triton.language as tl


@triton.jit
def activate(y: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        y = y * tl.sigmoid(y)
    elif ACTIVATION == "relu":
        y = tl.maximum(y, 0.0)
    elif ACTIVATION == "gelu":
        y = 0.5 * y * (1 + tl.erf(y * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        y = y * tl.sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))
    return y


@triton.jit
def apply_gate(
    gate: tl.tensor, value: tl.tensor, ACTIVATION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tensor:
    if ACTIVATION == "clamped":
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        value = tl.where(value > LIMIT, LIMIT, tl.where(value < -LIMIT, -LIMIT, value))
        y = gate * tl.sigmoid(ALPHA * gate) * (value + 1)
    else:
        y = activate(gate, ACTIVATION) * value
    return y


@triton.jit
def step_size(raw: tl.tensor, LEAST: tl.constexpr, MOST: tl.constexpr) -> tl.tensor:
    """A clamped softplus. Slow heads have tiny steps, which `log(1 + small)` would round away."""
    small = tl.exp(-tl.abs(raw))
    rest = tl.where(small < 0.01, small * (1 - small * (0.5 - small * (1 / 3))), tl.log(1 + small))
    return tl.minimum(tl.maximum(tl.maximum(raw, 0.0) + rest, LEAST), MOST)
