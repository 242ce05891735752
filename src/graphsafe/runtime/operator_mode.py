"""The dispatch mode that the others build on."""

from typing import Any

from graphsafe.runtime import private
from graphsafe.runtime.operators import is_composite


class OperatorMode(private.DispatchMode):
    """Hears of each basic operator that the user's code calls."""

    busy = False  # While true, the code that runs is not the user's.

    def dispatch(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    @private.never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.busy or getattr(func, "namespace", None) in ("profiler", "prim"):
            return func(*args, **kwargs)
        if isinstance(func, private.Operator) and is_composite(func):
            # Inference mode delivers these whole, which would hide the reads and writes inside them.
            return private.run_recipe(self, func, args, kwargs)
        self.busy = True
        try:
            return self.dispatch(func, args, kwargs)
        finally:
            self.busy = False
