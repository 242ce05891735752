"""Prints the most shared memory that each kernel takes at the widths of published models, with no GPU.

python widest_launches.py CAPABILITY
"""

import json
import sys

import torch
from support.compile_kernels import measure_instead_of_running
from torch import bfloat16, empty, float16, float32

from graphsafe.kernels.gpu import attention, experts, linear, loops, mamba, norms


def integers(*shape):
    return empty(shape, dtype=torch.int32)


def attend(dtype, heads, kv_heads, width, tokens, deterministic):
    """One row, with a long context."""
    qkv, gain = empty(tokens, (heads + 2 * kv_heads) * width, dtype=dtype), empty(width, dtype=dtype)
    attention.attend(
        qkv, qkv.new_empty(2, 64, 16, kv_heads, width), integers(8, 512), integers(tokens), integers(tokens),
        integers(2), empty(tokens, width // 2, 2), gain, gain, None, integers(512), 1e-6, 0, tokens == 1,
        tokens, None, None, False, deterministic,
    )  # fmt: skip


def project(dtype, rows, outputs, inputs, deterministic):
    """Normed and gated."""
    x, weight = empty(rows, inputs, dtype=dtype), empty(2 * outputs, inputs, dtype=dtype)
    linear.project(x.new_empty(rows, outputs), x, weight, None, x[0], 1e-6, "silu", False, deterministic)


def mix(dtype, tokens, count, top_k, hidden, inner, packed, deterministic):
    def matrices(outputs, inputs):
        if not packed:
            return empty(count, outputs, inputs, dtype=dtype), None, None
        weight, scales = (empty(count, outputs, inputs // each, dtype=torch.uint8) for each in (2, 32))
        return weight, scales, empty(count, outputs, dtype=dtype)

    stream = empty(tokens, hidden, dtype=dtype)
    routing = experts.route(empty(tokens, count), integers(tokens), integers(count).long(), top_k, True)
    up, down = matrices(2 * inner, hidden), matrices(hidden, inner)
    experts.mix_experts(stream, *routing, stream[0], *up, *down, 1e-6, "silu", 0.0, 0.0, True, deterministic)


def recur(dtype, heads, width, size, rows, each, deterministic):
    tokens, channels, by_head = rows * each, heads * width + 2 * size, empty(heads)
    projected = empty(tokens, heads * width + channels + heads, dtype=dtype)
    history = projected.new_empty(8, 4, channels)
    mamba.recur(
        projected, history, empty(8, heads, width, size), integers(tokens), integers(tokens),
        integers(rows + 1), history[0], history[0, 0], by_head, by_head, by_head, "silu", 0.0, 1e9, True,
        dtype, each == 1, deterministic, False, None,
    )  # fmt: skip


def close_a_loop(dtype, width):
    stream, numbers = empty(1, width, dtype=dtype), integers(1)
    norms.add_and_norm(stream, stream, stream[0], stream[0], 1e-6, True)
    loops.close_loop(
        stream, stream[0], 1e-6, None, None, stream, *[numbers] * 6, numbers[None], numbers, empty(4)
    )


if __name__ == "__main__":
    capability = int(sys.argv[1])
    most, half = measure_instead_of_running(capability), float16 if capability < 80 else bfloat16
    torch.set_default_device("meta")
    close_a_loop(float32, 5280)  # Huginn.
    for dtype, shape in ((half, (32, 4, 128)), (float32, (8, 4, 256))):  # Qwen3-30B-A3B and Gemma 3.
        for tokens in (1, 8, 300):
            attend(dtype, *shape, tokens, False)
        attend(dtype, *shape, 8, True)
    attend(half, 64, 8, 64, 16, True)  # gpt-oss.
    for rows in (1, 16, 64, 128, 2048):  # Qwen3-8B.
        project(half, rows, 12288, 4096, rows == 2048)
    project(half, 130, 12288, 4096, False)
    project(bfloat16, 130, 1536, 576, True)
    for inputs in (1024, 2048):  # Matrices so small that a program holds all of its rows.
        project(half, 4, 64, inputs, True)
    for tokens, deterministic in ((1, False), (1, True), (2048, False)):
        mix(half, tokens, 32, 4, 2880, 2880, True, deterministic)  # gpt-oss.
    mix(half, 2048, 128, 8, 2048, 768, False, False)  # Qwen3-30B-A3B.
    for each, deterministic in ((1, False), (300, False), (300, True)):
        recur(bfloat16, 24, 128, 256, 16, each, deterministic)  # Falcon-H1-7B.
    recur(bfloat16, 48, 64, 128, 16, 300, False)  # Granite 4.0.
    print(json.dumps(most))
