"""Registers operators with torch, so that the runtime sees each one and what it writes."""

import importlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from graphsafe.runtime import declare_operator

Function = TypeVar("Function", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("graphsafe", "DEF")

TWINS: dict[str, Callable[..., Any]] = {}


def gpu_form(name: str) -> Callable[..., Any]:
    """The function of the same name in the module of the same name under `gpu`. This imports Triton."""
    module = TWINS[name].__module__.rpartition(".")[2]
    return getattr(importlib.import_module(f"graphsafe.kernels.gpu.{module}"), name)


def operator(*, writes: tuple[str, ...], early_reads: tuple[str, ...] = ()) -> Callable[[Function], Function]:
    """Define an operator from its twin, whose annotations give the schema.

    With dependent launch, `early_reads` are read while earlier kernels still run. Nothing in the same step
    may write them unless an ordinary launch lies between that write and this operator.
    """

    def define(twin: Function) -> Function:
        name = twin.__name__

        def on_gpu(first: torch.Tensor, *rest: Any) -> Any:
            with torch.cuda.device(first.device):
                return gpu_form(name)(first, *rest)

        TWINS[name] = twin
        # Not `custom_op`, whose first call imports the compiler.
        _LIBRARY.define(torch.library.infer_schema(twin, mutates_args=writes, op_name=name))
        _LIBRARY.impl(name, twin, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, on_gpu, "CUDA")
        defined = getattr(torch.ops.graphsafe, name).default
        declare_operator(defined, early_reads=early_reads)
        return cast(Function, defined)

    return define
