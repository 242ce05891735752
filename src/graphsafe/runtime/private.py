"""Every use of torch's private interface, so that a new torch release has one file to break."""

import ctypes
import functools
import operator
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from types import CodeType
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

Function = TypeVar("Function", bound=Callable[..., Any])
Operator = OpOverload
_C: Any = torch._C
# A number that changes whenever a dictionary does. From Python 3.13, attribute stores can go round it.
dict_version: Any = None
with suppress(AttributeError):
    dict_version = _C._dynamo.guards.dict_version if sys.version_info < (3, 13) else None
_ANSWER_LOCK = threading.Lock()
# The frames, by module and name, under which Triton launches a kernel.
TRITON_LAUNCHES = (
    ("triton.runtime.jit", "run"),
    ("triton.runtime.autotuner", "run"),
    ("triton.runtime.interpreter", "run"),
    ("triton.compiler.compiler", "runner"),
    ("triton.backends.nvidia.driver", "__call__"),
)
# For packages that are loaded late: a module, a name in it, and what that name's code must mention.
_LATE_HOOKS = {
    "triton": (
        ("triton.runtime.jit", "JITFunction.run", "run"),
        ("triton.runtime.jit", "JITFunction.__getitem__", "run"),
        ("triton.runtime.autotuner", "Autotuner.run", "run"),
        ("triton.runtime.interpreter", "InterpretedFunction.run", "run"),
        ("triton.compiler.compiler", "CompiledKernel.__getitem__", "runner"),
        ("triton.backends.nvidia.driver", "CudaLauncher.__call__", "__call__"),
    ),
    "torch._dynamo": (
        ("torch._dynamo.utils", "orig_code_map", None),
        ("torch._C._dynamo.eval_frame", "_debug_get_cache_entry_list", None),
    ),
    "torch._inductor": (("torch._inductor.output_code", "CompiledFxGraph.__call__", None),),
}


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
    with suppress(AttributeError, TypeError):  # It runs at import. The self-check reports a failure.
        skip_in_compiler(function.__code__)
    return function


def skip_in_compiler(code: CodeType) -> None:
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))


def changed_late_hook(module_name: str) -> str | None:
    """For a module of Triton or torch's compiler: a name that the runtime relies on, and that changed."""
    package = next((it for it in _LATE_HOOKS if module_name.startswith(it)), "")
    for module, name, mention in _LATE_HOOKS.get(package, ()):
        try:
            found = operator.attrgetter(name)(sys.modules[module]) if module in sys.modules else None
            if found and mention and mention not in _names_in(found.__code__):
                return f"{module}.{name}"
        except AttributeError:
            return f"{module}.{name}"
    return None


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(it) for it in code.co_consts if isinstance(it, CodeType))
    return {code.co_name, *code.co_names}.union(*inner)


def original_of(code: CodeType) -> CodeType | None:
    """For bytecode that Dynamo wrote: the code that it stands for."""
    return getattr(sys.modules.get("torch._dynamo.utils"), "orig_code_map", {}).get(code)


def sources_guarded_by_compiler(code: CodeType) -> list[str]:
    """For bytecode that Dynamo wrote: an expression for each value that it read while it did so."""
    entries = _C._dynamo.eval_frame._debug_get_cache_entry_list(original_of(code))
    guards = " ".join(str(entry.guard_manager) for entry in entries if entry.code is code)
    if "RootGuardManager" not in guards:
        raise ValueError("Dynamo no longer shows its guards")
    return sorted(set(re.findall(r"source=(.*?), accessed_by", guards)))


def can_read_scripts() -> bool:
    return all(map(callable, (_C.ConcreteModuleType.from_jit_type, _C.ConcreteModuleType.get_attributes)))


def script_attributes(module: Any) -> list[str]:
    """The names of a TorchScript module's own attributes, weights and submodules."""
    kind = _C.ConcreteModuleType.from_jit_type(module._type())
    return [*kind.get_attributes(), *(name for name, _ in kind.get_modules())]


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


def uploads_are_visible() -> bool:
    return _C._only_lift_cpu_tensors()


def without_torch_function() -> AbstractContextManager[None]:
    return _C.DisableTorchFunctionSubclass()


def unseen_by_modes() -> AbstractContextManager[None]:
    return _C._DisableTorchDispatch()


