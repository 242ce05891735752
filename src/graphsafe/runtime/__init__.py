"""Observe, key, guard, capture and replay. This package knows tensors and callables, nothing else."""

from graphsafe.runtime.report import Fallback, GraphStats
from graphsafe.runtime.wrapper import Graphed, graphed

__all__ = ["Fallback", "GraphStats", "Graphed", "graphed"]
