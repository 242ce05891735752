"""What pydantic's native validators and serializers depend on, beside their arguments."""

from typing import Any, NamedTuple

from graphsafe.runtime.structure import constant


class Parts(NamedTuple):
    functions: list[Any]
    defaults: list[object]


def schema_parts(native: Any) -> Parts | None:
    """None if it reads the clock, or advances an iterator."""
    parts, seen = Parts([], []), set[int]()
    waiting = [*native.__reduce__()[1]]
    while waiting:
        node = waiting.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if type(node) in (list, tuple):
            waiting += node
        elif type(node) is dict:
            kind = node.get("type")
            if type(kind) is not str:  # Its keys are the names of fields, and mean nothing.
                waiting += node.values()
                continue
            if kind == "generator" or "now_op" in node:
                return None
            for key, value in node.items():
                if key == "default":
                    parts.defaults.extend([] if constant(value) else [value])
                elif callable(value) and key != "cls" and not key.endswith(("_cls", "origin")):
                    parts.functions.append(value)
                elif key != "metadata":
                    waiting.append(value)
    return parts
