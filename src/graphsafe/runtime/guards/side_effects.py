"""What a call did to Python state, and on which line."""

from collections.abc import Collection
from types import CodeType

from graphsafe.runtime.call import Call
from graphsafe.runtime.guards.snapshot import Snapshot
from graphsafe.runtime.report import Fallback
from graphsafe.runtime.source import Location, line_that_changes


def side_effects(
    call: Call | None, state: Snapshot, codes: Collection[CodeType], home: Location
) -> list[Fallback]:
    found = []
    if call is not None and call.was_modified():
        reason = "it changes a list, dict or dataclass that it was given, or an argument's layout or `.data`"
        found.append(Fallback("H12", reason, *home, "return the new values instead"))
    for change in () if state.untouched() else state.changes(state.retake(state.roots)):
        lines = (line_that_changes(name, codes) for name in change.names)
        reason = f"it changes `{change.path}`, which a replay would not repeat"
        found.append(Fallback("H12", reason, *next(filter(None, lines), home)))
    return found
