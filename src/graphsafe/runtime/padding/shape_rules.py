"""The sizes of a call's outputs as formulas of its lengths, worked out by the operators' own shape rules.

The function runs once on tensors that have symbolic sizes and no data. torch notes each condition on a
length that the run relied on, in Python or inside an operator, so the formulas are exact wherever all hold.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from graphsafe.runtime import observer, private
from graphsafe.runtime.guards import Snapshot
from graphsafe.runtime.guards.undo import Undo
from graphsafe.runtime.padding.buckets import Lengths
from graphsafe.runtime.padding.output_sizes import Shapes
from graphsafe.runtime.padding.padding import Padded
from graphsafe.runtime.variant import all_roots


@dataclass(frozen=True)
class ShapeRule:
    holds: Callable[..., bool]  # Each is a function of the lengths.
    shapes: Callable[..., Shapes]
    period: int  # Strides and roundings treat lengths that differ by this alike.

    def at(self, lengths: Lengths) -> Shapes | None:
        return self.shapes(*lengths) if self.holds(*lengths) else None


class _Sizes(private.DispatchMode):
    """Collects the formula of every size and number that an operator takes or gives."""

    def __init__(self) -> None:
        super().__init__()
        self.formulas: set[Any] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._note([args, [*(kwargs or {}).values()], result])
        return result

    def _note(self, value: Any) -> None:
        if isinstance(value, (list, tuple, torch.Tensor)):
            for item in value.shape if isinstance(value, torch.Tensor) else value:
                self._note(item)
        elif isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
            self.formulas.add(private.formula_of(value))


def derive(
    function: Callable[..., Any], padded: Padded, axes: Mapping[int, Mapping[int, int]]
) -> ShapeRule | None:
    """None if it cannot run without data. `axes` has each padded dimension's bucket, by the tensor's id."""
    real, undo, sizes = padded.real, Undo(), _Sizes()
    Snapshot(all_roots(function, real), undo=undo)
    try:
        symbols = private.SymbolicLengths(padded.lengths)
        with symbols.mode, observer.as_if_capturing():
            tensors = [
                _stand_in(it, axes[id(it)], symbols.values) if id(it) in axes else it for it in real.tensors
            ]
            args, kwargs = real.arguments_with(tensors, real.generators, real.objects)
            with sizes:
                shapes = [[*it.shape] for it in padded.tensors_of(function(*args, **kwargs))]
        rule = ShapeRule(
            symbols.conditions(), symbols.compile(shapes), math.lcm(*map(_period, sizes.formulas))
        )
    except Exception:  # An operator with no shape rule, Python that needs a real number, or another torch.
        rule = None
    finally:
        changed = undo.apply()
    return None if changed else rule


def _stand_in(tensor: torch.Tensor, axes: Mapping[int, int], lengths: Sequence[Any]) -> torch.Tensor:
    shape = [lengths[axes[dim]] if dim in axes else size for dim, size in enumerate(tensor.shape)]
    return torch.empty(shape, dtype=tensor.dtype, device=tensor.device)


def _period(formula: Any) -> int:
    """Of its remainders. It raises for a formula that is not made of sums, products and whole divisions."""
    if formula.is_Atom:
        return 1
    inner: Iterable[int] = map(_period, formula.args)
    if formula.is_Add or formula.is_Mul or (formula.is_Pow and formula.exp.is_positive):
        return math.lcm(*inner)
    dividend, divisor = formula.args
    if type(formula).__name__ in ("FloorDiv", "CleanDiv", "Mod", "PythonMod"):
        return _period(dividend) * abs(int(divisor))
    raise ValueError(f"{formula} has no period")