def count_holders(tensors: Sequence[torch.Tensor]) -> list[int]:
    """For each, the references to the tensor plus those to its storage. Only a change means anything."""
    return [sys.getrefcount(it) + _C._storage_Use_Count(it.untyped_storage()._cdata) for it in tensors]


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Each grows when its tensor is written. An inference tensor has none."""
    return [0 if it.is_inference() else it._version for it in tensors]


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
    return has(name, "CompositeImplicitAutograd") and not any(has(name, key) for key in ("CPU", "CUDA"))


def recipe_of(operator: Operator) -> Callable[..., Any]:
    """A composite's C++ recipe. `decompose` may pick one that rounds otherwise."""
    return functools.partial(operator._op_dk, _C.DispatchKey.CompositeImplicitAutograd)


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
    return general_modes(), library_flags()


def general_modes() -> tuple[Any, ...]:
    """Those that any operator, or the Python round it, may depend on."""
    return (
        _C.is_grad_enabled(),
        _C.is_inference_mode_enabled(),
        _C.is_autocast_enabled("cuda") and _C.get_autocast_dtype("cuda"),
        _C.is_autocast_enabled("cpu") and _C.get_autocast_dtype("cpu"),
        _C.get_default_dtype(),
        _C._get_mkldnn_enabled(),
        _C._get_flash_sdp_enabled(),
        _C._get_mem_efficient_sdp_enabled(),
        _C._get_cudnn_sdp_enabled(),
        _C._get_math_sdp_enabled(),
        _C._len_torch_dispatch_stack(),
        _C._are_functorch_transforms_active(),
        _C._is_tracing(),
        forward_ad._current_level,
        _C._len_torch_function_stack() and (torch.get_default_device(), interceptor()),
        torch.cuda._initialized and _C._cuda_getDevice(),
    )


def library_flags() -> tuple[Any, ...]:
    """Those that choose among the kernels of cuBLAS, cuDNN and the like. No pointwise operator has such."""
    precision = _C._get_fp32_precision_getter
    return (
        precision("cuda", "matmul"),
        precision("cuda", "conv"),
        precision("cuda", "rnn"),
        precision("mkldnn", "matmul"),
        precision("mkldnn", "conv"),
        _C._get_cublas_allow_bf16_reduced_precision_reduction(),
        _C._get_cublas_allow_fp16_reduced_precision_reduction(),
        _C._get_cublas_allow_fp16_accumulation(),
        _C._get_math_sdp_allow_fp16_bf16_reduction(),
        _C._get_deterministic_algorithms(),
        _C._get_deterministic_algorithms_warn_only(),
        _C._get_deterministic_fill_uninitialized_memory(),
        _C._get_cudnn_enabled(),
        _C._get_cudnn_benchmark(),
        _C._get_cudnn_deterministic(),
        _C._get_blas_preferred_backend(),
        _C._get_linalg_preferred_backend(),
        *_C._get_sdp_priority_order(),
    )


def interceptor() -> str | None:
    """What now sees or changes each of torch's calls, and would miss those of a replay."""
    modes = map(_C._get_function_stack_at, range(_C._len_torch_function_stack()))
    for mode in modes:
        if type(mode).__module__ != "torch.utils._device":  # That one is the default device.
            return f"the TorchFunctionMode {type(mode).__name__}"
    if _C._len_torch_dispatch_stack():
        return f"the TorchDispatchMode {type(_C._get_dispatch_stack_at(0)).__name__}"
    if forward_ad._current_level >= 0:
        return "forward-mode AD"
    if _C._are_functorch_transforms_active():
        return "a transform of torch.func"
    return "torch.jit.trace" if _C._is_tracing() else None


