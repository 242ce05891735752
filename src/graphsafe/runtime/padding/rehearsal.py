"""Observes a call that the user never made, and stops it before it has an effect on anything else."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from graphsafe.runtime.first_run import FirstRun
from graphsafe.runtime.memory import storage_address
from graphsafe.runtime.operators import checks_values, draws, tensors_in
from graphsafe.runtime.report import Fallback
from graphsafe.runtime.tape import Operation


class Halt(BaseException):
    """Not an `Exception`, so that the function's own handlers let it pass."""

    def __init__(self, cause: Fallback) -> None:
        self.cause = cause


class Rehearsal(FirstRun):
    """The tracer reports each effect just before it happens."""

    def effect(self, fallback: Fallback) -> None:
        if not self.in_section:
            raise Halt(fallback)

    hazard = effect


class MadeUpRun(Rehearsal):
    """An index may be out of range at a made-up length. That ends a GPU's process, so a CPU goes first."""

    def execute(self, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any], run: Any) -> Any:
        operator, tensors = operation.operator, tensors_in(args)
        may_fail = operator.namespace == "aten" and checks_values(operator) and not draws(operator)
        if may_fail and tensors and tensors[0].is_cuda and not self._is_state(tensors[0]):
            operator(*_on_host(args), **{name: _on_host(it) for name, it in kwargs.items()})
        return super().execute(operation, args, kwargs, run)

    def _is_state(self, tensor: torch.Tensor) -> bool:
        """Such as a table of embeddings, which is large, and which the padded call has indexed too."""
        return storage_address(tensor) in self._state.storages


def _on_host(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [*map(_on_host, value)]
    return value.to("cpu", copy=True) if isinstance(value, torch.Tensor) else value
