"""The Python state that a call depends on: taking a snapshot of it, checking that, and naming what changed."""

from graphsafe.runtime.guards.natures import Opaque, Transparent
from graphsafe.runtime.guards.snapshot import MAX_VALUES, Snapshot

__all__ = ["MAX_VALUES", "Opaque", "Snapshot", "Transparent"]
