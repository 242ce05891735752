"""The dispatch mode that the others build on."""

from typing import Any

import torch

from graphsafe.runtime import private
from graphsafe.runtime.operators import Kind, kind_of, without_host_read


class OperatorMode(private.DispatchMode):
    """Hears of each basic operator that the user's code calls, other than views."""

    busy = False  # While true, the code that runs is not the user's.

    def dispatch(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    @private.never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        kind = kind_of(func)
        if self.busy or kind is Kind.BOOKKEEPING or (kind is Kind.VIEW and not torch.is_grad_enabled()):
            return func(*args, **kwargs)
        if kind is Kind.COMPOSITE:
            # Inference mode delivers these whole, which would hide the reads and writes inside them.
            return private.run_under(self, private.recipe_of(func), args, kwargs)
        if rewrite := without_host_read(func, args):
            return private.run_under(self, rewrite, args, kwargs)
        self.busy = True
        try:
            return self.dispatch(func, args, kwargs)
        finally:
            self.busy = False
