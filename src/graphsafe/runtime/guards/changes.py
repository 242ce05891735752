"""Says, in the user's words, how two snapshots of Python state differ."""

from itertools import zip_longest
from typing import Any, NamedTuple

_MAX_CHANGES = 8

# A root's name, or (parent, separator, key). Spelt out only when it is reported.
Path = Any
KEYS = "keys"  # The separator that leads from a dictionary to the list of its keys.


class Change(NamedTuple):
    path: str
    names: tuple[str, ...]  # The attributes and variables on the way to it, innermost first.


def changes_between(
    facts: list[object], other_facts: list[object], paths: list[Path], other_paths: list[Path]
) -> list[Change]:
    """The values that differ. Once the two walks part ways, nothing more can be told."""
    found: list[Path] = []
    if facts != other_facts:
        for mine, theirs, path, their_path in zip_longest(facts, other_facts, paths, other_paths):
            if found and (path != their_path or len(found) == _MAX_CHANGES):
                break
            if mine != theirs and not (found and _is_repeat(mine)):
                found.append(_changed_attribute(path or their_path, mine, theirs))
    return [spell(path) for path in found]


def _is_repeat(fact: object) -> bool:
    return isinstance(fact, tuple) and fact[:1] == ("again",)


def _changed_attribute(path: Path, mine: Any, theirs: Any) -> Path:
    """An object's fact ends in its attributes' names. If one came or went, that is what changed."""
    lists = [fact[-1] for fact in (mine, theirs) if type(fact) is tuple and fact and type(fact[-1]) is tuple]
    if len(lists) < 2 or not all(type(name) is str for names in lists for name in names):
        return path
    names = set(lists[0]).symmetric_difference(lists[1])
    return (path, ".", min(names)) if names else path


def spell(path: Path) -> Change:
    steps, names, opening = [], [], ""
    while not isinstance(path, str):
        path, separator, key = path
        if separator == KEYS:
            opening += "list("
            steps.append(")")
            continue
        if isinstance(path, tuple) and path[2] in ("_modules", "_parameters", "_buffers"):
            path, separator = path[0], "."
        steps.append(f".{key}" if separator == "." else f"[{key!r}]")
        names += [key] if separator == "." else []
    return Change(opening + path + "".join(reversed(steps)), (*names, path))
