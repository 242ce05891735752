"""Compiles the kernels of each kind of step without a GPU, and prints which use dependent launch.

python -m support.compile_kernels CAPABILITY FOLDER...
"""

import json
import re
import sys
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from triton import knobs
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend, get_ptx_version_from_options
from triton.runtime import JITFunction, driver

from graphsafe.kernels import registry
from graphsafe.kernels.gpu import launch
from support.kernels import DEVICES


def _feature(argument):
    return None if type(argument) in (int, float) else getattr(argument, "dtype", argument)


def _compile_for(capability):
    target = GPUTarget("cuda", capability, 32)
    driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )
    launch.has_dependent_launch = lambda device: capability >= 90
    real_mm = torch.mm  # Only cuBLAS can give the product another dtype.
    torch.mm = lambda a, b, dtype=None, out=None: real_mm(a, b).to(dtype or a.dtype)


def compile_instead_of_running(capability):
    """Returns a dict to which later launches add a binary for each set of features, whatever the sizes."""
    _compile_for(capability)
    compiled, real_run = {}, JITFunction.run

    def compile_only(kernel, *args, warmup, **kwargs):
        variant = kernel, *(_feature(it) for it in (*args, *kwargs.values()) if not isinstance(it, tuple))
        if variant not in compiled:
            compiled[variant] = real_run(kernel, *args, warmup=True, **kwargs)

    JITFunction.run = compile_only
    return compiled


class _AllocatedError(Exception):
    """Ends a compilation once its shared memory is known. The rest takes ten times as long."""


def _allocate_and_stop(backend, module, metadata, options, capability):
    manager = ir.pass_manager(module.context)
    passes.ttgpuir.add_combine_tensor_select_and_if(manager)
    passes.convert.add_scf_to_cf(manager)
    version = get_ptx_version_from_options(options, capability)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, capability, version)
    manager.run(module, "allocate")
    raise _AllocatedError(module.get_int_attr("ttg.shared"))


def measure_instead_of_running(capability):
    """Returns a dict in which later launches keep the most shared memory that each kernel takes.

    The first kernel is also compiled to the end, to show that stopping early gives the same answer.
    """
    _compile_for(capability)
    launch._INTERPRETED_SHARED_BYTES, launch._INTERPRETED_PROCESSORS = DEVICES[capability]
    knobs.compilation.always_compile = True
    most, known, real_run = {}, {}, JITFunction.run

    def measure(kernel, *args, grid, warmup, **kwargs):
        variant = kernel, *(it.dtype if torch.is_tensor(it) else it for it in args), *kwargs.items()
        if variant not in known:
            compile_it = partial(real_run, kernel, *args, grid=grid, warmup=True, **kwargs)
            try:
                with patch.object(CUDABackend, "make_llir", _allocate_and_stop):
                    known[variant] = compile_it().metadata.shared
            except _AllocatedError as allocated:
                (known[variant],) = allocated.args
            assert len(known) > 1 or known[variant] == compile_it().metadata.shared > 0
        if not warmup:
            most[kernel.__name__] = max(most.get(kernel.__name__, 0), known[variant])
        return SimpleNamespace(metadata=SimpleNamespace(shared=known[variant]))

    JITFunction.run = measure
    return most


def frees_registers_early(kernel):
    """Whether a product that reads registers is followed by a wait that need not see it end."""
    pending = re.findall(r"warp_group_dot .* : tensor<[\s\S]*?pendings = (\d+)", kernel.asm["ttgir"])
    return any(map(int, pending))


class AlsoLaunch(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "graphsafe":
            name = func.__name__.partition(".")[0]
            registry.gpu_form(name)(*(it.clone() if torch.is_tensor(it) else it for it in args))
        return func(*args, **(kwargs or {}))


if __name__ == "__main__":
    from graphsafe import LLM
    from support.models import greedy

    kernels = compile_instead_of_running(int(sys.argv[1]))
    for folder in sys.argv[2:]:
        drafts = {"method": "ngram", "num_speculative_tokens": 2, "step_cost": 1}
        llm = LLM(folder, device="cpu", dtype="bfloat16", graphs="off", speculative_config=drafts)
        with AlsoLaunch():
            for repeats, new_tokens in ((45 if folder == sys.argv[2] else 12, 2), (12, 3)):
                llm.generate([5, 6, 7] * repeats, greedy(new_tokens))
    llm = LLM(sys.argv[2], device="cpu", dtype="bfloat16", graphs="off", deterministic=True)
    with AlsoLaunch():
        llm.generate([5, 6, 7], greedy(1))
    assert not [kernel.name for kernel in kernels.values() if frees_registers_early(kernel)]
    print(json.dumps({kernel.name: "griddepcontrol" in kernel.asm["ptx"] for kernel in kernels.values()}))
