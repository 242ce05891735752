"""Compiles the kernels of a decode and a mixed step without a GPU, and prints which use dependent launch.

python -m support.compile_kernels FOLDER CAPABILITY
"""

import json
import sys
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from graphsafe import LLM
from graphsafe.kernels import registry
from graphsafe.kernels.gpu import launch
from support.models import greedy


def compile_kernels(folder, capability, **options):
    target, compiled, real_run = GPUTarget("cuda", capability, 32), {}, JITFunction.run
    driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )
    launch.has_dependent_launch = lambda device: capability >= 90

    def compile_only(kernel, *args, warmup, **kwargs):
        binary = real_run(kernel, *args, warmup=True, **kwargs)
        compiled[binary.hash] = binary

    JITFunction.run = compile_only

    class AlsoCompile(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            name = func.__name__.partition(".")[0]
            needs_cublas = name == "project" and len(args[1]) > 1 and args[0].dtype != args[1].dtype
            if func.namespace == "graphsafe" and not needs_cublas:
                registry.gpu_form(name)(*(it.clone() if torch.is_tensor(it) else it for it in args))
            return func(*args, **(kwargs or {}))

    llm = LLM(folder, device="cpu", dtype="bfloat16", graphs="off", kv_cache_tokens=256, **options)
    with AlsoCompile():
        llm.generate([5, 6, 7], greedy(2))
    return list(compiled.values())


if __name__ == "__main__":
    kernels = compile_kernels(sys.argv[1], int(sys.argv[2]))
    print(json.dumps({kernel.name: "griddepcontrol" in kernel.asm["ptx"] for kernel in kernels}))
