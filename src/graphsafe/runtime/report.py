"""What a graphed function tells its user: counts, and the reason for every fallback."""

from __future__ import annotations

from dataclasses import dataclass, fields

from graphsafe.errors import HazardError

INDIVISIBLE = "nothing in it can overlap"
_IN_A_SECTION = "move that part into an @eager function"
_REMEDIES = {
    "H1": f"keep the value on the device (torch.where, for a branch or mask), or {_IN_A_SECTION}",
    "H2": "pass the data in as a tensor",
    "H4": _IN_A_SECTION,
    "H6": _IN_A_SECTION,
    "H7": "fork from the current stream and join it again; wait for older work before the call",
    "H8": f"register native code with torch.library and launch it on the current stream, or {_IN_A_SECTION}",
    "H9": "pass it as a tensor, or name a scalar argument in data=",
    "H10": "name what the function depends on in key=",
    "H12": f"keep that state in a tensor that is written in place, or {_IN_A_SECTION}",
    "H13": "name the cause in key=",
    "H19": "return the tensor, or copy it into one that already exists",
    "H21": "make one stream wait for the other between the two",
    "H23": "mask the padding, or choose padding values that cannot reach the real elements",
    "H25": "seed outside the function, and draw with torch",
    "H26": "call it under torch.no_grad() or torch.inference_mode()",
    "H27": "pad with buckets=, or raise max_graphs",
    "H28": "raise max_bytes, or free some memory",
    "H29": "graph the same function on every rank, and keep barriers, sends and receives outside it",
}


@dataclass(frozen=True)
class Fallback:
    """Why calls ran eagerly, the line responsible, and what to do about it."""

    hazard: str
    reason: str
    file: str
    line: int
    remedy: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "remedy", self.remedy or _REMEDIES[self.hazard])

    @staticmethod
    def of(error: HazardError) -> Fallback:
        return Fallback(error.hazard, error.reason, error.file, error.line, error.remedy)

    def error(self) -> HazardError:
        return HazardError(self.hazard, self.reason, self.file, self.line, self.remedy)

    def __str__(self) -> str:
        return str(self.error())


def changed_hook(name: str, where: tuple[str, int]) -> Fallback:
    reason = f"safe replays rest on {name}, which does not work here as graphsafe expects"
    return Fallback("H6", reason, *where, "upgrade graphsafe, or use the versions that it was tested with")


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
    verified: int = 0
    unverified: int = 0  # Replays under `verify` that wrote more than its budget.

    def __add__(self, other: GraphStats) -> GraphStats:
        sums = {field.name: getattr(self, field.name) + getattr(other, field.name) for field in fields(self)}
        return GraphStats(**{**sums, "streams": max(self.streams, other.streams)})


def explain(name: str, stats: GraphStats, gain: str | None, streams: str | None) -> str:
    lines = [
        f"{name}: {stats.calls} calls, {stats.replays} replayed, {stats.eager_calls} eager",
        f"  graphs: {stats.graphs} held in {stats.bytes / 2**20:.1f} MiB, "
        f"{stats.captures} captured, {stats.evictions} evicted",
    ]
    if gain:
        lines.append(f"  gain: {gain}")
    if streams:
        lines.append(f"  streams of the latest graph: {streams}")
    if stats.verified or stats.unverified:
        skipped = (
            f"; {stats.unverified} were not, as they write more than verify_bytes" if stats.unverified else ""
        )
        lines.append(f"  verified: {stats.verified} replays were compared with eager runs{skipped}")
    if stats.fallbacks:
        lines.append("  fell back because:")
        for it in stats.fallbacks:
            lines += [f"    {it.file}:{it.line}: {it.reason} [{it.hazard}]", f"      remedy: {it.remedy}"]
    else:
        lines.append("  no fallbacks (the first call of each kind runs eagerly, to be observed)")
    return "\n".join(lines)
