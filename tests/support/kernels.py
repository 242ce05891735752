"""Runs an operator's Triton form: on the GPU if there is one, and otherwise in Triton's interpreter."""

import functools
import importlib

import pytest
import torch

from graphsafe.kernels.registry import TWINS, gpu_form

_GPU = pytest.mark.gpu
_NEEDS_INTERPRETER = pytest.mark.skipif(
    torch.cuda.is_available(), reason="Triton compiles when there is a GPU"
)
INTERPRETED = pytest.param("cpu", torch.float32, marks=_NEEDS_INTERPRETER, id="interpreted")
INTERPRETED_HALF = pytest.param("cpu", torch.float16, marks=_NEEDS_INTERPRETER, id="interpreted-half")
FLOAT32_TARGETS = [INTERPRETED, pytest.param("cuda", torch.float32, marks=_GPU, id="gpu")]
TARGETS = [*FLOAT32_TARGETS, pytest.param("cuda", torch.bfloat16, marks=_GPU, id="gpu-bf16")]
# By capability: the bytes of shared memory that a program may take, and the processors of a common card.
DEVICES = {75: (65_536, 40), 80: (166_912, 108), 86: (101_376, 82), 89: (101_376, 58), 90: (232_448, 132),
           120: (101_376, 170)}  # fmt: skip


@functools.cache
def _mend_interpreter():
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    _label_comparisons(interpreter)
    _patch_once_a_launch(interpreter)


def _label_comparisons(interpreter):
    """It labels a comparison of scalars with their type, and then refuses the result as part of a mask."""
    real = interpreter.InterpreterBuilder.create_splat

    def splat(builder, kind, value):
        if value.data.dtype == bool:
            value = interpreter.TensorHandle(value.data, interpreter.tl.int1)
        return real(builder, kind, value)

    interpreter.InterpreterBuilder.create_splat = splat


def _patch_once_a_launch(interpreter):
    """It patches the whole language anew at each call of a helper, which is a third of its time."""
    real = interpreter.GridExecutor.__call__
    interpreter._patch_lang = functools.cache(interpreter._patch_lang)

    def launch(executor, *args, **kwargs):
        interpreter._patch_lang.cache_clear()  # The launch before this one undid its patches.
        return real(executor, *args, **kwargs)

    interpreter.GridExecutor.__call__ = launch


def both_forms(name, device, *arguments):
    """For Triton and then the twin: what it returned, and its arguments afterwards. The twin gets float32."""
    _mend_interpreter()

    def run(function, convert):
        own = [convert(value).clone() if isinstance(value, torch.Tensor) else value for value in arguments]
        return function(*own), own

    triton = run(gpu_form(name), lambda tensor: tensor.to(device))
    return triton, run(TWINS[name], lambda tensor: tensor.float() if tensor.is_floating_point() else tensor)


def take_the_smallest_launches(monkeypatch, name):
    """As on a device with little shared memory. Returns how many launches each choice passed over."""
    module, passed = importlib.import_module(gpu_form(name).__module__), []
    real = module.run_first_that_fits

    def run_last(launches):
        *larger, last = launches
        passed.append(len(larger))
        real([last])

    monkeypatch.setattr(module, "run_first_that_fits", run_last)
    return passed


def assert_near(found, expected, dtype):
    error = (found.cpu().float() - expected).norm() / expected.norm()
    assert error < (1e-5 if dtype == torch.float32 else 1e-2)
