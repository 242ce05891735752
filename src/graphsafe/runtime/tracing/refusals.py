"""Says why a read cannot be guarded, and what to do instead."""

import io
from dataclasses import replace
from types import FrameType
from typing import Any

from graphsafe.runtime.guards.changes import Path, spell
from graphsafe.runtime.guards.snapshot import MAX_BUFFER_BYTES
from graphsafe.runtime.report import Fallback
from graphsafe.runtime.source import called_from, is_inside, user_line

CLONE_INSTEAD = "use the tensor's clone(), or detach() for an alias"


def is_array(value: object) -> bool:
    return hasattr(type(value), "__array_interface__") or type(value) in (bytearray, memoryview)


def hidden_state(value: Any, path: Path, frame: FrameType) -> Fallback:
    fallback = _hidden_state(value, path, frame)
    return replace(fallback, reason=fallback.reason + called_from(frame))


def _hidden_state(value: Any, path: Path, frame: FrameType) -> Fallback:
    kind, name, where = type(value), spell(path).path, user_line(frame)
    if hasattr(kind, "acquire") and str(frame.f_globals.get("__name__")).startswith("torch."):
        reason = f"torch takes its lock `{name}` here, to change something that a replay would not"
        return Fallback("H12", reason, *where, "do that outside the function, or in an @eager one")
    if hasattr(kind, "acquire"):
        reason = f"it takes the lock `{name}`, which a replay would not hold"
        return Fallback("H12", reason, *where, "hold the lock round the call")
    if is_array(value):
        reason = f"it uses `{name}`, an array of objects or of more than {MAX_BUFFER_BYTES >> 20} MiB"
        return Fallback("H2", f"{reason}, which no guard compares", *where)
    if hasattr(kind, "__next__") and not issubclass(kind, io.IOBase):
        reason = f"it advances the iterator `{name}`, which a replay would not do"
        return Fallback("H12", reason, *where, "take the next value outside the function, and pass it in")
    reason = (
        f"it uses `{name}`, a {kind.__name__}, whose state no guard can follow and no replay would change"
    )
    return Fallback("H12", reason, *where, "use it outside the function, or in an @eager one")


def lost_in_the_copy(name: str, frame: FrameType) -> Fallback:
    if is_inside("copy"):
        reason = "the `copy` module copies an argument by its storage, which is not the graph's"
        return Fallback("H8", reason, *user_line(frame), CLONE_INSTEAD)
    reason = f"it asks an argument for its `{name}`, which the graph's copy of it does not keep"
    return Fallback("H8", reason, *user_line(frame), "name the argument in static=")


def shared_array(path: Path) -> Fallback:
    reason = f"it writes a tensor that shares its memory with the array `{spell(path).path}`"
    return Fallback(
        "H2", reason, *user_line(), "read the tensor instead, and make the array outside the function"
    )
