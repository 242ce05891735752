"""The Python state that a call depends on: taking a snapshot, checking it, and naming what changed."""

from graphsafe.runtime.guards.natures import Marker, Opaque, Transparent
from graphsafe.runtime.guards.snapshot import MAX_VALUES, Snapshot

__all__ = ["MAX_VALUES", "Marker", "Opaque", "Snapshot", "Transparent"]
