"""What TorchScript keeps in C: the attributes of its modules, and code that no tracer hears."""

from __future__ import annotations

from typing import Any

import torch

from graphsafe.runtime import private
from graphsafe.runtime.structure import constant, is_plain_object

# The dispatcher sees none of these.
_UNSEEN_NODES = {
    "prim::Print": "prints",
    "prim::tolist": "reads a tensor's values on the host",
    "prim::grad": "reads `.grad`",
    "prim::id": "asks for an object's identity",
    "aten::storage_offset": "asks where a tensor lies in its storage",
    "aten::manual_seed": "seeds a generator",
    "aten::save": "writes a file",
    "aten::set_grad_enabled": "switches the grad mode",
    "prim::fork": "hands work to another thread",
}


class ScriptState:
    """The attributes of a module and of those below it. `covered` has those that need no second look."""

    def __init__(self, module: Any, covered: set[int]) -> None:
        self.places: list[tuple[str, Any, str]] = []  # Each attribute's path, module and name.
        self.tensors: list[torch.Tensor] = []
        self.unknown: str | None = None  # An attribute whose value is an object of a C++ class.
        self._add("", module, covered)
        for path, owner, name in self.places:
            self._fingerprint(owner.getattr(name), path)

    def read(self) -> tuple[object, ...]:
        """Equal for as long as no attribute changes."""
        return tuple([self._fingerprint(owner.getattr(name)) for _, owner, name in self.places])

    def _add(self, path: str, module: Any, covered: set[int]) -> None:
        if hash(module) in covered:
            return
        covered.add(hash(module))
        for name in private.script_attributes(module):
            self.places.append((f"{path}.{name}".lstrip("."), module, name))
            if isinstance(child := module.getattr(name), torch.ScriptModule):
                self._add(f"{path}.{name}", child, covered)

    def _fingerprint(self, value: Any, path: str | None = None) -> object:
        """Given the `path`, it also notes what it finds."""
        if isinstance(value, torch.Tensor):
            self.tensors += [value] if path else []
            plain = private.is_plain(value)
            return (value.data_ptr(), value.shape, value.stride(), value.dtype) if plain else id(value)
        if (leaf := constant(value)) or isinstance(value, torch.ScriptModule):
            return leaf or hash(value)
        if isinstance(value, dict) or is_plain_object(value):
            value = [*(value if isinstance(value, dict) else vars(value)).items()]
        if isinstance(value, (list, tuple)):
            return tuple([self._fingerprint(it, path) for it in value])
        self.unknown = self.unknown or path
        return type(value)


def unseen_work(function: Any) -> str | None:
    """What a script function or method may do behind the dispatcher's back."""
    graph = function.inlined_graph
    return next((deed for kind, deed in _UNSEEN_NODES.items() if graph.findAllNodes(kind)), None)