class SymbolicLengths:
    """Symbols that stand for these lengths, and a mode under which tensors have sizes but no data."""

    def __init__(self, lengths: Sequence[int]) -> None:
        # These take seconds to import.
        from torch._dynamo.source import ConstantSource
        from torch._subclasses.fake_tensor import FakeTensorMode
        from torch.fx.experimental import symbolic_shapes

        shapes = self._shapes = symbolic_shapes.ShapeEnv(duck_shape=False)
        self._functions, self._lengths = symbolic_shapes.SYMPY_INTERP, lengths
        self.mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True, static_shapes=True)
        dynamic = symbolic_shapes.DimDynamic.DYNAMIC
        self._symbols = [
            shapes.create_symbol(n, ConstantSource(f"n{at}"), dynamic) for at, n in enumerate(lengths)
        ]
        self.values = [
            shapes.create_symintnode(it, hint=n) for it, n in zip(self._symbols, lengths, strict=True)
        ]

    def conditions(self) -> Callable[..., bool]:
        """Whether other lengths would have gone the same way. torch takes a symbol to be at least 2."""
        pairs = enumerate(zip(self._symbols, self._lengths, strict=True))
        tests = [f"{it} >= 2" if it.is_Symbol else f"n{at} == {length}" for at, (it, length) in pairs]
        tests += [self._spell(it.expr) for it in self._shapes.guards]
        tests += [f"{old} == {self._spell(new)}" for old, new in self._shapes.replacements.items()]
        return self._function(" and ".join(f"({it})" for it in dict.fromkeys(tests)))

    def compile(self, shapes: Sequence[Sequence[Any]]) -> Callable[..., Any]:
        sizes = (", ".join(self._spell(formula_of(it)) for it in shape) for shape in shapes)
        return self._function(f"[{', '.join(f'[{it}]' for it in sizes)}]")

    def _spell(self, formula: Any) -> str:
        from torch.utils._sympy.printers import PythonPrinter

        return PythonPrinter().doprint(formula)

    def _function(self, body: str) -> Callable[..., Any]:
        names = (str(it) if it.is_Symbol else f"n{at}" for at, it in enumerate(self._symbols))
        return eval(f"lambda {', '.join(names)}: {body}", dict(self._functions))


def formula_of(size: Any) -> Any:
    return size if isinstance(size, int) else size.node.expr


def global_module_hooks() -> tuple[object, ...]:
    module: Any = torch.nn.modules.module
    return module._global_forward_pre_hooks, module._global_forward_hooks


# Not wrapped, since replays call them. A build without CUDA has neither.
raw_current_stream: Callable[[int], int] = vars(_C).get("_cuda_getCurrentRawStream", NotImplemented)
current_device: Callable[[], int] = vars(_C).get("_cuda_getDevice", NotImplemented)


def missing_cuda_hook() -> str | None:
    needed = (
        "_cuda_getCurrentRawStream",
        "_cuda_getDevice",
        "_cuda_isCurrentStreamCapturing",
        "_cuda_clearCublasWorkspaces",
    )
    return next((f"torch._C.{name}" for name in needed if not hasattr(_C, name)), None)


def records_memory_history() -> bool:
    return _C._cuda_isHistoryEnabled()


def restart_memory_history() -> None:
    torch.cuda.memory._record_memory_history("all", context=None, stacks="python", clear_history=True)


def stop_memory_history() -> None:
    torch.cuda.memory._record_memory_history(None)


def allocation_count(device_index: int) -> int:
    return _C._cuda_memoryStats(device_index)["allocation"]["all"]["allocated"]


def pool_snapshot(pool: Any, *, with_history: bool) -> dict[str, Any]:
    """torch drops a reference to each argument that it never took, which frees any id above 256."""
    arguments = *pool, with_history
    for argument in arguments:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(argument))
    return _C._cuda_memorySnapshot(arguments)


def memory_history(device_index: int, pool: Any) -> tuple[list[range], list[tuple[str, int, int]]]:
    """The pool's addresses, and each action of the allocator with its address and size."""
    snapshot = pool_snapshot(pool, with_history=True)
    segments = [range(it["address"], it["address"] + it["total_size"]) for it in snapshot["segments"]]
    actions = snapshot["device_traces"][device_index]
    return segments, [(it["action"], it.get("addr", 0), it["size"]) for it in actions]


def really_capturing() -> bool:
    return torch.cuda._initialized and _C._cuda_isCurrentStreamCapturing()


def forget_cublas_workspaces() -> None:
    _C._cuda_clearCublasWorkspaces()


def install_capture_answer(answer: Callable[[], bool | None]) -> None:
    """Have `is_current_stream_capturing()` return the `answer`, unless that is None.

    The function behind it is replaced, so code that imported the public name hears the same.
    """
    graphs: Any = torch.cuda.graphs
    with _ANSWER_LOCK:
        real = graphs._cuda_isCurrentStreamCapturing

        def is_capturing() -> bool:
            given = answer()
            return real() if given is None else given

        if getattr(real, "__module__", None) != __name__:
            graphs._cuda_isCurrentStreamCapturing = is_capturing
