"""Borrowed results, which refuse to be used once a later call has overwritten them."""

from collections.abc import Sequence
from typing import Any

import torch

from graphsafe.runtime import private
from graphsafe.runtime.report import Fallback
from graphsafe.runtime.source import user_line

_NOT_VALUES = {"data_ptr", "size", "stride", "dim", "numel", "__len__"}
_NOT_VALUES |= {"shape", "dtype", "device", "ndim", "is_cuda", "requires_grad"}


class Expired(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name not in _NOT_VALUES:
            reason = "this result was borrowed, and a later call has overwritten it"
            raise Fallback(
                "H18", reason, *user_line(), "clone it before the next call, or drop borrow=True"
            ).error()
        with private.without_torch_function():
            return func(*args, **(kwargs or {}))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<an expired borrowed tensor of shape {list(self.shape)}>"


class Loans:
    """The graphs of a function share memory, so a replay of any of them ends all loans."""

    def __init__(self) -> None:
        self.lent: list[torch.Tensor] = []

    def lend(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        aliases = [tensor.detach() for tensor in tensors]
        self.lent += aliases
        return aliases

    def expire(self) -> None:
        for tensor in self.lent:
            tensor.__class__ = Expired
        self.lent = []
