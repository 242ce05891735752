"""Every use of torch's private interface, so that a new torch release has one file to break."""

import functools
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import CodeType
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

Function = TypeVar("Function", bound=Callable[..., Any])
Operator = OpOverload
_C: Any = torch._C
_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd
# A number that changes whenever a dictionary does. From Python 3.13, attribute stores can go round it.
dict_version: Any = _C._dynamo.guards.dict_version if sys.version_info < (3, 13) else None
_ANSWER_LOCK = threading.Lock()


class DispatchMode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping Dynamo imports it, and Triton with it.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise one call under the mode leaves a compiled function uncompiled for good.


def never_compiled(function: Function) -> Function:
    """Keep Dynamo out of a function, and all that it calls, when it runs inside a compiled one."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def names_guarded_by_compiler(code: CodeType) -> list[str]:
    """For bytecode that Dynamo wrote: the globals of the functions that it inlined, which never run."""
    utils = sys.modules.get("torch._dynamo.utils")
    original = getattr(utils, "orig_code_map", {}).get(code)
    if original is None:
        return []
    entries = _C._dynamo.eval_frame._debug_get_cache_entry_list(original)
    guards = " ".join(str(entry.guard_manager) for entry in entries if entry.code is code)
    paths = re.findall(r"\bG\['(\w+)'\]([.\w]*)", guards)
    return sorted({name for root, rest in paths for name in (root, *rest.split(".")) if name})


def inductor_graph_class() -> Any:
    """The class whose `__call__` runs Inductor's kernels, once Inductor is loaded."""
    return getattr(sys.modules.get("torch._inductor.output_code"), "CompiledFxGraph", None)


@contextmanager
def uploads_visible() -> Iterator[None]:
    """Have `torch.tensor(data, device=...)` build on the host and then copy, as operators of their own."""
    before = _C._only_lift_cpu_tensors()
    try:
        _C._set_only_lift_cpu_tensors(True)
        yield
    finally:
        _C._set_only_lift_cpu_tensors(before)


def without_torch_function() -> AbstractContextManager[None]:
    return _C.DisableTorchFunctionSubclass()


def unseen_by_modes() -> AbstractContextManager[None]:
    return _C._DisableTorchDispatch()


def count_holders(tensors: Sequence[torch.Tensor]) -> list[int]:
    """For each, the references to the tensor plus those to its storage. Only a change means anything."""
    return [sys.getrefcount(it) + _C._storage_Use_Count(it.untyped_storage()._cdata) for it in tensors]


def has_tensors(storage: torch.UntypedStorage) -> bool:
    """False if only its own Python object still holds it."""
    return _C._storage_Use_Count(storage._cdata) > 1


def unowned(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """The same memory, in a storage that does not keep it allocated."""
    return _C._construct_storage_from_data_pointer(storage.data_ptr(), storage.device, storage.nbytes())


def layout_check(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A fast test that tensors still have these types and layouts. It also fails if the grad mode differs."""
    return _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def process_group(value: object) -> Any:
    """The group that an argument of a collective stands for, if it stands for one."""
    if isinstance(value, torch.ScriptObject) and value._type().name() == "ProcessGroup":  # type: ignore[attr-defined]
        return torch.distributed.ProcessGroup.unbox(value)
    return None


def boxed(group: Any) -> torch.ScriptObject:
    """The inverse of `process_group`."""
    return group.boxed()


def pending_work(value: object) -> Any:
    """The work that a result of a collective stands for. NCCL boxes a null one for a synchronous call."""
    return torch.distributed.Work.unbox(value) if isinstance(value, torch.ScriptObject) else None


def process_group_named(name: Any) -> Any:
    return _C._distributed_c10d._resolve_process_group(name) if isinstance(name, str) else name


def group_is_registered(group: Any) -> bool:
    return group in torch.distributed.distributed_c10d._world.pg_map


def schema(operator: Operator) -> Any:
    return operator._schema


def is_composite(operator: Operator) -> bool:
    """True if the operator is only a recipe of other operators, on every device."""
    name, has = operator.name(), _C._dispatch_has_kernel_for_dispatch_key
    if not _C._dispatch_has_kernel(name):
        return False
    return has(name, _COMPOSITE) and not any(has(name, key) for key in ("CPU", "CUDA"))


def recipe_of(operator: Operator) -> Callable[..., Any]:
    """A composite's C++ recipe. `decompose` may pick one that rounds otherwise."""
    return functools.partial(operator._op_dk, _COMPOSITE)


def overloads_of(operator: object) -> list[Operator]:
    """For an overload, all of one name, or what `custom_op` returns."""
    operator = getattr(operator, "_opoverload", operator)
    if isinstance(operator, OpOverloadPacket):
        return [getattr(operator, name) for name in operator.overloads()]
    return [operator] if isinstance(operator, Operator) else []


def kernel_of(operator: Operator, tensors: Sequence[torch.Tensor]) -> Callable[..., Any] | None:
    """What runs the operator on these tensors, if they decide that. A mode hears only what is inside it."""
    if not tensors or _C._dispatch_has_kernel_for_dispatch_key(operator.name(), "BackendSelect"):
        return None
    device = next((it.device for it in tensors if not it.is_cpu), tensors[0].device)
    key = getattr(_C.DispatchKey, _C._dispatch_key_for_device(device.type))
    return functools.partial(operator.redispatch, _C.DispatchKeySet(key))


def run_under(mode: DispatchMode, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    depth = mode_depth()
    try:
        _C._push_on_torch_dispatch_stack(mode)
        return function(*args, **kwargs)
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


def ambient_modes() -> tuple[Any, ...]:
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
        torch.cuda._initialized and _C._cuda_getDevice(),
    )


def global_module_hooks() -> tuple[object, ...]:
    module: Any = torch.nn.modules.module
    return module._global_forward_pre_hooks, module._global_forward_hooks


def pytree_node(kind: type) -> Any:
    """The flatten and unflatten functions that a library registered for this type, if any."""
    return _pytree.SUPPORTED_NODES.get(kind)


# Not wrapped, since replays call them. A build without CUDA has neither.
raw_current_stream: Callable[[int], int] = vars(_C).get("_cuda_getCurrentRawStream", NotImplemented)
current_device: Callable[[], int] = vars(_C).get("_cuda_getDevice", NotImplemented)


def records_memory_history() -> bool:
    return _C._cuda_isHistoryEnabled()


def restart_memory_history() -> None:
    torch.cuda.memory._record_memory_history("all", context=None, stacks="python", clear_history=True)


def stop_memory_history() -> None:
    torch.cuda.memory._record_memory_history(None)


def allocation_count(device_index: int) -> int:
    return _C._cuda_memoryStats(device_index)["allocation"]["all"]["allocated"]


def memory_history(device_index: int, pool: Any) -> tuple[list[range], list[tuple[str, int, int]]]:
    """The pool's addresses, and each action of the allocator with its address and size."""
    snapshot = _C._cuda_memorySnapshot((*pool, True))
    segments = [range(it["address"], it["address"] + it["total_size"]) for it in snapshot["segments"]]
    actions = snapshot["device_traces"][device_index]
    return segments, [(it["action"], it.get("addr", 0), it["size"]) for it in actions]


def really_capturing() -> bool:
    return torch.cuda._initialized and _C._cuda_isCurrentStreamCapturing()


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
