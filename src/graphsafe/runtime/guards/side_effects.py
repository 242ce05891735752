"""What a call did to Python state, and on which line."""

from collections.abc import Collection
from types import CodeType

from graphsafe.runtime.call import Call
from graphsafe.runtime.guards.snapshot import Snapshot
from graphsafe.runtime.report import Fallback
from graphsafe.runtime.source import Location, line_that_changes

# By class: the attribute that names the weight, and the remedy.
_WEIGHT_HOOKS = {
    ("torch.nn.utils.prune", "BasePruningMethod"): (
        "_tensor_name",
        "make the pruning permanent with torch.nn.utils.prune.remove",
    ),
    ("torch.nn.utils.weight_norm", "WeightNorm"): (
        "name",
        "call torch.nn.utils.remove_weight_norm, or use torch.nn.utils.parametrizations.weight_norm",
    ),
    ("torch.nn.utils.spectral_norm", "SpectralNorm"): (
        "name",
        "call torch.nn.utils.remove_spectral_norm, or use torch.nn.utils.parametrizations.spectral_norm",
    ),
}


def side_effects(
    call: Call | None, state: Snapshot, codes: Collection[CodeType], home: Location
) -> list[Fallback]:
    found = []
    if call is not None and call.was_modified():
        reason = (
            "it changes a list, dict or dataclass that it was given, "
            "or an argument's attributes, layout or `.data`"
        )
        found.append(Fallback("H12", reason, *home, "return the new values instead"))
    for change in () if state.untouched() else state.changes(state.retake(state.roots)):
        lines = (line_that_changes(name, codes) for name in change.names)
        reason = f"it changes `{change.path}`, which a replay would not repeat"
        found.append(
            Fallback("H12", reason, *next(filter(None, lines), home), _remedy(state, change.names[0]))
        )
    return found


def _remedy(state: Snapshot, name: str) -> str:
    """Empty, for the usual one, unless a hook of torch's recomputes the weight of this name."""
    for hook in state.objects:
        for base in type(hook).__mro__:
            attribute, remedy = _WEIGHT_HOOKS.get((base.__module__, base.__name__), ("", ""))
            if remedy and getattr(hook, attribute, None) == name:
                return remedy
    return ""
