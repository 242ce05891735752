"""What the authors of operators promise about them, beyond their schemas."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from graphsafe.errors import InputError, brief
from graphsafe.runtime import private

_EARLY_READS: dict[int, tuple[tuple[str, ...], object]] = {}  # By id: an operator's hash is slow.


def declare_operator(operator: Any, *, early_reads: str | Iterable[str] = ()) -> None:
    """Promise that a `torch.library` operator touches only its arguments and what it allocates.

    Other work may then run beside it. If its kernels use dependent launch, they must wait before they write
    anything, and before they read any argument that `early_reads` does not name.
    """
    overloads = private.overloads_of(operator)
    if not overloads:
        raise InputError(f"declare_operator needs a torch.library operator, not {brief(operator)}")
    if not isinstance(early_reads, Iterable):
        raise InputError(f"early_reads must be names of arguments, not {brief(early_reads)}")
    names = (early_reads,) if isinstance(early_reads, str) else tuple(early_reads)
    known = [it.name for overload in overloads for it in private.schema(overload).arguments]
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"early_reads names {brief(unknown[0])}, but {overloads[0]} has {', '.join(known)}")
    for overload in overloads:
        _EARLY_READS[id(overload)] = names, overload


def early_reads_of(operator: object) -> tuple[str, ...] | None:
    """None if nobody has declared it."""
    return _EARLY_READS.get(id(operator), (None,))[0]
