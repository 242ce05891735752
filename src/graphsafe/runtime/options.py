"""The options of `graphed`, checked when a function is wrapped."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any

from graphsafe.errors import InputError, brief, require_choice, require_flag, require_integer
from graphsafe.runtime.padding.buckets import Bucket

AUTO_STREAMS, _MAX_STREAMS = 8, 64
_OVERRIDES = ("off", "strict", "verify")
# `os.environ.get` costs a microsecond when the variable is not set. This dictionary lies behind it.
_ENVIRONMENT, _VARIABLE = getattr(os.environ, "_data", os.environ), os.environ.encodekey("GRAPHSAFE")


@dataclass(frozen=True)
class Options:
    key: Callable[..., Hashable] | None = None
    static: str | Iterable[int | str] = ()
    data: str | Iterable[int | str] = ()
    buckets: Bucket | Sequence[Bucket] | None = None
    streams: int | str = "auto"
    borrow: bool = False
    frozen: bool = False
    max_graphs: int = 64
    max_bytes: int | None = None
    late_captures: bool = True
    strict: bool = False
    verify: bool = False
    verify_bytes: int = 1 << 30

    @staticmethod
    def of(given: dict[str, Any]) -> Options:
        names = [field.name for field in fields(Options)]
        if unknown := [name for name in given if name not in names]:
            raise InputError(f"graphed has no option {brief(unknown[0])}; it has {', '.join(names)}")
        return Options(**given)

    def __post_init__(self) -> None:
        if self.key is not None and not callable(self.key):
            raise InputError(f"key must be a function of the call's arguments, not {brief(self.key)}")
        for name in ("borrow", "frozen", "late_captures", "strict", "verify"):
            require_flag(name, getattr(self, name))
        object.__setattr__(self, "streams", require_streams(self.streams))
        require_integer("max_graphs", self.max_graphs, 1)
        require_integer("verify_bytes", self.verify_bytes, 0)
        if self.max_bytes is not None:
            require_integer("max_bytes", self.max_bytes, 1)


def require_streams(streams: object) -> int | str:
    if isinstance(streams, str) and streams == "auto":
        return streams
    return require_integer('streams, if not "auto",', streams, 1, _MAX_STREAMS)


def override() -> str | None:
    """What the environment asks of every graphed function."""
    if not _ENVIRONMENT.get(_VARIABLE):
        return None
    return require_choice("the variable GRAPHSAFE", os.environ["GRAPHSAFE"], _OVERRIDES)
