"""Compiles the kernels of each kind of step without a GPU, and prints which use dependent launch.

python -m support.compile_kernels CAPABILITY FOLDER...
"""

import json
import re
import sys
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from graphsafe import LLM
from graphsafe.kernels import registry
from graphsafe.kernels.gpu import launch
from support.models import greedy


def _feature(argument):
    return None if type(argument) in (int, float) else getattr(argument, "dtype", argument)


def compile_instead_of_running(capability):
    """Returns a dict to which later launches add a binary for each set of features, whatever the sizes."""
    target, compiled, real_run = GPUTarget("cuda", capability, 32), {}, JITFunction.run
    driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )
    launch.has_dependent_launch = lambda device: capability >= 90

    def compile_only(kernel, *args, warmup, **kwargs):
        variant = kernel, *(_feature(it) for it in (*args, *kwargs.values()) if not isinstance(it, tuple))
        if variant not in compiled:
            compiled[variant] = real_run(kernel, *args, warmup=True, **kwargs)

    JITFunction.run = compile_only
    real_mm = torch.mm  # Only cuBLAS can give the product another dtype.
    torch.mm = lambda a, b, dtype=None, out=None: real_mm(a, b).to(dtype or a.dtype)
    return compiled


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
