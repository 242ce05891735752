"""Observe, key, guard, capture and replay. This package knows tensors and callables, nothing else."""

from graphsafe.runtime.declarations import declare_operator
from graphsafe.runtime.guards import Opaque
from graphsafe.runtime.marker import eager
from graphsafe.runtime.options import require_streams
from graphsafe.runtime.padding.buckets import Bucket
from graphsafe.runtime.report import Fallback, GraphStats
from graphsafe.runtime.wrapper import Graphed, checking, draw, graphed

__all__ = [
    "Bucket",
    "Fallback",
    "GraphStats",
    "Graphed",
    "Opaque",
    "checking",
    "declare_operator",
    "draw",
    "eager",
    "graphed",
    "require_streams",
]
