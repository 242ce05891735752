"""The tracer itself, beside other tools, and when a hook that it needs has changed."""

import asyncio
import cProfile
import dataclasses
import inspect
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.graphs import blamed, replays, settle

from graphsafe import HazardError, graphed
from graphsafe.runtime import cpython, private, self_check
from graphsafe.runtime.tracing import bytecode


def codes_in(code):
    yield code
    for constant in code.co_consts:
        yield from codes_in(constant) if isinstance(constant, types.CodeType) else ()


@pytest.mark.parametrize("module", [asyncio.tasks, dataclasses, inspect, torch.nn.functional, bytecode])
def test_every_instruction_of_real_code_is_understood(module):
    codes = [*codes_in(compile(inspect.getsource(module), "module", "exec"))]
    steps = [step for code in codes for step in bytecode.program_of(code).steps.values()]
    unknown = {step.detail for step in steps if step.action is bytecode.Action.UNKNOWN}
    assert (len(steps) > 200, unknown <= {"IMPORT_STAR", "CALL_INTRINSIC_1"}) == (True, True)


def every_construct(x, local):
    def scales():
        yield from (local.a, *[local.b for _ in range(1)])

    class Inner(dict):
        gain = local.c

        def get(self, key):
            return super().get(key, local.d)

    match {"value": local.e}:
        case {"value": int(value)}:
            x = x + value
    try:
        raise KeyError(f"{local.f:>3}")
    except KeyError as error:
        x = x + int(error.args[0])
    return x + sum(scales()) + Inner.gain + Inner().get(0) + max(*[0, 1], *[local.g], key=lambda it: it)


@pytest.mark.parametrize("name", "abcdefg")
def test_reads_are_heard_in_every_construct(name):
    local, x = threading.local(), torch.zeros(1)
    vars(local).update(dict.fromkeys("abcdefg", 1))
    step = graphed(every_construct, strict=True)
    for value in (1, 5):
        setattr(local, name, value)
        settle(step, every_construct, x, local)


def test_a_function_with_hundreds_of_names_is_followed():
    local, namespace = threading.local(), {}
    local.gain = 1
    padding = " or ".join(f"x.never{at}" for at in range(300))
    exec(f"def function(x, local):\n    if x is None: {padding}\n    return x * local.gain", namespace)
    step = graphed(namespace["function"], strict=True)
    for local.gain in (1, 3):
        settle(step, namespace["function"], torch.ones(1), local)


def test_other_threads_that_run_the_same_code_do_not_disturb_it():
    local, stop = threading.local(), threading.Event()

    def function(x):
        return x * sum(getattr(local, "gain", 1) for _ in range(200))

    def disturb():
        while not stop.is_set():
            function(1)

    @torch.no_grad()
    def check(gain):
        step = graphed(function, strict=True)
        for local.gain in (gain, gain + 1):
            settle(step, function, torch.ones(1))

    with ThreadPoolExecutor(3) as pool:
        pool.submit(disturb)
        try:
            assert len([*pool.map(check, range(6))]) == 6
        finally:
            stop.set()


def test_profilers_and_debuggers_keep_their_hooks(device):
    model, x, calls = torch.nn.Linear(2, 2).to(device), torch.ones(2, device=device), []
    with torch.profiler.profile(with_stack=True) as profile:
        settle(graphed(model, strict=True), model, x)
    assert any("linear" in it.name for it in profile.events())
    with cProfile.Profile() as profile:
        settle(graphed(model, strict=True), model, x)
    assert profile.getstats()

    def debugger(frame, event, arg):
        calls.append(event)

    previous = sys.gettrace()
    try:
        sys.settrace(debugger)
        settle(graphed(model, strict=True), model, x)
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(previous)


def test_an_instruction_that_is_not_known_makes_the_call_fall_back(monkeypatch):
    monkeypatch.delitem(bytecode._BY_METHOD, "UNARY_NEGATIVE")
    step = graphed(lambda x: -x)
    assert [step(torch.ones(1)).item() for _ in range(4)] == [-1] * 4
    assert (replays(step), "UNARY_NEGATIVE" in step.explain()) == (0, True)


def always(value):
    return lambda *args, **kwargs: value


BROKEN = {
    "frames and objects": (cpython, "IS_KNOWN", False),
    "lru_cache": (cpython, "_CACHE_TABLE", -1),
    "dict_version": (private, "dict_version", always(7)),
    "TensorGuards": (
        torch._C._dynamo.guards,
        "TensorGuards",
        always(types.SimpleNamespace(check=always(True))),
    ),
    "set_code_exec_strategy": (torch._C._dynamo.eval_frame, "set_code_exec_strategy", None),
    "flags": (torch._C, "_get_cudnn_benchmark", None),
    "_storage_Use_Count": (torch._C, "_storage_Use_Count", always(1)),
    "_set_only_lift_cpu_tensors": (torch._C, "_set_only_lift_cpu_tensors", always(None)),
    "TorchDispatchMode": (private, "recipe_of", lambda operator: always(None)),
    "traces Python": (cpython, "slots", always([None, None])),
    "_cuda_isCurrentStreamCapturing": (torch.cuda, "is_current_stream_capturing", always(False)),
    "_neg_view": (torch, "_neg_view", always(torch.ones(1))),
    "redispatch": (torch._C, "_dispatch_key_for_device", None),
    "stacks of modes": (torch._C, "_len_torch_dispatch_stack", None),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_hook_that_has_changed_makes_every_call_fall_back_by_name(name, monkeypatch):
    monkeypatch.setattr(*BROKEN[name])
    self_check._first_failure.cache_clear()
    try:
        step = graphed(lambda x: x + 1)
        assert [step(torch.ones(1)).item() for _ in range(3)] == [2] * 3
        assert (replays(step), name in step.stats().fallbacks[0].reason) == (0, True)
        with pytest.raises(HazardError, match="H6"):
            graphed(torch.neg, strict=True)(torch.ones(1))
    finally:
        self_check._first_failure.cache_clear()


def test_the_first_use_may_be_inside_a_compiled_function():
    self_check._first_failure.cache_clear()
    step = graphed(lambda x: x * 2)
    torch.compile(lambda x: step(x) + 1, backend="eager")(torch.ones(2))
    settle(graphed(torch.neg, strict=True), torch.neg, torch.ones(3))


def test_a_change_in_how_triton_launches_is_noticed(monkeypatch):
    triton = pytest.importorskip("triton")

    def function(x):
        return x * triton.next_power_of_2(len(x))

    settle(graphed(function, strict=True), function, torch.ones(3))
    monkeypatch.setattr(triton.JITFunction, "run", lambda self: None)
    step = graphed(function)
    assert ([step(torch.ones(3))[0] for _ in range(3)], replays(step)) == ([4] * 3, 0)
    assert "JITFunction.run" in step.explain()


@pytest.mark.gpu
@pytest.mark.parametrize("lack", ["cuda-bindings", "ROCm"])
def test_without_the_driver_a_gpu_runs_eagerly(lack, monkeypatch):
    if lack == "ROCm":
        monkeypatch.setattr(torch.version, "hip", "7.0")
    else:
        monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    step = graphed(lambda x: x + 1)
    assert [step(torch.ones(1, device="cuda")).item() for _ in range(4)] == [2] * 4
    assert (blamed(step)[0], replays(step), lack in step.explain()) == ("H6", 0, True)
