"""Makes each run of Inductor's kernels one operator, since the dispatcher sees none of them."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from graphsafe.runtime import private
from graphsafe.runtime.operators import Routine, tensors_in

_LOCK = threading.Lock()


class Region(Routine):
    def __init__(self, graph: Any, run: Callable[[Any, list[Any]], Any]) -> None:
        self._graph, self._run = graph, run

    def __call__(self, inputs: list[Any]) -> Any:
        return self._run(self._graph, list(inputs))  # It empties the list.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Region) and self._graph is other._graph

    def __str__(self) -> str:
        return "a compiled region"

    def written(self, inputs: list[Any]) -> list[torch.Tensor]:
        indices = getattr(self._graph, "mutated_input_idxs", range(len(inputs)))
        return tensors_in([inputs[index] for index in indices])

    def hazard(self) -> tuple[str, str, str] | None:
        makes_graphs = getattr(self._graph, "cudagraph_info", True) is not None
        if not makes_graphs or getattr(self._graph, "disabled_cudagraphs_reason", None):
            return None
        return "H6", "this compiled code makes CUDA graphs of its own", "compile it in the default mode"


def intercept(wanted: Callable[[], bool], handle: Callable[[Region, list[Any]], Any]) -> None:
    """From now on, pass Inductor's calls to `handle` whenever they are `wanted`."""
    kind = private.inductor_graph_class()
    if kind is None or kind.__call__.__module__ == __name__:
        return
    with _LOCK:
        run = kind.__call__

        @private.never_compiled
        def call(graph: Any, inputs: list[Any]) -> Any:
            return handle(Region(graph, run), inputs) if wanted() else run(graph, inputs)

        if run.__module__ != __name__:
            kind.__call__ = call
