"""Guards what compiled code read while it was compiled. The functions that Dynamo inlined never run again."""

import ast
from contextlib import suppress
from types import FrameType
from typing import Any

from graphsafe.runtime import private
from graphsafe.runtime.tracing.reads import Reads


class _Sources:
    """Follows expressions such as `G['settings'].gain`, as Dynamo's own guards have just done."""

    def __init__(self, reads: Reads, frame: FrameType) -> None:
        self._reads, self._frame = reads, frame
        self._scopes = {"G": frame.f_globals, "L": dict(frame.f_locals)}

    def follow(self, node: ast.AST) -> Any:
        reads, frame = self._reads, self._frame
        match node:
            case ast.Subscript(ast.Name("G" | "L" as scope), ast.Constant(str(name))):
                if scope == "G":
                    reads.on_global(frame, name)
                return self._scopes[scope][name]
            case ast.Attribute(value, name):
                reads.on_attribute(frame, name, owner := self.follow(value))
                return getattr(owner, name)
            case ast.Subscript(value, ast.Constant(key)):
                reads.on_item(frame, ("__getitem__",), container := self.follow(value), key)
                return container[key]
            case ast.Call(ast.Name("type"), [value]):
                return type(self.follow(value))
        for child in ast.iter_child_nodes(node):  # Some helper of Dynamo's may look at all of these.
            with suppress(LookupError):
                reads.touch(frame, self.follow(child))
        raise LookupError


def guard_inlined(reads: Reads, frame: FrameType) -> None:
    sources = _Sources(reads, frame)
    for source in private.sources_guarded_by_compiler(frame.f_code):
        with suppress(LookupError, AttributeError, TypeError, SyntaxError):  # Its own guard has failed.
            sources.follow(ast.parse(source, mode="eval").body)
