"""Every use of torch's private interface, so that a new torch release has one file to break."""

import threading
from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

Operator = OpOverload
_C: Any = torch._C
_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd
_ANSWER_LOCK = threading.Lock()


class DispatchMode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping Dynamo imports it, and Triton with it.


def schema(operator: Operator) -> Any:
    return operator._schema


def is_composite(operator: Operator) -> bool:
    """True if the operator is only a recipe of other operators, on every device."""
    name, has = operator.name(), _C._dispatch_has_kernel_for_dispatch_key
    if not _C._dispatch_has_kernel(name):
        return False
    return has(name, _COMPOSITE) and not any(has(name, key) for key in ("CPU", "CUDA"))


def run_recipe(mode: DispatchMode, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a composite's C++ recipe under the mode. `decompose` may pick one that rounds otherwise."""
    depth = mode_depth()
    try:
        _C._push_on_torch_dispatch_stack(mode)
        return operator._op_dk(_COMPOSITE, *args, **kwargs)
    finally:
        pop_modes_to(depth)


def mode_depth() -> int:
    return _C._len_torch_dispatch_stack()


def pop_modes_to(depth: int) -> None:
    """By depth and not by count, because Ctrl-C may land between any push and its pop."""
    while mode_depth() > depth:
        _C._pop_torch_dispatch_stack(None)


def is_plain(tensor: torch.Tensor) -> bool:
    """True if storage and layout say everything about the tensor."""
    return (
        tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and _C._has_storage(tensor)
    )


def negated(tensor: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(tensor)


def generator_identity(generator: torch.Generator) -> int:
    """Each trip through the dispatcher wraps a generator in a new Python object."""
    return generator._cdata  # type: ignore[attr-defined]


def without_autocast() -> AbstractContextManager[None]:
    return _C._DisableAutocast()


def ambient_modes() -> Hashable:
    """The switches that change which kernels an operator runs, or what it returns."""
    return (
        _C.is_grad_enabled(),
        _C.is_inference_mode_enabled(),
        _C.is_autocast_enabled("cuda") and _C.get_autocast_dtype("cuda"),
        _C.is_autocast_enabled("cpu") and _C.get_autocast_dtype("cpu"),
        _C.get_default_dtype(),
        _C._get_fp32_precision_getter("cuda", "matmul"),
        _C._get_fp32_precision_getter("cuda", "conv"),
        _C._get_cublas_allow_bf16_reduced_precision_reduction(),
        _C._get_cublas_allow_fp16_reduced_precision_reduction(),
        _C._get_deterministic_algorithms(),
        _C._get_cudnn_enabled(),
        _C._get_cudnn_benchmark(),
        _C._get_cudnn_deterministic(),
        _C._get_flash_sdp_enabled(),
        _C._get_mem_efficient_sdp_enabled(),
        _C._get_cudnn_sdp_enabled(),
        _C._get_math_sdp_enabled(),
        _C._len_torch_function_stack() and torch.get_default_device(),
        torch.cuda.is_initialized() and _C._cuda_getDevice(),
    )


def global_module_hooks() -> tuple[object, ...]:
    module: Any = torch.nn.modules.module
    return module._global_forward_pre_hooks, module._global_forward_hooks


def pytree_node(kind: type) -> Any:
    """The flatten and unflatten functions that a library registered for this type, if any."""
    return _pytree.SUPPORTED_NODES.get(kind)


def raw_current_stream(device_index: int) -> int:
    return _C._cuda_getCurrentRawStream(device_index)


def really_capturing() -> bool:
    return torch.cuda.is_initialized() and _C._cuda_isCurrentStreamCapturing()


def forget_cublas_workspaces() -> None:
    _C._cuda_clearCublasWorkspaces()


class _CaptureAnswer(threading.local):
    yes = False


capture_answer = _CaptureAnswer()


def install_capture_answer() -> None:
    """Make `is_current_stream_capturing()` true on any thread that sets `capture_answer.yes`.

    The function behind it is replaced, so code that imported the public name hears the same.
    """
    graphs: Any = torch.cuda.graphs
    with _ANSWER_LOCK:
        real = graphs._cuda_isCurrentStreamCapturing
        if getattr(real, "__module__", None) != __name__:
            graphs._cuda_isCurrentStreamCapturing = lambda: capture_answer.yes or real()
