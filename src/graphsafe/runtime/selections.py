"""`tensor[index]` for an index on the device. That can only be a copy, which is kept in step like a view."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from graphsafe.runtime import private
from graphsafe.runtime.memory import Layout
from graphsafe.runtime.operator_mode import OperatorMode
from graphsafe.runtime.operators import written_tensors


class _Selection(NamedTuple):
    copy: weakref.ref[torch.UntypedStorage]
    layout: Layout
    whole: torch.Tensor
    dimension: int
    at: torch.Tensor

    def copy_in_use(self) -> torch.UntypedStorage | None:
        """That it is alive says too little: a capture with streams holds dead storages for a while."""
        copy = self.copy()
        return copy if copy is not None and private.has_tensors(copy) else None


class _KeptInStep(OperatorMode):
    def __init__(self) -> None:
        super().__init__()
        self.selections: list[_Selection] = []

    def dispatch(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        if self.selections and isinstance(operator, private.Operator):
            for tensor in filter(private.is_plain, written_tensors(operator, args, kwargs)):
                self._spread(tensor.untyped_storage(), None)
        return result

    def _spread(self, written: torch.UntypedStorage, source: _Selection | None) -> None:
        for it in self.selections:
            if it is source or (copy := it.copy_in_use()) is None:
                continue
            if copy is written:
                it.whole.index_copy_(it.dimension, it.at, it.layout.view(copy, 0))
                self._spread(it.whole.untyped_storage(), it)
            elif it.whole.untyped_storage() is written:
                it.layout.view(copy, 0).copy_(it.whole.index_select(it.dimension, it.at))
                self._spread(copy, it)


class _Current(threading.local):
    mode: _KeptInStep | None = None


_current = _Current()


@contextmanager
def kept_in_step() -> Iterator[None]:
    mode = _KeptInStep()
    try:
        with mode:
            _current.mode = mode
            yield
    finally:
        _current.mode = None
        mode.selections.clear()


def select(whole: torch.Tensor, dimension: int, index: torch.Tensor) -> torch.Tensor:
    if _current.mode is None:
        return whole.select(dimension, int(index))
    at = index.to(whole.device).reshape(1)
    at = torch.where(at < 0, at + whole.shape[dimension], at)
    copy = whole.index_select(dimension, at)
    selections = _current.mode.selections
    selections[:] = [it for it in selections if it.copy_in_use() is not None]
    selections.append(_Selection(weakref.ref(copy.untyped_storage()), Layout.of(copy), whole, dimension, at))
    return copy.squeeze(dimension)
