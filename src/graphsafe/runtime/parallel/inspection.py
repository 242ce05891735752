"""Runs an operation, and finds out whether it touched more than its log says."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from types import CodeType
from typing import Any

import torch

from graphsafe.runtime import interpreter, private
from graphsafe.runtime.memory import Layout, storage_address
from graphsafe.runtime.operators import Kind, draws, kind_of, tensors_in, written_tensors
from graphsafe.runtime.parallel.tasks import barrier_of, is_foreign
from graphsafe.runtime.source import is_library
from graphsafe.runtime.tape import Operation

_NATIVE = "it runs native code, and was not given to declare_operator"


def run_inspected(
    operation: Operation, run: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, str]:
    """The result, and why it must be a barrier if it turns out that it must."""
    operator, reason = operation.operator, ""
    written = written_tensors(operator, args, kwargs) if isinstance(operator, private.Operator) else []
    before = [(Layout.of(it), it.data_ptr()) for it in written]
    if not is_foreign(operator):
        result = run(*args, **kwargs)
    elif given := tensors_in([*args, *kwargs.values()]):
        body, kernel = _Body(given), private.kernel_of(operator, given)
        result = private.run_under(body, partial(interpreter.watch, body, kernel, args, kwargs), (), {})
        reason = body.reason or ("" if body.is_python else _NATIVE)
    else:
        result, reason = run(*args, **kwargs), _NATIVE
    if before != [(Layout.of(it), it.data_ptr()) for it in written]:
        reason = "it resizes an argument"
    return result, reason


class _Body(private.DispatchMode):
    """Hears what a foreign operator does. Python that uses torch on its arguments alone hides nothing."""

    busy = in_section = is_python = False

    def __init__(self, given: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.reason = ""
        self._own = {0, *map(storage_address, given)}

    @private.never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        busy, self.busy, kwargs = self.busy, True, kwargs or {}
        try:
            if kind_of(func) is not Kind.BOOKKEEPING:
                self.reason = self.reason or self._objection(func, tensors_in([*args, *kwargs.values()]))
            result = func(*args, **kwargs)
            self._own.update(map(storage_address, filter(private.is_plain, tensors_in(result))))
            return result
        finally:
            self.busy = busy

    def _objection(self, operator: Any, tensors: list[torch.Tensor]) -> str:
        if not isinstance(operator, private.Operator) or is_foreign(operator) or barrier_of(operator):
            return _NATIVE
        if draws(operator):
            return "it draws random numbers"
        built_here = operator is torch.ops.aten.lift_fresh.default
        own = built_here or all(private.is_plain(it) and storage_address(it) in self._own for it in tensors)
        return "" if own else "it uses a tensor that is not among its arguments"

    def entered(self, code: CodeType, namespace: dict[str, Any]) -> None:
        module = namespace.get("__name__")
        self.is_python |= not is_library(module)
        if str(module).startswith("torch._inductor"):
            self.reason = _NATIVE

    def opaque_launch(self, *args: object, **kwargs: object) -> None:
        self.reason = _NATIVE

    stream_event = opaque_launch

    def hazard(self, fallback: object) -> None:
        self.reason = self.reason or "it works on the host"

    def mute(self, muted: bool) -> None:
        self.busy = muted
