"""Runs an operation, and finds out whether it touched more than its log says."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch

from graphsafe.runtime import private
from graphsafe.runtime.memory import Layout, storage_address
from graphsafe.runtime.operators import LIFT, Kind, kind_of, tensors_in, written_tensors
from graphsafe.runtime.parallel.tasks import barrier_of, is_foreign, uses_shared_state
from graphsafe.runtime.source import is_library
from graphsafe.runtime.tape import Operation
from graphsafe.runtime.tracing.tracer import Tracer

_NATIVE = "it runs native code, and was not given to declare_operator"


def run_inspected(
    operation: Operation,
    run: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    launched: Callable[[], object] = lambda: None,
) -> tuple[Any, str]:
    """The result, and why it must be a barrier if it turns out that it must.

    What `launched` returns changes with every launch, even one that Python shows nothing of.
    """
    operator, reason = operation.operator, ""
    written = written_tensors(operator, args, kwargs) if isinstance(operator, private.Operator) else []
    before = [(Layout.of(it), it.data_ptr()) for it in written]
    if not is_foreign(operator):
        result = run(*args, **kwargs)
    elif kernel := private.kernel_of(operator, given := tensors_in([*args, *kwargs.values()])):
        body = _Body(given, written, launched)
        result = private.run_under(body, Tracer(body).run, (kernel, args, kwargs), {})
        reason = body.verdict()
    else:
        result, reason = run(*args, **kwargs), _NATIVE
    if before != [(Layout.of(it), it.data_ptr()) for it in written]:
        reason = "it resizes an argument"
    return result, reason


class _Body(private.DispatchMode):
    """Hears what a foreign operator does. Python that uses torch on its arguments alone hides nothing."""

    busy = in_section = in_operator = False
    operation_count = 0

    def __init__(
        self, given: Sequence[torch.Tensor], written: Sequence[torch.Tensor], launched: Callable[[], object]
    ) -> None:
        super().__init__()
        self._reason, self._is_python = "", False
        self._own = {0, *map(storage_address, given)}
        self._read_only = self._own - {0, *map(storage_address, written)}
        self._launched, self._reached = launched, launched()

    def verdict(self) -> str:
        unheard = self._launched() != self._reached or not self._is_python
        return self._reason or (_NATIVE if unheard else "")

    @private.never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        busy, self.busy, kwargs = self.busy, True, kwargs or {}
        try:
            if kind_of(func) is not Kind.BOOKKEEPING:
                self._reason = self.verdict() or self._objection(func, args, kwargs)
            result = func(*args, **kwargs)
            self._own.update(map(storage_address, filter(private.is_plain, tensors_in(result))))
            self._reached = self._launched()
            return result
        finally:
            self.busy = busy

    def _objection(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
        tensors = tensors_in([*args, *kwargs.values()])
        known = isinstance(operator, private.Operator) and operator.namespace == "aten"
        if not (known and all(map(private.is_plain, tensors))) or barrier_of(operator):
            return _NATIVE
        if uses_shared_state(operator):
            return "it draws random numbers, or calls a library that keeps state"
        if not self._read_only.isdisjoint(map(storage_address, written_tensors(operator, args, kwargs))):
            return "it writes an argument that its schema says it only reads"
        built_here = operator is LIFT and tensors[0].untyped_storage().resizable()  # Not an array's memory.
        own = built_here or self._own.issuperset(map(storage_address, tensors))
        return "" if own else "it uses a tensor that is not among its arguments"

    def entered(self, code: CodeType, namespace: dict[str, Any]) -> None:
        module = namespace.get("__name__")
        self._is_python |= not is_library(module)
        if str(module).startswith("torch._inductor"):
            self._reason = _NATIVE

    def opaque_launch(self, *args: object, **kwargs: object) -> None:
        self._reason = _NATIVE

    stream_event = opaque_launch

    def hazard(self, fallback: object) -> None:
        self._reason = self._reason or "it works on the host"

    effect = hazard

    def mute(self, muted: bool) -> None:
        self.busy = muted
