"""What a graphed function tells its user: counts, and the reason for every fallback."""

from __future__ import annotations

from dataclasses import dataclass, fields

from graphsafe.errors import HazardError


@dataclass(frozen=True)
class Fallback:
    """Why calls ran eagerly, and the line responsible."""

    hazard: str
    reason: str
    file: str
    line: int

    def error(self) -> HazardError:
        return HazardError(self.hazard, self.reason, self.file, self.line)

    def __str__(self) -> str:
        return str(self.error())


@dataclass(frozen=True)
class GraphStats:
    """Every call is one of `replays` or `eager_calls`; a call that captures also replays."""

    calls: int = 0
    captures: int = 0
    replays: int = 0
    eager_calls: int = 0
    evictions: int = 0
    graphs: int = 0
    bytes: int = 0
    streams: int = 1
    fallbacks: tuple[Fallback, ...] = ()

    def __add__(self, other: GraphStats) -> GraphStats:
        sums = {field.name: getattr(self, field.name) + getattr(other, field.name) for field in fields(self)}
        return GraphStats(**{**sums, "streams": max(self.streams, other.streams)})


def explain(name: str, stats: GraphStats) -> str:
    lines = [
        f"{name}: {stats.calls} calls, {stats.replays} replayed, {stats.eager_calls} eager",
        f"  graphs: {stats.graphs} held in {stats.bytes / 2**20:.1f} MiB, "
        f"{stats.captures} captured, {stats.evictions} evicted",
    ]
    if stats.fallbacks:
        lines += ["  fell back because:", *(f"    {fallback}" for fallback in stats.fallbacks)]
    else:
        lines.append("  no fallbacks (the first call of each kind runs eagerly, to be observed)")
    return "\n".join(lines)
