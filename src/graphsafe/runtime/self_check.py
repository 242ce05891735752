"""Proves, at first use, that each private hook on which safety rests does its job. Else calls fall back."""

from __future__ import annotations

import functools
import importlib
import weakref
from collections.abc import Callable
from typing import Any

import torch

from graphsafe.errors import first_line
from graphsafe.runtime import cpython, private
from graphsafe.runtime.call import Call
from graphsafe.runtime.guards import Snapshot
from graphsafe.runtime.observer import Observer
from graphsafe.runtime.report import Fallback, changed_hook
from graphsafe.runtime.source import Location
from graphsafe.runtime.tape import FROM_DATA

_PROOFS: dict[str, Callable[[], bool]] = {}


def problem(where: Location) -> Fallback | None:
    """Why no call can replay now, whatever its function does."""
    try:
        interceptor = private.interceptor()
    except (AttributeError, TypeError):
        return changed_hook("torch's stacks of modes", where)
    if interceptor:
        reason = f"it is called under {interceptor}, which would not see the operators of a replay"
        return Fallback("H14", reason, *where, "enter that inside the function, or not at all")
    try:
        failed = _first_failure()
    except (RecursionError, MemoryError):  # The next call tries again.
        return Fallback("H6", "graphsafe had no room to check its hooks", *where, "call it again")
    return changed_hook(failed, where) if failed else None


def cuda_problem(where: Location) -> Fallback | None:
    """Why no call can replay on a GPU."""
    if torch.version.hip:
        return Fallback("H6", "graphs are made with CUDA's driver, and this is ROCm", *where, "none is known")
    try:
        importlib.import_module("cuda.bindings.driver")
    except ImportError:
        return Fallback("H6", "graphs need the package cuda-bindings", *where, "pip install cuda-bindings")
    missing = private.missing_cuda_hook()
    return changed_hook(f"`{missing}`", where) if missing else None


@functools.cache
@private.never_compiled
def _first_failure() -> str | None:
    for name, proof in _PROOFS.items():
        try:
            with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
                if not proof():
                    return name
        except (RecursionError, MemoryError):
            raise
        except Exception as error:
            return f"{name} ({first_line(error)})"
    return None


def _proves(name: str) -> Callable[[Callable[[], bool]], None]:
    return functools.partial(_PROOFS.__setitem__, name)


def _observed(function: Callable[[torch.Tensor], Any]) -> tuple[Any, Observer]:
    observer = Observer(Snapshot(()))
    return observer.run(function, Call((torch.ones(2),), {}, ())), observer


@_proves("the layout of this Python's frames and objects")
def _layout() -> bool:
    if not cpython.IS_KNOWN:
        return False
    target: set[int] = set()
    same = cpython.identities([target, None]) == cpython.identities([target, None, 1][:2])
    return (
        same
        and cpython.identities([target]) != cpython.identities([set()])
        and cpython.referent(weakref.proxy(target)) is target
    )


@_proves("the layout of `functools.lru_cache`")
def _caches() -> bool:
    for size in (None, 2):
        cached = functools.lru_cache(size)(lambda *args, **kwargs: [])
        calls: list[tuple[Any, Any]] = [((1,), {}), ((2.0,), {"named": 3})]
        results = {cpython.cache_key(cached, *call): id(cached(*call[0], **call[1])) for call in calls}
        if {key: id(it) for key, it in cpython.cache_entries(cached).items()} != results:
            return False
    return True


@_proves("`torch._C._dynamo.guards.dict_version`")
def _versions() -> bool:
    space = {"value": 0}
    before = private.dict_version and private.dict_version(space)
    space["value"] = 1
    return not private.dict_version or private.dict_version(space) != before


@_proves("`torch._C._dynamo.guards.TensorGuards`")
def _layouts() -> bool:
    x = torch.ones(2, 2)
    fits = private.layout_check([x])
    return fits(x + 1) and not any(map(fits, (x.T, x[:1], x.int(), torch.nn.Parameter(x))))


@_proves("`torch._C._dynamo.eval_frame.set_code_exec_strategy`")
def _compiler() -> bool:
    private.skip_in_compiler(
        _observed.__code__
    )  # Only Dynamo could prove more, and it takes seconds to load.
    return True


@_proves("the getters of torch's flags in `torch._C`")
def _flags() -> bool:
    before = private.ambient_modes()
    with torch.enable_grad():
        with_gradients = private.ambient_modes()
    with torch.autocast("cpu", torch.bfloat16):
        return before not in (with_gradients, private.ambient_modes())


@_proves("torch's stacks of modes")
def _modes() -> bool:
    with torch.overrides.BaseTorchFunctionMode():
        return "BaseTorchFunctionMode" in str(private.interceptor())


@_proves("the global hooks of `torch.nn.Module`")
def _module_hooks() -> bool:
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        return any(private.global_module_hooks())


@_proves("`torch._C.ConcreteModuleType`")
def _scripts() -> bool:
    return private.can_read_scripts()


@_proves("`torch._neg_view`")
def _negation() -> bool:
    return private.negated(torch.ones(1)).is_neg()


@_proves("`OpOverload.redispatch`, and the dispatcher's keys")
def _kernels() -> bool:
    x = torch.ones(1)
    kernel = private.kernel_of(torch.ops.aten.neg.default, [x])
    return kernel is not None and kernel(x).item() == -1


@_proves("`torch._C._storage_Use_Count`")
def _holders() -> bool:
    x = torch.ones(1)
    storage, before = x.untyped_storage(), private.count_holders([x])
    alias = x.detach()
    counted = private.count_holders([x]) > before and private.unowned(storage).data_ptr() == x.data_ptr()
    del x, alias
    return counted and not private.has_tensors(storage)


@_proves("`torch.Generator._cdata`")
def _generators() -> bool:
    identity, made = private.generator_identity, torch.Generator()
    return identity(made) == identity(made) != identity(torch.default_generator)


@_proves("`torch._C._set_only_lift_cpu_tensors`")
def _uploads() -> bool:
    with private.uploads_visible():
        return private.uploads_are_visible()


@_proves("`torch._C._DisableAutocast`")
def _autocast() -> bool:
    with torch.autocast("cpu", torch.bfloat16), private.without_autocast():
        return not torch.is_autocast_enabled("cpu")


@_proves("`TorchDispatchMode`, and the schemas of operators")
def _operators() -> bool:
    _, observer = _observed(lambda x: x.add_(torch.tensor(1.0)))
    operators = [it.operator for it in observer.tape.operations]
    if operators != [FROM_DATA, torch.ops.aten.add_.Tensor] or not observer.tape.written or observer.hazards:
        return False
    with torch.inference_mode():  # Where a composite operator arrives whole.
        return bool(_observed(lambda x: torch.nn.functional.one_hot(x.long()))[1].hazards)


@_proves("the hook that traces Python's instructions")
def _instructions() -> bool:
    def found(function: Callable[[torch.Tensor], Any]) -> list[str]:
        return [it.hazard for it in _observed(function)[1].hazards]

    return found(torch.Tensor.tolist) == ["H1"] and "H1" in found(lambda x: torch.tensor([x[0]]))


@_proves("`torch.cuda.graphs._cuda_isCurrentStreamCapturing`")
def _capture_answer() -> bool:
    return _observed(lambda x: torch.cuda.is_current_stream_capturing())[0] is True
